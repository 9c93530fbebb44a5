"""A run's multiplier, and how it moves with the sizes fitted and the selector's label cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prm.analysis.efficiency import Point, efficiency

Draws = dict[tuple[str, float], np.ndarray]
_BASELINE, _CANDIDATE = "process", "process_active"
_MIN_SIZE_COUNT = 3


def _refit(
    points: Sequence[Point], draws: Draws, sizes: Sequence[float], paid_cost: int, charged_cost: int
) -> dict[str, Any]:
    """Fits `sizes` alone, with the selector's `paid_cost` samples counted as `charged_cost`."""
    kept_points, kept_draws = [], {}
    for point in points:
        is_active = point.series == _CANDIDATE
        size = point.samples - paid_cost if is_active else point.samples
        if size in sizes:
            samples = size + charged_cost if is_active else size
            kept_points.append(point._replace(samples=samples))
            kept_draws[point.series, samples] = draws[point.series, point.samples]
    fit = efficiency(kept_points, draws=kept_draws)
    return {"multiplier": fit["multiplier"], "interval": fit["interval"]}


def estimate_efficiency(
    points: Sequence[Point], draws: Draws, selector_cost: int
) -> dict[str, Any]:
    """Returns the report of `efficiency`, with `by_sizes` and `by_selector_cost` added."""
    if not {_BASELINE, _CANDIDATE} <= {point.series for point in points}:
        report: dict[str, Any] = dict.fromkeys(["multiplier", "interval", "slope", "slope_ratio"])
        return report | {
            "baseline": _BASELINE,
            "candidate": _CANDIDATE,
            "reason": f"it needs the series {_BASELINE} and {_CANDIDATE}",
            "by_sizes": [],
            "by_selector_cost": [],
        }
    sizes = sorted({point.samples for point in points if point.series == _BASELINE})
    size_ranges = [sizes[:count] for count in range(_MIN_SIZE_COUNT, len(sizes) + 1)]
    size_ranges += [sizes[start:] for start in range(1, len(sizes) - _MIN_SIZE_COUNT + 1)]
    return efficiency(points, draws=draws) | {
        "by_sizes": [
            {"sizes": fitted} | _refit(points, draws, fitted, selector_cost, selector_cost)
            for fitted in size_ranges
        ],
        "by_selector_cost": [
            {"selector_cost": cost} | _refit(points, draws, sizes, selector_cost, cost)
            for cost in (0, selector_cost, 2 * selector_cost, 5 * selector_cost)
        ],
    }
