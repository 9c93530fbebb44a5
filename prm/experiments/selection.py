"""Compares selection rules by the labels that each needs to reach one accuracy."""

from typing import Any

import numpy as np
from etils import epath

from prm import hosts
from prm.analysis import learning_curves, plots
from prm.analysis.efficiency import Point, efficiency, write_points
from prm.analysis.labels_needed import compute_labels_needed, summarise_estimate
from prm.analysis.learning_curves import Grid
from prm.analysis.selection import find_rule
from prm.config_schema import SelectionConfig
from prm.errors import UserError
from prm.experiments.acquisition import LabelSource
from prm.experiments.evaluation import Evaluator
from prm.experiments.run import Run
from prm.experiments.scored_pool import resolve_pool_sizes
from prm.experiments.series import Series, Sweep, check_sweep
from prm.experiments.study import Study
from prm.experiments.teacher import prepare_teacher

_COST_UNITS = ("solutions", "steps")


def check_config(config: SelectionConfig) -> None:
    check_sweep(config)
    for rule in (*config.rules, config.recommended):
        find_rule(rule)
    if config.target_size not in config.sizes:
        raise UserError(f"target_size is {config.target_size}; make it one of the sizes")


def _get_series_name(rule: str, config: SelectionConfig) -> str:
    """`process` is the `distinct` rule's series, except in version 1, where it has repeats."""
    if rule == "uniform" or (rule == "distinct" and not config.version1_uniform_size):
        return "process"
    return "process_active" if rule == "convincing" else f"process_{rule}"


def _estimate_labels_needed(grid: Grid, config: SelectionConfig, n_index: int) -> dict[str, Any]:
    # Entry 0 of each array is the estimate itself, and the other entries are its resamples.
    draws = learning_curves.resample_grid(grid, n_index)
    accuracy = {
        key: np.r_[cell.curves["accuracy"][..., n_index].mean(), draws[key]]
        for key, cell in grid.items()
    }
    target = accuracy["process", config.target_size]
    recommended = _get_series_name(config.recommended, config)
    references = [_get_series_name(rule, config) for rule in ("convincing", "distinct")]
    report: dict[str, Any] = {"target": float(target[0])}
    for unit in _COST_UNITS:
        needed, max_costs = {}, {}
        for name in dict.fromkeys(name for name, _ in grid):
            keys = [key for key in grid if key[0] == name]
            costs = [grid[key].label_counts[unit] for key in keys]
            needed[name] = compute_labels_needed(
                costs, np.stack([accuracy[k] for k in keys], 1), target
            )
            max_costs[name] = costs[-1]
        # A series that never reaches the target needs at least its largest cost: a bound.
        ratios = {
            name: needed[recommended] / np.minimum(needed[name], max_costs[name])
            for name in references
        }
        report[unit] = {
            "needed": {name: summarise_estimate(values) for name, values in needed.items()},
            "recommended_over": {
                name: summarise_estimate(values) for name, values in ratios.items()
            },
        }
    return report


def _save_figure(
    run_directory: epath.Path, grid: Grid, points: list[Point], results: dict[str, Any]
) -> None:
    figure, all_axes = plots.make_panels(2)
    y_label = f"% solved, best-of-{results['best_of']}"
    for axes, unit in zip(all_axes, _COST_UNITS, strict=True):
        lines = plots.make_point_lines(
            [p._replace(samples=grid[p.series, int(p.samples)].label_counts[unit]) for p in points]
        )
        plots.draw_lines(axes, lines, f"Labelled {unit} per problem", y_label, "")
        axes.axhline(100 * results["to_reach"]["target"], color="black", ls=":", linewidth=1)
    for extension in ("png", "pdf"):
        plots.save_figure(figure, run_directory / f"selection.{extension}")


def _format_summary(to_reach: dict[str, Any]) -> str:
    lines = [f"Labelled solutions per problem needed to solve {to_reach['target']:.1%}:"]
    for name, needed in to_reach["solutions"]["needed"].items():
        value, low, high = (
            "never" if x is None else f"{x:.1f}" for x in (needed["value"], *needed["interval"])
        )
        lines.append(f"  {name:20} {value} ({low} to {high})")
    return "\n".join(lines)


def run_experiment(config: SelectionConfig, run: Run) -> dict[str, Any]:
    config = resolve_pool_sizes(config)
    study = Study(config, run)
    evaluator = Evaluator(study)
    labeller, teacher = prepare_teacher(study, evaluator)
    sweep = Sweep(LabelSource(study, labeller), evaluator)
    all_series = {"process": Series()}
    for rule in ("distinct", "convincing", *config.rules, config.recommended):
        all_series.setdefault(_get_series_name(rule, config), Series(rule))
    grid, n_index = sweep.run_students(all_series), evaluator.best_of_index
    points = learning_curves.list_points(grid, sweep.seeds, n_index)
    to_reach = _estimate_labels_needed(grid, config, n_index)
    results = {
        "recommended": _get_series_name(config.recommended, config),
        "best_of": config.best_of,
        "to_reach": to_reach,
        "efficiency": efficiency(points, draws=learning_curves.resample_grid(grid, n_index)),
        "teacher": teacher,
        "series": learning_curves.summarise_grid(grid, n_index),
    }
    if hosts.is_primary_process():
        write_points(points, run.directory / "points.csv")
        _save_figure(run.directory, grid, points, results)
    return results | {"summary": _format_summary(to_reach)}
