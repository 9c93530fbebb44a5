"""Commands that write records."""

import argparse
from typing import Any

from prm.analysis import PAPER_INCORRECT_FRACTION, TEACHER_THRESHOLD
from prm.cli import options, people
from prm.cli.options import Args
from prm.errors import UserError
from prm.terminal import expand_newlines


def _make_sampling(args: Args) -> Any:
    from prm.inference.sampling_params import Sampling

    return Sampling(args.temperature, args.min_p, args.max_tokens, tuple(args.stop), args.prompt)


def run_sample(args: Args) -> None:
    """Write N solutions to each problem."""
    from prm.cli import jobs
    from prm.data.formats import read_problems

    with jobs.open_output(args, args.problems):
        problems = read_problems(args.problems, options.get_read_options(args))
        model = options.load_model(args.model, args.dtype)
        jobs.write_samples(args, model, problems, _make_sampling(args))


def run_grade(args: Args) -> None:
    """Set `answer` where it is absent, and `is_correct`."""
    from prm.cli import jobs
    from prm.data.jsonl import write_rows
    from prm.data.records import grade
    from prm.progress import make_progress_bar

    with jobs.open_output(args):
        graded = make_progress_bar("grading", grade(jobs.read_input(args)), unit="row")
        message = "rows have another verdict than before, which is kept as `previous_is_correct`"
        counted = jobs.count_rows(graded, lambda row: "previous_is_correct" in row, message)
        write_rows(counted, args.output)


def run_score(args: Args) -> None:
    """Set `rating_probs` and `prm_score`, or `orm_score`."""
    from prm.cli import jobs

    with jobs.open_output(args):
        model = options.load_model(args.model, args.dtype)
        from prm.inference.score import check_scorable, score

        separator = args.separator and expand_newlines(args.separator)
        jobs.map_samples(
            args,
            model,
            lambda samples: score(model, samples, args.name, args.max_length, separator),
            lambda sample: check_scorable(model.spec, sample, args.max_length, separator),
            {"name": args.name, "separator": separator},
        )


def run_select(args: Args) -> None:
    """Keep N samples of each problem, to be labelled."""
    from prm.analysis.selection import select
    from prm.cli import jobs
    from prm.data.formats import read_samples
    from prm.data.jsonl import write_rows
    from prm.progress import log_message

    with jobs.open_output(args, args.samples, *args.labelled):
        labelled = read_samples(args.labelled)
        settings = (args.n, args.rule, args.seed, args.score, labelled, args.incorrect_fraction)
        kept = select(jobs.read_input(args), *settings)
        write_rows(kept, args.output)
    wrong = [not row["is_correct"] for row in kept if row.get("is_correct") is not None]
    share = f"; {sum(wrong) / len(wrong):.0%} have wrong answers" if wrong else ""
    log_message(f"kept {len(kept)} samples{share}")


def _label_by_model(args: Args) -> None:
    from prm.cli import jobs
    from prm.data.formats import read_samples
    from prm.data.records import has_ratings
    from prm.progress import log_message

    model = options.load_model(args.model, args.dtype)
    from prm.inference.score import check_scorable
    from prm.labels.labellers import label_samples
    from prm.labels.teacher import calibrate

    settings = {"by": args.by, "relabel": args.relabel}
    if args.by == "teacher":
        if args.calibrate:
            args.threshold = calibrate(model, list(read_samples(args.calibrate)))
            log_message(f"calibrated threshold: {args.threshold}")
        settings["threshold"] = args.threshold
    else:
        settings |= {"k": args.k, "search": args.search, "seed": args.seed, "soft": args.soft}
        settings["settings"] = _make_sampling(args)

    def label_unrated(samples: Any) -> Any:
        if not args.relabel:
            message = "rows keep the ratings that they had; --relabel replaces them"
            samples = jobs.count_rows(samples, has_ratings, message)
        return label_samples(model, samples, **settings)

    jobs.map_samples(
        args,
        model,
        label_unrated,
        lambda sample: check_scorable(model.spec, sample),
        {key: repr(value) for key, value in settings.items()},
        cost_factor=1 if args.by == "teacher" else 4 * args.k,
    )


def run_label(args: Args) -> None:
    """Set `ratings`, from a teacher PRM, from rollouts or from people."""
    from prm.cli import jobs
    from prm.data.jsonl import write_rows

    if args.by != "people" and not args.model:
        raise UserError(f"--by {args.by} needs --model")
    if args.soft and args.by != "rollouts":
        raise UserError("--soft needs --by rollouts")
    if args.by != "people":
        with jobs.open_output(args, args.calibrate):
            _label_by_model(args)
        return
    propose = None
    if args.model:
        model = options.load_model(args.model, args.dtype)
        from prm.labels.rollouts import step_proposer

        propose = step_proposer(model, args.seed, _make_sampling(args))
    # There is no lock: --no-serve may export while another process serves the page.
    jobs.check_output(args, args.gold)
    write_rows(people.run_labelling(args, list(jobs.read_input(args)), propose), args.output)


def run_convert(args: Args) -> None:
    """Write any supported file as samples."""
    from prm.cli import jobs
    from prm.data.jsonl import write_rows

    with jobs.open_output(args):
        write_rows(jobs.read_input(args), args.output)


