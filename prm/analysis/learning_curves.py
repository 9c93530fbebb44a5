"""Summaries of a grid of students: series by labelled samples per problem."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from prm.analysis.efficiency import Point
from prm.analysis.intervals import compute_interval, resample_over_seeds


@dataclasses.dataclass(frozen=True)
class Cell:
    """One series at one size."""

    curves: dict[str, np.ndarray]  # By metric, [test problem, seed, N].
    label_counts: dict[str, float]  # Means over seeds and training problems.


Grid = dict[tuple[str, int], Cell]  # By (series, labelled samples per problem).


def list_points(grid: Grid, seeds: Sequence[int], n_index: int) -> list[Point]:
    points = []
    for (series, samples), cell in grid.items():
        accuracies = cell.curves["accuracy"][..., n_index].mean(axis=0).tolist()
        for seed, accuracy in zip(seeds, accuracies, strict=True):
            points.append(Point(series, samples, str(seed), round(accuracy, 6)))
    return points


def resample_grid(grid: Grid, n_index: int) -> dict[tuple[str, float], np.ndarray]:
    """Returns accuracies with test problems and seeds resampled, alike in every cell."""
    return {
        key: resample_over_seeds(cell.curves["accuracy"][..., n_index])
        for key, cell in grid.items()
    }


def summarise_grid(grid: Grid, n_index: int) -> dict[str, list[dict[str, Any]]]:
    table: dict[str, list[dict[str, Any]]] = {}
    for (series, samples), cell in grid.items():
        row: dict[str, Any] = {"samples": samples, "labelled": cell.label_counts}
        for metric, curves in cell.curves.items():
            row[metric] = float(curves[..., n_index].mean())
            row[f"{metric}_interval"] = compute_interval(resample_over_seeds(curves[..., n_index]))
        table.setdefault(series, []).append(row)
    return table
