"""Commands that print a report."""

import argparse
import itertools
import os
import sys
from pathlib import Path
from typing import Any

from prm.cli import options
from prm.cli.options import Args
from prm.errors import UserError
from prm.terminal import make_printable


def _format_percent(value: float, interval: list[float]) -> str:
    return f"{100 * value:5.1f} ({100 * interval[0]:.1f}, {100 * interval[1]:.1f})"


def _render_evaluation(report: dict[str, Any]) -> str:
    sections = {f"% solved of {report['problems']} problems, with 95% intervals": report}
    titles = {
        "all_steps_right": "% whose chosen solution has no step rated -1",
        "scoring_rules": "% solved by each scoring rule",
        "difference": "Paired difference, in points",
    }
    sections |= {title: report[key] for key, title in titles.items() if key in report}
    sections |= {f"{k}: {v['problems']} problems": v for k, v in report.get("by", {}).items()}
    blocks = []
    for title, section in sections.items():
        columns = [
            map(_format_percent, a, section["interval"][k], strict=True)
            for k, a in section["accuracy"].items()
        ]
        rows = [["N", *section["accuracy"]], *zip(report["n"], *columns, strict=True)]
        blocks.append(f"{make_printable(title)}\n{options.format_table(rows)}")
    return "\n\n".join(blocks + [f"Note: {report[key]}." for key in ("note",) if key in report])


def run_eval(args: Args) -> None:
    """Best-of-N and voting for every score in a file, with intervals."""
    from prm.analysis.evaluate import evaluate
    from prm.data.formats import read_samples

    samples = read_samples(args.samples, options.get_read_options(args))
    names = ("pool_size", "reduce", "neutral", "by", "compare", "table4", "seen")
    report = evaluate(samples, args.n, **{k: getattr(args, k) for k in names})
    if args.plot:
        from prm.analysis import plots

        plots.save_figure(plots.make_best_of_n_figure(report), args.plot)
    options.print_report(args, report, _render_evaluation)


def run_efficiency(args: Args) -> None:
    """Fit how many times more samples one series needs than another."""
    from prm.analysis import efficiency as fit

    points = fit.read_points(args.points)
    report = fit.efficiency(points, args.baseline, args.candidate)
    if ignored := sorted({point.series for point in points} - {args.baseline, args.candidate}):
        report["note"] = f"the fit ignores the series {', '.join(ignored)}"
    if args.plot:
        from prm.analysis import plots

        plots.save_figure(plots.make_efficiency_figure(points, report), args.plot)

    def render(_: Any) -> str:
        slopes = [[key, f"{report[key]:.4g}"] for key in ("slope", "slope_ratio") if report[key]]
        note = f"Note: {report['note']}." if "note" in report else ""
        parts = [fit.describe_fit(report), options.format_table(slopes), note]
        return make_printable("\n".join(filter(None, parts)))

    options.print_report(args, report, render)


def plot_runs(args: Args) -> None:
    """Redraw Figure 4 from one finished run, or from several side by side."""
    from prm.analysis import figure4_plot, plots

    names = [Path(run).resolve().name for run in args.runs]
    if len(set(names)) < len(names):
        names = args.runs
    runs = map(figure4_plot.read_run_results, args.runs)
    plots.save_figure(figure4_plot.make_figure(dict(zip(names, runs, strict=True))), args.output)


def _read_scored_parts(paths: list[str], args: Args) -> dict[str, Any]:
    from prm.data.formats import read_samples

    read_options = options.get_read_options(args)
    stems = [Path(path).name.split(".")[0] for path in paths]
    names = stems if len(set(stems)) == len(paths) else paths
    parts = {
        name: read_samples(path, read_options) for name, path in zip(names, paths, strict=True)
    }
    if not args.model:
        return parts
    model = options.load_model(args.model, args.dtype)
    if model.spec.objective != "prm":
        raise UserError(
            f"--model needs a PRM's step scores, but {args.model} is {model.spec.objective}"
        )
    from prm.analysis.pools import apply_seen_policy
    from prm.inference.score import mark_seen_samples, score

    # Leaks are found before any scoring, which may take hours.
    kept = {
        name: list(apply_seen_policy(mark_seen_samples(model.spec, samples, args.score), args.seen))
        for name, samples in parts.items()
    }
    return {name: score(model, samples, args.score) for name, samples in kept.items()}


