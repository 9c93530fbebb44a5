"""JSON Lines and JSON arrays, gzipped or not, as a stream of rows that know their line."""

import contextlib
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from prm import files
from prm.errors import UserError

MAX_ROW_CHARACTERS = 2**26
MAX_NESTING = 64
_CHUNK = 2**20
_ENCODER = json.JSONEncoder(default=str)  # Parquet also has timestamps, decimals and bytes.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_UNDECODED = re.compile("[\udc80-\udcff]")

Record = dict[str, Any]


class Row(dict[str, Any]):
    """A record read from a file. `origin` is its FILE:LINE."""

    __slots__ = ("origin",)
    origin: str


class ParsedRow(Row):
    """A row that has been converted from its format and validated."""

    __slots__ = ()


def make_row(fields: Mapping[str, Any], origin: str) -> Row:
    row = Row(fields)
    row.origin = origin
    return row


def format_location(record: Record) -> str:
    """How a message names this record."""
    if isinstance(record, Row):
        return record.origin
    return f"problem {str(record.get('unique_id') or record.get('problem'))[:60]!r}"


def copy_with_fields(record: Record, **fields: Any) -> Record:
    """A copy with these fields set."""
    if not isinstance(record, Row):
        return record | fields
    copy = type(record)(record, **fields)
    copy.origin = record.origin
    return copy


@contextlib.contextmanager
def open_text(path: files.PathLike) -> Iterator[IO[str]]:
    """Opens a file, or standard input for `-`. Pass what is read through `check_decoded`."""
    with contextlib.ExitStack() as stack:
        raw: Any = sys.stdin.buffer
        if path != "-":
            raw = stack.enter_context(files.make_path(path).open("rb"))
        stream: Any = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
        try:
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.open(stream)  # noqa: SIM115
            if stream.peek(4).startswith(b"PAR1"):
                raise UserError(
                    f"{path}: this is a Parquet file; give it a name ending in .parquet"
                )
            encoding = json.detect_encoding(stream.peek(4)[:4])
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
            raise UserError(f"{path}: the file is cut off or damaged: {error}") from None


def check_decoded(text: str, path: files.PathLike, first_line: int = 1) -> str:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8")
    return text


def read_rows(path: files.PathLike) -> Iterator[Row]:
    """Yields the objects of a file, whether one to a line, indented or in an array."""
    decode = json.JSONDecoder().raw_decode
    with open_text(path) as stream:
        text, at, line, in_array, exhausted = "", 0, 1, False, False
        while True:
            start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            if text.startswith("]" if in_array else "[", at):
                in_array, at = not in_array, at + 1
                continue
            try:
                value, end = decode(text, at)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before the last line is not for want of text.
                if exhausted or text.find("\n", error.pos) >= 0:
                    if at < len(text):
                        raise _make_syntax_error(error, f"{path}:{line}", at) from None
                    if in_array:
                        raise UserError(f"{path}:{line}: the array is cut off") from None
                    return
                if len(text) - at > MAX_ROW_CHARACTERS:
                    limit = f"{MAX_ROW_CHARACTERS:,} characters"
                    raise UserError(f"{path}:{line}: row is over the limit of {limit}") from None
                pending = len(text) - at
                more = stream.read(max(_CHUNK, min(3 * pending, MAX_ROW_CHARACTERS - pending)))
                check_decoded(more, path, line + text.count("\n", at))
                text, at, exhausted = text[at:] + more, 0, not more
                continue
            except RecursionError:
                raise make_nesting_error(f"{path}:{line}") from None
            except ValueError:
                raise UserError(f"{path}:{line}: a number has too many digits") from None
            if not isinstance(value, dict):
                raise UserError(f"{path}:{line}: expected a JSON object, found {value!r:.40}")
            yield make_row(value, f"{path}:{line}")
            line, at = line + text.count("\n", at, end), end


def _make_syntax_error(error: json.JSONDecodeError, origin: str, row_start: int) -> UserError:
    near = error.doc[max(row_start, error.pos - 20) : error.pos + 20]
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return UserError(f"{origin}: row is cut off or not valid JSON ({cause}, near {near!r})")


def make_nesting_error(origin: str) -> UserError:
    return UserError(f"{origin}: nested more than {MAX_NESTING} levels deep")


def exceeds_max_nesting(values: list[Any]) -> bool:
    for _ in range(MAX_NESTING):
        containers = [value for value in values if isinstance(value, list | dict)]
        if not containers:
            return False
        values = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    return True


def check_output_name(path: files.PathLike | None) -> None:
    if str(path).lower().endswith((".csv", ".tsv")):
        raise UserError(f"{path}: samples are not written as CSV; use .jsonl or .parquet")


def write_rows(records: Iterable[Record], path: files.PathLike | None = None) -> None:
    """Writes JSON Lines atomically, or to standard output. The name may end in .gz or .parquet."""
    check_output_name(path)
    with contextlib.ExitStack() as stack:
        stream: Any = sys.stdout.buffer
        if path not in (None, "-"):
            stream = stack.enter_context(files.open_atomically(str(path)))
        if str(path).lower().endswith(".parquet"):
            from prm.data import parquet

            parquet.write_rows(records, stream, str(path))
            return
        if str(path).endswith(".gz"):
            stream = stack.enter_context(gzip.GzipFile("", "wb", 4, stream, mtime=0))
        for record in records:
            stream.write(_ENCODER.encode(record).encode() + b"\n")
        stream.flush()
