"""Parses arguments, runs one command, and turns mistakes into one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from prm.cli import launch, models, records, reports
from prm.errors import EXIT_RETRY, EXIT_USER_ERROR, PreemptedError, UserError, describe_os_error
from prm.terminal import make_printable

_OVERRIDE = "--config."
_TAKE_OVERRIDES = ("run", "train", "plan", "launch")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="prm",
        description="Train, run and evaluate process and outcome reward models.",
        epilog="Start with: prm run --config figure4 --workdir runs/figure4",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for module in (models, records, reports, launch):
        module.add_commands(commands)
    return parser


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides, words = [], {}, iter(arguments)
    for word in words:
        if word.startswith(_OVERRIDE) and arguments[0] in _TAKE_OVERRIDES:
            key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            given = value if equals else next(words, None)
            if given is None:
                raise UserError(f"{word} needs a value, as in {word}=VALUE")
            overrides[key] = given
        else:
            rest.append(word)
    return rest, overrides


def _report_failure(message: object, status: int) -> int:
    print("prm:", *make_printable(str(message)).splitlines(), file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        rest, overrides = _split_overrides(sys.argv[1:] if arguments is None else arguments)
        args = _make_parser().parse_args(rest, argparse.Namespace(overrides=overrides))
        return args.run(args) or 0
    except UserError as error:
        return _report_failure(error, EXIT_USER_ERROR)
    except BrokenPipeError:  # The reader, such as `head`, has what it wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        return _report_failure(describe_os_error(error), EXIT_USER_ERROR)
    except PreemptedError as error:
        return _report_failure(f"{error}; run the same command to resume", EXIT_RETRY)
    except MemoryError:
        return _report_failure("out of memory; split the input, or use a larger machine", 1)
    except KeyboardInterrupt:
        return _report_failure("interrupted", 130)
