"""Figure 4, and the one-file report around it."""

import base64
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prm import files
from prm.analysis import figure4_plot, plots
from prm.analysis.efficiency import Point, efficiency, get_paper_points
from prm.analysis.findings import NOT_TESTED
from prm.analysis.series_titles import get_title
from prm.config_schema import Figure4Config


def _render_panel(draw_panel: Callable[[Axes], None]) -> str:
    """Returns one panel as a data URL. Panels are separate images, so that a phone stacks them."""
    figure = Figure(figsize=(4.4, 4.3), layout="constrained")
    draw_panel(figure.subplots())
    figure4_plot.move_legends_below(figure, column_count=2)
    return "data:image/png;base64," + base64.b64encode(plots.render_figure(figure, "png")).decode()


def write_report(
    run_directory: epath.Path,
    config: Figure4Config,
    points: Sequence[Point],
    results: dict[str, Any],
) -> None:
    run = figure4_plot.RunResults(points, results)
    figure = figure4_plot.make_figure({run_directory.name: run})
    for extension in ("png", "pdf"):
        plots.save_figure(figure, run_directory / f"figure4.{extension}")
    paper_fit = efficiency(get_paper_points())

    def draw_paper(axes: Axes) -> None:
        title = "Lightman et al., on MATH"
        plots.draw_efficiency(axes, get_paper_points(), paper_fit, "% solved, best-of-500", title)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prm.experiments", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = lambda fraction: f"{100 * fraction:.1f}"
    environment.filters["series_title"] = get_title
    page = environment.get_template("report.html").render(
        **results,
        config=config,
        paper=paper_fit,
        not_tested=NOT_TESTED,
        by_labels_image=_render_panel(functools.partial(figure4_plot.draw_by_labels, run=run)),
        by_n_image=_render_panel(functools.partial(figure4_plot.draw_by_n, run=run)),
        paper_image=_render_panel(draw_paper),
    )
    files.write_bytes(run_directory / "report.html", page.encode(errors="replace"))
