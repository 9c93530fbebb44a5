"""Parses the rows of any source, or a Python caller's, into validated problems and samples."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prm.data.columns import AmbiguousRowError, check_no_other_solution, get_nested
from prm.data.jsonl import (
    ParsedRow,
    Record,
    Row,
    check_decoded,
    format_location,
    make_row,
    open_text,
)
from prm.data.records import get_problem_id, has_solution, require_field
from prm.data.row_formats import ROW_FORMATS, SourceState
from prm.data.sources import read_source_rows
from prm.data.validation import validate_row
from prm.errors import UserError
from prm.files import PathLike
from prm.progress import log_message

Sources = PathLike | Sequence[PathLike]


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The options `--field`, `--format` and `--problems`."""

    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)  # An empty column unsets.
    format: str | None = None
    problems: PathLike | None = None
    is_overwritten: bool = False  # The output replaces this source, so no row or field may be lost.

    def __post_init__(self) -> None:
        if self.format not in (None, *ROW_FORMATS):
            raise UserError(f"--format {self.format}: choose from {', '.join(ROW_FORMATS)}")


_DEFAULT_OPTIONS = ReadOptions()


def list_sources(sources: Sources) -> list[str]:
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    return [os.fspath(path) for path in paths]


def _apply_fields(row: Record, fields: Mapping[str, str], is_first_row: bool) -> Record:
    """Moves each column to its field. A value that this replaces is kept as `source_NAME`."""
    values = {name: get_nested(row, column) for name, column in fields.items() if column}
    for name, value in values.items():
        if is_first_row and value is None and fields[name].partition(".")[0] not in row:
            raise AmbiguousRowError(f"there is no column `{fields[name]}`", name)
    moved = set(fields.values())
    mapped = {key: value for key, value in row.items() if key not in moved and key not in fields}
    replaced = {f"source_{key}": row[key] for key in fields if key in row and key not in moved}
    if "text" in fields:
        mapped.pop("text_from_solution", None)
    return mapped | replaced | values


@functools.lru_cache(maxsize=64)
def _list_possible_formats(columns: tuple[str, ...]) -> list[str]:
    return [
        name for name, row_format in ROW_FORMATS.items() if row_format.columns.issubset(columns)
    ]


def _detect_format(row: Record) -> str:
    for name in _list_possible_formats(tuple(row)):
        row_format = ROW_FORMATS[name]
        if all(row[column] is not None for column in row_format.columns) and row_format.matches(
            row
        ):
            return name
    raise AssertionError("the generic format matches every row")


def _is_sample(record: Record) -> bool:
    return has_solution(record) or "ground_truth_answer" in record or "is_correct" in record


def _use_written_solution(problem: Record) -> Record:
    check_no_other_solution(problem)
    sample = problem | {"text": problem["solution"], "text_from_solution": True}
    sample["ground_truth_answer"] = sample.pop("answer", None)
    return sample


def _check_lossless(row: Record, records: Sequence[Record], format_name: str) -> None:
    # `answer` may move to `ground_truth_answer` or `source_answer`.
    if len(records) != 1 or not row.keys() - {"answer"} <= records[0].keys():
        raise UserError(
            f"{format_location(row)}: writing over this {format_name} file would lose rows"
            " or fields;"
            " give -o another file"
        )


def _parse_rows(
    rows: Iterable[Row], options: ReadOptions, state: SourceState, wants_samples: bool
) -> Iterator[ParsedRow]:
    """The first row decides the format, and a later row of another format is an error."""
    format_name = options.format
    if not format_name and options.fields.keys() & {"text", "steps"}:
        format_name = "generic"
    is_detected = not format_name
    uses_written_solutions: set[bool] = set()
    for index, row in enumerate(rows):
        skipped_count = state.skipped.total() if state.skipped else 0
        try:
            mapped = _apply_fields(row, options.fields, index == 0) if options.fields else row
            row_format_name = _detect_format(mapped) if is_detected else format_name
            format_name = format_name or row_format_name or "generic"
            if row_format_name not in (format_name, "generic"):
                raise UserError(
                    f"{row.origin}: this row has the format {row_format_name}, but the first row"
                    f" has {format_name}; keep one format in each file"
                )
            records = list(ROW_FORMATS[format_name].convert(mapped, state))
            if wants_samples and format_name == "generic" and records:
                first = records[0]
                is_written = not _is_sample(first) and isinstance(first.get("solution"), str)
                uses_written_solutions.add(is_written)
                if len(uses_written_solutions) > 1:
                    cause = "some rows have a model's solution, and others only the problem's own"
                    raise AmbiguousRowError(cause, "text")
                if is_written:
                    records = [_use_written_solution(first)]
        except UserError:
            raise
        except AmbiguousRowError as error:
            raise UserError(
                f"{row.origin}: {error}. The columns are {', '.join(row):.300};"
                f" pass --field {error.field}=COLUMN"
            ) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise UserError(f"{row.origin}: not a valid {format_name} row: {cause}") from None
        if not records and state.skipped.total() == skipped_count:
            state.skipped["with no solutions"] += 1
        if options.is_overwritten:
            _check_lossless(make_row(mapped, row.origin), records, format_name)
        for record in records:
            parsed = ParsedRow(record)
            parsed.origin = row.origin
            yield validate_row(parsed)


