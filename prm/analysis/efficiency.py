"""The data-efficiency fit: accuracy = a[series] + b log10(samples), with one slope for two series.

The multiplier is the horizontal distance between the two lines, 10 ** (gap / b).
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prm import files
from prm.analysis.intervals import compute_interval
from prm.data.jsonl import check_decoded, open_text
from prm.errors import UserError

MAX_POINTS_CHARACTERS = 2**24
_LARGEST_EXPONENT = 12


class Point(NamedTuple):
    series: str
    samples: float
    seed: str
    accuracy: float


def get_paper_points() -> list[Point]:
    """Figure 4a of Lightman et al. (2023), in %, read off the image to about 0.2."""
    sizes = (1, 2, 5, 10, 20, 50, 100, 200)
    table: dict[str, Sequence[float | None]] = {
        "process_active": (51.3, 53.5, 54.0, 55.2, 56.4, 58.2, 59.2, 59.3),
        "process": (48.6, 49.9, 51.9, 53.1, 54.8, 56.2, 57.5, 58.6),
        "outcome_teacher": (26.4, None, 38.9, 44.5, 46.4, 48.1, 49.3, 52.4),
        "outcome_answer": (26.2, None, 37.9, 41.5, 43.2, 46.4, 46.7, 48.5),
    }
    return [
        Point(series, size + (series == "process_active"), "", accuracy)
        for series, row in table.items()
        for size, accuracy in zip(sizes, row, strict=True)
        if accuracy is not None
    ]


def _parse_number(cell: str, column: str, origin: str) -> float:
    if column == "samples" and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        raise UserError(f"{origin}: samples is {cell}, which is ambiguous; write 1000, or 1.0")
    try:
        # Accuracy is never in the thousands, so its comma can only be a decimal one.
        value = float(cell.rstrip("% ").replace(",", ".") if column == "accuracy" else cell)
    except ValueError:
        value = math.nan
    if not (0 <= value <= 100 if column == "accuracy" else 0 < value < math.inf):
        wanted = "from 0 to 1, or a percentage" if column == "accuracy" else "above 0"
        raise UserError(f"{origin}: {column} is {cell!r:.40}; it must be a number {wanted}")
    return value / 100 if cell.endswith("%") else value


def read_points(path: files.PathLike) -> list[Point]:
    """A CSV file with the columns series, samples, accuracy and perhaps seed; or `paper`."""
    if path == "paper":
        return get_paper_points()
    with open_text(path) as stream:
        text = check_decoded(stream.read(MAX_POINTS_CHARACTERS + 1), path)
    if len(text) > MAX_POINTS_CHARACTERS:
        raise UserError(f"{path}: over the limit of {MAX_POINTS_CHARACTERS:,} characters")
    needed, header, points = {"series", "samples", "accuracy"}, [], []
    percent_origin = unmarked_origin = ""
    heading = next(
        (line for line in text.lower().splitlines() if "accuracy" in line and "series" in line), ""
    )
    reader = csv.reader(
        io.StringIO(text), delimiter=max(",;\t|", key=heading.count), skipinitialspace=True
    )
    try:
        for cells in reader:
            cells, origin = [cell.strip() for cell in cells], f"{path}:{reader.line_num}"
            if needed <= {cell.lower() for cell in cells}:
                header = [cell.lower() for cell in cells]
            elif header and any(cells) and not cells[0].startswith("#"):
                row = dict(zip(header, cells, strict=False))
                if any(cells[len(header) :]) or not all(map(row.get, needed)):
                    raise UserError(f"{origin}: the cells do not match {','.join(header)}")
                samples, accuracy = (
                    _parse_number(row[c], c, origin) for c in ("samples", "accuracy")
                )
                if row["accuracy"].endswith("%"):
                    percent_origin = origin
                elif accuracy > 1:
                    unmarked_origin = origin
                if percent_origin and unmarked_origin:
                    raise UserError(
                        f"{unmarked_origin}: accuracy has no % sign, though {percent_origin} has"
                        " one; write every accuracy in one way"
                    )
                points.append(Point(row["series"], samples, row.get("seed", ""), accuracy))
    except csv.Error as error:
        raise UserError(f"{path}:{reader.line_num}: {error}") from None
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(point.series for point in points):
        if (first := spellings.setdefault(re.sub(r"[\s.]", "", name).casefold(), name)) != name:
            raise UserError(
                f"{path}: the series {first!r} and {name!r} look alike; use one spelling"
            )
    if not points:
        raise UserError(f"{path}:1: expected points under the header series,samples,seed,accuracy")
    return points


def write_points(points: Iterable[Point], path: files.PathLike) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Point._fields)
    writer.writerows((p.series, f"{p.samples:g}", p.seed, f"{p.accuracy:.6f}") for p in points)
    files.write_bytes(path, text.getvalue().encode())


def _make_design_matrix(points: Sequence[Point], candidate: str) -> np.ndarray:
    """Columns for the baseline's intercept, the gap and the slope."""
    return np.array([[1, p.series == candidate, math.log10(p.samples)] for p in points])


