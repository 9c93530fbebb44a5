"""Figures, in the paper's colours."""

import collections
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prm import files
from prm.analysis.efficiency import Point
from prm.analysis.series_titles import get_title
from prm.errors import UserError

# Markers differ too, for print in grey and for readers who confuse red with green.
_STYLES = {
    "process_active": ("#d62728", "D"),
    "process": ("#ff8c1a", "o"),
    "outcome_teacher": ("#2ca02c", "s"),
    "outcome_answer": ("#1f77b4", "^"),
    "prm": ("#ff8c1a", "o"),
    "orm": ("#1f77b4", "^"),
    "majority": ("#7f7f7f", "s"),
    "oracle": ("#222222", ""),
}
_BASELINE_LINE_STYLES = {"majority": "-.", "one_sample": ":"}
_OTHER_COLOURS = ("#9467bd", "#17becf", "#8c564b", "#2ca02c", "#e377c2", "#bcbd22")
Line = tuple[Sequence[float], Sequence[float], Any]  # x, y, and the band's [low, high] at each x.


def make_panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.2 * count, 4.2), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def draw_lines(
    axes: Axes, lines: Mapping[str, Line], x_label: str, y_label: str, title: str
) -> None:
    """Values are fractions, drawn as percentages."""
    others = [name for name in lines if name not in _STYLES]
    for name, (x, y, band) in lines.items():
        colour = _OTHER_COLOURS[others.index(name) % 6] if name in others else ""
        label = get_title(name).replace("$", r"\$")
        colour, marker = _STYLES.get(name, (colour, "o"))
        axes.plot(x, 100 * np.array(y), color=colour, marker=marker, markersize=4, label=label)
        axes.fill_between(x, *100 * np.array(band).T, color=colour, alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel=x_label, ylabel=y_label)
    axes.set_title(title, fontsize=11, loc="left")
    axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8, frameon=False)


def get_baseline_style(name: str) -> dict[str, Any]:
    line_style = _BASELINE_LINE_STYLES[name]
    return {"color": "#555555", "linestyle": line_style, "linewidth": 1.2, "label": get_title(name)}


def compute_band(means: Sequence[float], deviations: Sequence[float]) -> np.ndarray:
    return np.array(means)[:, None] + np.outer(deviations, [-1, 1])


def make_point_lines(points: Sequence[Point], scale: float = 1.0) -> dict[str, Line]:
    """Each series' mean, with a band of one standard deviation over seeds."""
    cells: dict[str, dict[float, list[float]]] = collections.defaultdict(dict)
    for point in points:
        cells[point.series].setdefault(point.samples, []).append(point.accuracy / scale)
    lines = {}
    for series, by_size in cells.items():
        sizes = sorted(by_size)
        means, deviations = ([float(f(by_size[n])) for n in sizes] for f in (np.mean, np.std))
        lines[series] = sizes, means, compute_band(means, deviations)
    return lines  # type: ignore[return-value]


def draw_efficiency(
    axes: Axes, points: Sequence[Point], fit: Mapping[str, Any], y_label: str, title: str
) -> None:
    scale = 100 if max(point.accuracy for point in points) > 1 else 1
    lines = make_point_lines(points, scale)
    draw_lines(axes, lines, "Labelled samples per problem", y_label, title)
    if fit["multiplier"] is None:
        return

    def height(samples: Any, gap: float) -> Any:
        return 100 / scale * (fit["intercept"] + gap + fit["slope"] * np.log10(samples))

    for series, gap in [(fit["baseline"], 0), (fit["candidate"], fit["gap"])]:
        sizes, colour = lines[series][0], axes.lines[list(lines).index(series)].get_color()
        axes.plot(sizes, height(sizes, gap), "--", color=colour, linewidth=1)
    sizes, reach = lines[fit["baseline"]][0], fit["multiplier"] ** 0.5
    middle = sizes[0] ** 0.4 * sizes[-1] ** 0.6
    level = height(middle * reach, 0)
    arrow = {"arrowstyle": "<->", "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (middle / reach, level), (middle * reach, level), arrowprops=arrow)
    label = "{:.2f}\N{MULTIPLICATION SIGN} ({:.1f} to {:.1f})".format(
        fit["multiplier"], *fit["interval"]
    )
    axes.annotate(
        label,
        (middle, level),
        (0, -28),
        textcoords="offset points",
        ha="left",
        fontsize=9,
        weight="bold",
        arrowprops={"arrowstyle": "-", "linewidth": 0.5},
    )


def make_efficiency_figure(
    points: Sequence[Point], fit: Mapping[str, Any], title: str = ""
) -> Figure:
    figure, (axes,) = make_panels(1)
    draw_efficiency(axes, points, fit, "% solved", title)
    return figure


def make_best_of_n_figure(report: Mapping[str, Any]) -> Figure:
    """The paper's Figure 3, with a panel for each group."""
    sections = report.get("by") or {f"{report['problems']} problems": report}
    if len(sections) > 12:
        raise UserError(f"--plot draws at most 12 groups, not {len(sections)}")
    figure, all_axes = make_panels(len(sections))
    for axes, (title, section) in zip(all_axes, sections.items(), strict=True):
        lines = {
            k: (report["n"], a, section["interval"][k]) for k, a in section["accuracy"].items()
        }
        draw_lines(axes, lines, "N, samples per problem", "% solved", title.replace("$", r"\$"))
    return figure


def render_figure(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Journals refuse Type 3 fonts.
        figure.savefig(content, format=kind, dpi=160)
    return content.getvalue()


def save_figure(figure: Figure, path: files.PathLike) -> None:
    kind = os.fspath(path).rpartition(".")[2].lower()
    if kind not in ("png", "pdf", "svg"):
        raise UserError(f"{path}: a plot's name must end in .png, .pdf or .svg")
    files.write_bytes(path, render_figure(figure, kind))
