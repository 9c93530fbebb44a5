"""`prm label --by people`."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from prm.errors import UserError

Record = dict[str, Any]
_SETTINGS = {
    "overlap": (float, "SHARE", "share of tasks that go to two people (default: 0)"),
    "gold": (str, "FILE", "rated solutions, for screening and quality control"),
    "screening": (int, "N", "gold questions that screen each labeller (default: 30)"),
    "quality_share": (float, "SHARE", "share of tasks that are hidden gold (default: 0.05)"),
    "phase": (int, "{1,2}", "2 rates solutions (default); 1 builds them from candidate steps"),
    "candidates": (int, "N", "candidate steps at each position in phase 1 (default: 5)"),
    "lease_minutes": (float, "M", "an idle task may be handed over after this (default: 30)"),
    "host": (str, "HOST", "address to listen on (default: 127.0.0.1)"),
    "port": (int, "PORT", "port to listen on (default: 8642)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("--by people").add_argument
    add("--labellers", metavar="N|A,B", help="a count or names (default: as last time, or 1)")
    add("--instructions", metavar="FILE", help="your own labelling instructions, as plain text")
    for name, (kind, metavar, text) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=text)
    add("--database", metavar="FILE", help="where work is saved (default: SAMPLES.labels.sqlite)")
    add("--export", metavar="FILE", help="also write raw PRM800K, at the end or on Ctrl-C")
    add("--no-serve", action="store_true", help="report and export the work so far, then stop")


def run_labelling(
    args: argparse.Namespace,
    samples: Sequence[Record],
    propose: Callable[[Record, list[str], int], list[str]] | None = None,
) -> Iterable[Record]:
    from prm.data import jsonl
    from prm.labels import people
    from prm.progress import log_message

    database = args.database or _get_default_database(args.samples)
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    if (names := args.labellers) is not None:
        labellers = int(names) if names.isdecimal() else [n.strip() for n in names.split(",")]
        settings["labellers"] = labellers
    if args.instructions:
        with jsonl.open_text(args.instructions) as stream:
            settings["instructions"] = jsonl.check_decoded(stream.read(), args.instructions)
    if args.output and Path(args.output).resolve() == Path(database).resolve():
        raise UserError(f"-o would overwrite {database}; give it a file of its own")
    if args.export:
        for other in filter(None, (database, args.samples, args.gold, args.output)):
            if Path(args.export).resolve() == Path(other).resolve():
                raise UserError(f"--export would overwrite {other}; give it a file of its own")

    def export() -> None:
        if args.export:
            jsonl.write_rows(people.export_prm800k(database), args.export)

    try:
        if args.no_serve:
            log_message(people.format_agreement(people.agreement(database)))
            rows = people.read_ratings(samples, database, settings.get("phase", 2))
        else:
            rows = people.label_by_people(samples, database, propose=propose, **settings)
    except KeyboardInterrupt:
        export()
        log_message(f"Every rating is saved in {database}. The same command resumes.")
        raise
    export()
    return rows


def _get_default_database(samples: str) -> str:
    if not Path(samples).is_file():
        raise UserError(f"{samples} is not a local file; say where to save work with --database")
    return f"{samples}.labels.sqlite"