def run_prepare(args: Args) -> None:
    """Download and build a data set with TFDS, for use as tfds:NAME."""
    from prm.data import tfds

    print(tfds.prepare(args.name.removeprefix("tfds:"), args.downloaded).data_dir)


def print_stats(args: Args) -> None:
    """Count problems, solutions and labels, as in the paper's Table 3."""
    from prm.data.stats import label_stats

    def render(report: dict[str, Any]) -> str:
        rows = []
        for name, value in report.items():
            for part, count in value.items() if isinstance(value, dict) else [("", value)]:
                shown = (
                    f"{count:.1%}" if isinstance(count, float) else "-" if count is None else count
                )
                rows.append([f"{name} {part}".replace("_", " "), shown])
        return options.format_table(rows)

    options.print_report(args, label_stats(args.files, options.get_read_options(args)), render)


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--temperature", type=float, default=1.0, help="default: 1; 0 is greedy")
    group.add_argument(
        "--min-p", type=float, default=0.0, help="cut-off, relative to the top token"
    )
    group.add_argument(
        "--max-tokens", type=options.parse_positive_int, default=1024, help="default: 1024"
    )
    group.add_argument("--stop", action="append", default=[], help="text that ends a solution")
    group.add_argument("--prompt", default="", help="instructions or examples around {problem}")
    options.add_dtype(parser)


def add_commands(commands: options.Commands) -> None:
    parser = options.add_command(commands, "sample", run_sample)
    parser.add_argument("model", help=options.MODEL_HELP)
    parser.add_argument("problems", help="a file of problems, tfds:NAME or hf:OWNER/NAME")
    options.add_reading(parser)
    parser.add_argument(
        "-n", type=options.parse_positive_int, required=True, help="samples per problem"
    )
    options.add_output(parser)
    _add_sampling(parser)

    parser = options.add_command(commands, "grade", run_grade)
    options.add_samples(parser)
    options.add_output(parser)

    parser = options.add_command(commands, "score", run_score)
    parser.add_argument("model", help=options.MODEL_HELP)
    options.add_samples(parser)
    parser.add_argument("--as", dest="name", help="set NAME_score, to keep several models' scores")
    parser.add_argument(
        "--max-length",
        type=options.parse_positive_int,
        default=0,
        help="default: the model's context",
    )
    parser.add_argument(
        "--separator", help="what splits `text` into steps, such as '\\n' (default: the model's)"
    )
    options.add_dtype(parser)
    options.add_output(parser)

    parser = options.add_command(commands, "select", run_select)
    options.add_samples(parser)
    parser.add_argument(
        "-n", type=options.parse_positive_int, required=True, help="samples per problem"
    )
    parser.add_argument(
        "--rule",
        default="convincing",
        help="convincing (the paper's, and the default), departures, coverage, uncertain, diverse,"
        " uniform or distinct",
    )
    parser.add_argument(
        "--incorrect-fraction",
        type=float,
        default=PAPER_INCORRECT_FRACTION,
        metavar="F",
        help="the fraction of N that convincing gives to incorrect answers (default: %(default)s)",
    )
    parser.add_argument("--score", metavar="NAME", help="rank by NAME_score (default: prm, or orm)")
    parser.add_argument(
        "--labelled", nargs="+", default=[], metavar="FILE", help="samples that were bought earlier"
    )
    parser.add_argument("--seed", type=int, default=0)
    options.add_output(parser)

    parser = options.add_command(commands, "label", run_label)
    options.add_samples(parser)
    parser.add_argument("--by", choices=("teacher", "rollouts", "people"), required=True)
    parser.add_argument(
        "--model",
        "--teacher",
        help="the teacher; or the generator of rollouts or of candidate steps",
    )
    options.add_output(parser)
    parser.add_argument(
        "--relabel",
        action="store_true",
        help="also label rows that have ratings, and keep those as `previous_ratings`",
    )
    group = parser.add_argument_group("teacher")
    group.add_argument(
        "--threshold",
        type=float,
        default=TEACHER_THRESHOLD,
        help="P(negative) above which a step is wrong (default: %(default)s)",
    )
    group.add_argument("--calibrate", metavar="FILE", help="fit the threshold to held-out labels")
    group = parser.add_argument_group("rollouts")
    group.add_argument(
        "-k", type=options.parse_positive_int, default=8, help="per prefix (default: 8)"
    )
    group.add_argument("--soft", action="store_true", help="also set `soft_ratings`")
    group.add_argument(
        "--search",
        choices=("all", "binary"),
        default="all",
        help="roll out from every step, or bisect for the first error (default: all)",
    )
    _add_sampling(parser)
    people.add_arguments(parser)

    summary = "Count, convert or build data sets."
    data = commands.add_parser("data", help=summary, description=summary)
    actions = data.add_subparsers(metavar="ACTION", required=True)
    parser = options.add_command(actions, "stats", print_stats)
    parser.add_argument("files", nargs="+")
    options.add_reading(parser)
    options.add_json(parser)
    parser = options.add_command(actions, "convert", run_convert)
    options.add_samples(parser)
    options.add_output(parser)
    parser = options.add_command(actions, "prepare", run_prepare)
    parser.add_argument("name", help="prm800k/phase1, prm800k/phase2 or math")
    parser.add_argument(
        "--downloaded", metavar="DIR", help="a directory that has the official files"
    )