def _read_records(
    sources: Sources,
    options: ReadOptions,
    skipped: Counter[str],
    keep_filtered: bool,
    wants_samples: bool,
) -> Iterator[ParsedRow]:
    problems = None
    if options.problems:
        problems = {get_problem_id(problem): problem for problem in read_problems(options.problems)}

    def read_rows(source: str) -> Iterator[Row]:
        rows = read_source_rows(source)
        if (first := next(rows, None)) is None:
            raise UserError(f"{source}: the file is empty")
        yield first
        yield from rows

    for source in list_sources(sources):
        state = SourceState(skipped, keep_filtered, options.fields.keys(), problems)
        yield from _parse_rows(read_rows(source), options, state, wants_samples)


def report_dropped(dropped: Counter[str]) -> None:
    if dropped:
        log_message(
            f"left out rows: {', '.join(f'{count} {why}' for why, count in dropped.items())}"
        )


def read_samples(
    sources: Sources,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    keep_filtered: bool = False,
    dropped: Counter[str] | None = None,
) -> Iterator[Record]:
    """Streams samples. A problem with a written `solution` is read as one sample.

    Rows that give no sample are counted in `dropped`, or else reported at the end. They include
    the PRM800K rows that the paper filters out, unless `keep_filtered`.
    """
    skipped = Counter[str]() if dropped is None else dropped
    yield from _read_records(sources, options, skipped, keep_filtered, wants_samples=True)
    if dropped is None:
        report_dropped(skipped)


def _parse_in_memory(rows: Iterable[Record], wants_samples: bool) -> Iterator[Record]:
    state = SourceState(Counter(), keep_filtered=not wants_samples)
    for number, row in enumerate(rows, start=1):
        if isinstance(row, ParsedRow):
            yield row
        elif isinstance(row, Mapping):
            origin = row.origin if isinstance(row, Row) else f"row {number}"
            yield from _parse_rows([make_row(row, origin)], _DEFAULT_OPTIONS, state, wants_samples)
        else:
            raise UserError(f"row {number}: expected a dict, found {row!r:.40}")
    report_dropped(state.skipped)


def parse_samples(rows: Iterable[Record]) -> Iterator[Record]:
    """Gives a Python caller's dicts the conversion and the checks that a file's rows get."""
    return _parse_in_memory(rows, wants_samples=True)


def _collect_problems(records: Iterable[Record]) -> list[Record]:
    problems: list[Record] = []
    sampled_ids = set()
    for record in records:
        require_field(record, "problem")
        if not _is_sample(record):
            problems.append(record)
        elif get_problem_id(record) not in sampled_ids:
            sampled_ids.add(get_problem_id(record))
            kept_fields = ("unique_id", "problem", "subject", "level")
            problem = ParsedRow({key: record[key] for key in kept_fields if key in record})
            problem["answer"], problem.origin = (
                record.get("ground_truth_answer"),
                format_location(record),
            )
            problems.append(problem)
    return problems


def read_problems(sources: Sources, options: ReadOptions = _DEFAULT_OPTIONS) -> list[Record]:
    """The rows of a problem file, or the distinct problems of any sample file."""
    records = _read_records(sources, options, Counter(), keep_filtered=True, wants_samples=False)
    return _collect_problems(records)


def parse_problems(rows: Iterable[Record]) -> list[Record]:
    """Does for a Python caller's dicts what `read_problems` does, but refuses solutions."""
    records = list(_parse_in_memory(rows, wants_samples=False))
    if sample := next(filter(has_solution, records), None):
        raise UserError(
            f"{format_location(sample)}: a problem has no `steps` or `text`; sampling"
            " starts from the problem"
        )
    return _collect_problems(records)


def read_documents(sources: Sources, options: ReadOptions = _DEFAULT_OPTIONS) -> Iterator[Record]:
    """Text for a language model: each .txt, .md or .tex file whole, or the rows of other files."""
    for source in list_sources(sources):
        if source.removesuffix(".gz").lower().endswith((".txt", ".md", ".tex")):
            with open_text(source) as stream:
                yield make_row({"text": check_decoded(stream.read(), source)}, f"{source}:1")
        else:
            yield from read_samples(source, options)