def _compute_fieller_interval(
    design: np.ndarray, accuracy: np.ndarray, fit: np.ndarray
) -> list[float] | None:
    """The 95% interval of gap / slope from the scatter about the lines, if the slope is above 0."""
    from scipy.special import stdtrit

    freedom = len(accuracy) - 3
    variance = np.sum((accuracy - design @ fit) ** 2) / freedom
    spread = stdtrit(freedom, 0.975) ** 2 * variance * np.linalg.inv(design.T @ design)
    _, gap, slope = fit
    a, b, c = slope**2 - spread[2, 2], gap * slope - spread[1, 2], gap**2 - spread[1, 1]
    if slope < 1e-9 or a <= 0:
        return None
    return [(b + sign * math.sqrt(max(b * b - a * c, 0))) / a for sign in (-1, 1)]


def efficiency(
    points: Sequence[Point],
    baseline: str = "process",
    candidate: str = "process_active",
    draws: dict[tuple[str, float], np.ndarray] | None = None,
) -> dict[str, Any]:
    """How many times more samples the baseline needs than the candidate.

    `draws` holds resampled accuracies for each (series, samples), and then gives the interval.
    """
    known = sorted({point.series for point in points})
    if baseline == candidate or not {baseline, candidate} <= set(known):
        raise UserError(
            f"need two of the series {', '.join(known)}, not {baseline} and {candidate}"
        )
    points = [point for point in points if point.series in (baseline, candidate)]
    report: dict[str, Any] = dict.fromkeys(["multiplier", "interval", "slope", "slope_ratio"])
    report |= {"baseline": baseline, "candidate": candidate}
    for series in (baseline, candidate):
        if (sizes := len({p.samples for p in points if p.series == series})) < 3:
            return report | {"reason": f"a fit needs three sizes, and {series} has {sizes}"}
    design, accuracy = (
        _make_design_matrix(points, candidate),
        np.array([p.accuracy for p in points]),
    )
    solver = np.linalg.pinv(design)
    intercept, gap, slope = fit = solver @ accuracy
    own = [
        np.polyfit(design[rows, 2], accuracy[rows], 1)[0]
        for rows in (design[:, 1] == 0, design[:, 1] == 1)
    ]
    report |= {"slope": slope, "intercept": intercept, "gap": gap}
    report["slope_ratio"] = own[1] / own[0] if abs(own[0]) > 1e-9 else None
    if draws is None:
        exponents = _compute_fieller_interval(design, accuracy, fit)
    else:
        _, gaps, slopes = solver @ np.array([draws[p.series, p.samples] for p in points])
        rises = compute_interval(slopes)[0] > 1e-9
        exponents = compute_interval(gaps / np.maximum(slopes, 1e-12)) if rises else None
    if exponents is None or max(map(abs, exponents)) > _LARGEST_EXPONENT:
        return report | {
            "reason": "accuracy does not clearly rise with samples: the slope's"
            " interval reaches zero, so the lines have no horizontal distance"
        }
    return report | {"multiplier": 10 ** (gap / slope), "interval": [10**e for e in exponents]}


def describe_fit(report: dict[str, Any]) -> str:
    if report["multiplier"] is None:
        return f"No multiplier: {report['reason']}."
    low, high = report["interval"]
    return (
        f"{report['candidate']} is {report['multiplier']:.2f}x as data-efficient as"
        f" {report['baseline']} (95% interval {low:.2f} to {high:.2f})."
    )
