"""Where rows come from: JSON, Parquet and CSV files, TFDS, and Hugging Face data sets."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prm import files
from prm.data import jsonl
from prm.data.jsonl import Row
from prm.errors import UserError

_HUB_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/([\w.-]+))?(?::([\w.-]+))?")
_HUB_PARQUET_REVISION = "refs/convert/parquet"  # The hub converts every public data set to this.


def _read_parquet_rows(source: str) -> Iterator[Row]:
    from prm.data import parquet

    return parquet.read_rows(source)


def _read_tfds_rows(source: str) -> Iterator[Row]:
    from prm.data.tfds import read_data_set

    return read_data_set(source.removeprefix("tfds:"))


def _has_unnamed_value(header: list[str], cells: list[str]) -> bool:
    """The first column may be unnamed, as the index that pandas writes is."""
    pairs = itertools.zip_longest(header[1:], cells[1:], fillvalue="")
    return any(cell.strip() and not name for name, cell in pairs)


def _read_csv_rows(source: str) -> Iterator[Row]:
    """The first row is the header. An empty cell is an absent field."""
    with jsonl.open_text(source) as stream:
        text = jsonl.check_decoded(stream.read(), source)
    header_line = text.lstrip().partition("\n")[0]
    csv.field_size_limit(jsonl.MAX_ROW_CHARACTERS)
    reader = csv.reader(
        io.StringIO(text), delimiter=max(",;\t", key=header_line.count), strict=True
    )
    header: list[str] = []
    try:
        for cells in reader:
            origin = f"{source}:{reader.line_num}"
            if not "".join(cells).strip():
                continue
            if not header:
                header = [cell.strip().lower() for cell in cells]
                if len(set(filter(None, header))) < len(list(filter(None, header))):
                    raise UserError(f"{origin}: the header names a column twice")
            elif _has_unnamed_value(header, cells):
                raise UserError(
                    f"{origin}: a value has no column name; the header must"
                    " be the first row, and a cell that holds the delimiter needs quotes"
                )
            elif [cell.strip().lower() for cell in cells] != header:
                pairs = zip(header, cells, strict=False)
                yield jsonl.make_row({k: v.strip() for k, v in pairs if k and v.strip()}, origin)
    except csv.Error as error:
        raise UserError(f"{source}:{reader.line_num}: not valid CSV: {error}") from None


def _choose_one(source: str, kind: str, given: str | None, options: set[str], default: str) -> str:
    chosen = given or (min(options) if len(options) == 1 else default)
    if chosen not in options:
        raise UserError(
            f"{source}: name a {kind}, as in hf:OWNER/NAME/CONFIG:SPLIT; this data set has"
            f" {', '.join(sorted(options))}"
        )
    return chosen


def _download_hub_files(source: str) -> list[str]:
    import huggingface_hub

    if not (match := _HUB_NAME.fullmatch(source)):
        raise UserError(f"{source}: expected hf:OWNER/NAME[/CONFIG][:SPLIT]")
    repository, config, split = match.groups()
    location = {"repo_type": "dataset", "revision": _HUB_PARQUET_REVISION}
    try:
        names = huggingface_hub.list_repo_files(repository, **location)  # type: ignore[arg-type]
        paths = [name.split("/") for name in sorted(names) if name.endswith(".parquet")]
        config = _choose_one(source, "config", config, {path[0] for path in paths}, "default")
        paths = [path for path in paths if path[0] == config]
        splits = {path[1] for path in paths}
        if any(name.startswith("partial-") for name in splits):
            raise UserError(f"{source}: the hub converts only part of it; download its files")
        split = _choose_one(source, "split", split, splits, default="")
        return [
            huggingface_hub.hf_hub_download(repository, "/".join(path), **location)  # type: ignore[call-overload]
            for path in paths
            if path[1] == split
        ]
    except OSError as error:
        raise UserError(f"{source}: Hugging Face answered: {str(error).splitlines()[0]}") from None


def _read_hub_rows(source: str) -> Iterator[Row]:
    rows = (row for path in _download_hub_files(source) for row in _read_parquet_rows(path))
    for number, row in enumerate(rows, start=1):
        yield jsonl.make_row(row, f"{source}:{number}")


def _fingerprint_hub_files(source: str) -> str:
    return files.hash_json([files.hash_file(path) for path in _download_hub_files(source)])


class SourceKind(NamedTuple):
    pattern: str  # Searched for in the source's name, without case.
    read_rows: Callable[[str], Iterator[Row]]
    fingerprint: Callable[[str], str] = files.hash_file


_SOURCE_KINDS = (
    SourceKind(r"^tfds:", _read_tfds_rows, str),  # Its checksums are fixed.
    SourceKind(r"^hf:", _read_hub_rows, _fingerprint_hub_files),
    SourceKind(r"\.parquet$", _read_parquet_rows),
    SourceKind(r"\.[ct]sv(\.gz)?$", _read_csv_rows),
    SourceKind("", jsonl.read_rows),
)


def _get_kind(source: str) -> SourceKind:
    return next(kind for kind in _SOURCE_KINDS if re.search(kind.pattern, source, re.IGNORECASE))


def read_source_rows(source: str) -> Iterator[Row]:
    return _get_kind(source).read_rows(source)


def fingerprint_source(source: str) -> str:
    return _get_kind(source).fingerprint(source)