def run_processbench(args: Args) -> None:
    """First-error accuracy and F1 on ProcessBench, by part and in the mean."""
    from prm.analysis.processbench import processbench

    def render(report: dict[str, Any]) -> str:
        rows = [["part", "solutions", "with an error", "without", "F1 (95% interval)"]]
        for name, part in report["parts"].items():
            rates = [f"{100 * part[key]:.1f}" for key in ("error_accuracy", "correct_accuracy")]
            rows.append(
                [name, part["solutions"], *rates, _format_percent(part["f1"], part["interval"])]
            )
        return options.format_table(
            [*rows, ["mean", "", "", "", _format_percent(report["f1"], report["interval"])]]
        )

    report = processbench(
        _read_scored_parts(args.files, args), args.threshold, args.seen, args.score
    )
    options.print_report(args, report, render)


def run_auc(args: Args) -> None:
    """How well step scores separate steps rated -1 from the others."""
    from prm.analysis.processbench import step_auc

    report = step_auc(
        itertools.chain(*_read_scored_parts(args.files, args).values()), args.seen, args.score
    )
    line = (
        "AUC {auc:.3f} ({interval[0]:.3f}, {interval[1]:.3f}): {steps} steps, {problems} problems"
    )
    options.print_report(args, report, line.format_map)


def show_samples(args: Args) -> None:
    """Print solutions, with each step coloured by its score."""
    from prm.analysis.show import render_solution
    from prm.data.formats import read_samples

    automatic = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    coloured = args.color == "always" or (args.color == "auto" and automatic)
    rows = read_samples(args.samples, options.get_read_options(args))
    samples = (s for s in rows if not (args.wrong and s.get("is_correct")))
    for sample in itertools.islice(samples, args.n):
        print(render_solution(sample, args.score, coloured), end="\n\n")


def _add_seen(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seen",
        choices=("stop", "drop", "allow"),
        default="stop",
        help="what to do about problems that the model was trained on (default: stop)",
    )
    options.add_json(parser)


def add_commands(commands: options.Commands) -> None:
    parser = options.add_command(commands, "eval", run_eval)
    options.add_samples(parser)
    parser.add_argument(
        "--n",
        "-n",
        type=lambda text: list(map(options.parse_positive_int, text.split(","))),
        metavar="1,4,16",
        help="default: powers of two, and the pool's size",
    )
    parser.add_argument(
        "--pool-size",
        type=options.parse_positive_int,
        metavar="M",
        help="count missing samples as unfinished",
    )
    parser.add_argument(
        "--reduce",
        choices=("product", "min", "last"),
        help="default: the stored score, or the product",
    )
    parser.add_argument("--neutral", choices=("positive", "negative"), help="default: positive")
    parser.add_argument("--table4", action="store_true", help="add the paper's four scoring rules")
    parser.add_argument("--by", metavar="FIELD|difficulty", help="add a table for each group")
    parser.add_argument(
        "--compare", type=lambda text: text.split(","), metavar="A,B", help="a paired difference"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw Figure 3 (.png, .pdf or .svg)")
    _add_seen(parser)

    parser = options.add_command(commands, "efficiency", run_efficiency)
    parser.add_argument("points", help="a CSV file of series,samples,seed,accuracy; or `paper`")
    parser.add_argument("--baseline", default="process", help="default: %(default)s")
    parser.add_argument("--candidate", default="process_active", help="default: %(default)s")
    parser.add_argument("--plot", metavar="FILE", help="draw Figure 4a (.png, .pdf or .svg)")
    options.add_json(parser)

    parser = options.add_command(commands, "plot", plot_runs)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=".png, .pdf or .svg")

    for name, run in (("processbench", run_processbench), ("auc", run_auc)):
        parser = options.add_command(commands, name, run)
        parser.add_argument("files", nargs="+")
        parser.add_argument("--model", help="score with this PRM; scored files need none")
        if run is run_processbench:
            parser.add_argument(
                "--threshold", type=float, default=0.5, help="on P(negative) (default: 0.5)"
            )
        parser.add_argument(
            "--score", default="prm", metavar="NAME", help="a name given to score --as"
        )
        options.add_reading(parser)
        options.add_dtype(parser)
        _add_seen(parser)

    parser = options.add_command(commands, "show", show_samples)
    options.add_samples(parser)
    parser.add_argument(
        "-n", type=options.parse_positive_int, default=10, help="how many (default: 10)"
    )
    parser.add_argument("--wrong", action="store_true", help="leave out right answers")
    parser.add_argument("--score", default="prm", metavar="NAME", help="a name given to score --as")
    parser.add_argument("--color", choices=("auto", "always", "never"), default="auto")
