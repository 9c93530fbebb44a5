"""Figure 4, from a run's points and results alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prm import files
from prm.analysis import plots
from prm.analysis.efficiency import Point, read_points
from prm.errors import UserError

MAX_RUN_COUNT = 6
_BASELINES = ("majority", "one_sample")
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_HEIGHT = 4.6, 3.7, 0.6  # Inches.


class RunResults(NamedTuple):
    points: Sequence[Point]
    results: Mapping[str, Any]


def read_run_results(run_directory: files.PathLike) -> RunResults:
    path = files.make_path(run_directory)
    if not (path / "results.json").exists():
        raise UserError(f"{run_directory} is not a finished run: it has no results.json")
    results = files.read_json(path / "results.json")
    if "by_n" not in results:
        raise UserError(f"{run_directory} is not a Figure 4 run: results.json has no `by_n`")
    return RunResults(read_points(path / "points.csv"), results)


def draw_by_labels(axes: Axes, run: RunResults, title: str = "(a) By the number of labels") -> None:
    y_label = f"% solved, best-of-{run.results['best_of']}"
    plots.draw_efficiency(axes, run.points, run.results["efficiency"], y_label, title)
    for name in _BASELINES:
        accuracy = run.results["baselines"]["accuracy"][name]
        axes.axhline(100 * accuracy, **plots.get_baseline_style(name))


def draw_by_n(axes: Axes, run: RunResults) -> None:
    by_n = run.results["by_n"]
    lines = {
        name: (by_n["n"], means, plots.compute_band(means, by_n["seed_spread"][name]))
        for name, means in by_n["accuracy"].items()
    }
    title = f"(b) By N, at {by_n['samples']} labelled per problem"
    for name in _BASELINES:
        style = plots.get_baseline_style(name)
        if "baselines" in by_n:
            axes.plot(by_n["n"], [100 * value for value in by_n["baselines"][name]], **style)
        else:  # Version 1 results have the baselines at `best_of` only.
            accuracy = run.results["baselines"]["accuracy"][name]
            axes.plot(run.results["best_of"], 100 * accuracy, marker="_", markersize=16, **style)
    plots.draw_lines(axes, lines, "N, samples per test problem", "% solved, best-of-N", title)


def move_legends_below(figure: Figure, column_count: int) -> None:
    """Replaces the panels' legends by one that covers no data."""
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
        if legend := axes.get_legend():
            legend.remove()
    figure.legend(
        handles.values(),
        handles.keys(),
        loc="outside lower center",
        ncols=column_count,
        fontsize=9,
        frameon=False,
        columnspacing=1,
    )


def make_figure(runs: Mapping[str, RunResults]) -> Figure:
    """One run's panels make a row. With several runs, each has a column, under its name."""
    if len(runs) > MAX_RUN_COUNT:
        raise UserError(f"a figure holds at most {MAX_RUN_COUNT} runs, not {len(runs)}")
    row_count, column_count = (1, 2) if len(runs) == 1 else (2, len(runs))
    size = _PANEL_WIDTH * column_count, _PANEL_HEIGHT * row_count + _LEGEND_HEIGHT
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).reshape(2, -1)
    for (name, run), first, second in zip(runs.items(), *panels, strict=True):
        draw_by_labels(first, run)
        draw_by_n(second, run)
        if len(runs) > 1:
            heading = f"{name[-40:]}\n{first.get_title('left')}"
            first.set_title(heading, fontsize=11, loc="left", parse_math=False)
    for axes in panels.flat:
        axes.tick_params(labelleft=True)
    move_legends_below(figure, column_count=3)
    return figure
