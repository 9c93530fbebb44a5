"""Arguments and output that several commands share."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from prm.terminal import make_printable

if TYPE_CHECKING:
    from prm.data.formats import ReadOptions

Args = argparse.Namespace
Commands = argparse._SubParsersAction
MODEL_HELP = "a directory that prm wrote, a Hugging Face directory, or a Hugging Face name"


def add_command(commands: Any, name: str, run: Callable[[Args], Any]) -> argparse.ArgumentParser:
    """The function's docstring is the command's help."""
    description = run.__doc__ or ""
    summary = description.splitlines()[0].replace("%", "%%")
    parser = commands.add_parser(name, help=summary, description=description)
    parser.set_defaults(run=run)
    return parser


def parse_positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return min(int(text), sys.maxsize)


def add_samples(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("samples", help="a file of samples in any supported format, or - for stdin")
    add_reading(parser)


def _parse_field(text: str) -> tuple[str, str]:
    name, separator, column = text.partition("=")
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COLUMN")
    return name, column


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading")
    group.add_argument(
        "--field",
        type=_parse_field,
        action="append",
        default=[],
        metavar="NAME=COLUMN",
        help="take a field from another column; dots address nested ones, and NAME= unsets it",
    )
    group.add_argument("--format", metavar="NAME", help="the row format, if it is not detected")
    group.add_argument(
        "--problems",
        dest="joined_problems",
        metavar="FILE",
        help="the problems of rows that carry only an id",
    )


def get_read_options(args: Args, is_overwritten: bool = False) -> ReadOptions:
    from prm.data.formats import ReadOptions

    return ReadOptions(dict(args.field), args.format, args.joined_problems, is_overwritten)


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="default: float32 on a CPU, and bfloat16 elsewhere",
    )


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME_OR_FILE[:VARIANT]",
        help="such as figure4, figure4:smoke or my_config.py; set a key with --config.KEY=VALUE",
    )


def load_model(source: str, dtype: str) -> Any:
    from prm import runtime

    runtime.configure()
    from prm.models import sharding, store
    from prm.progress import log_message

    model = store.load_model(source, dtype)
    log_message(f"{source} on {sharding.describe_mesh(model.mesh)}")
    return model


def format_table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[make_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def print_report(args: Args, report: Any, render: Callable[[Any], str]) -> None:
    print(json.dumps(report) if args.json else render(report))
