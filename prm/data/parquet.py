"""Parquet files, read and written a batch at a time. A null is an absent field, except
where it marks a failed request or an unfinished sample.
"""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow
import pyarrow.parquet

from prm import files
from prm.data.columns import NULLABLE_SOLUTION_COLUMNS
from prm.data.jsonl import Record, Row, make_row
from prm.errors import UserError

_BATCH_BYTES = 2**22
_MAX_BATCH_ROWS = 1024


def _list_nullable_struct_columns(batch: pyarrow.RecordBatch) -> list[str]:
    """Returns the step-probability columns in which Parquet has filled absent keys with nulls."""
    names = []
    for field in batch.schema:
        if field.name.endswith("rating_probs") and pyarrow.types.is_list(field.type):
            steps = batch[field.name].flatten()
            if pyarrow.types.is_struct(steps.type) and any(c.null_count for c in steps.flatten()):
                names.append(field.name)
    return names


def read_rows(path: str) -> Iterator[Row]:
    with files.make_path(path).open("rb") as stream:
        try:
            parquet_file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20)
            metadata = parquet_file.metadata
            size = sum(
                metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)
            )
            batch_rows = min(_MAX_BATCH_ROWS, 1 + _BATCH_BYTES * metadata.num_rows // max(size, 1))
            numbers = itertools.count(1)
            for batch in parquet_file.iter_batches(batch_rows, use_threads=False):
                struct_columns = _list_nullable_struct_columns(batch)
                for values in batch.to_pylist():
                    row = {name: value for name, value in values.items() if value is not None}
                    for name in values.keys() - row.keys():
                        is_unfinished = name == "answer" and row.get("is_correct") is False
                        if is_unfinished or name in NULLABLE_SOLUTION_COLUMNS:
                            row[name] = None
                    for name in row.keys() & struct_columns:
                        row[name] = [
                            {key: p for key, p in step.items() if p is not None}
                            for step in row[name]
                        ]
                    yield make_row(row, f"{path}:{next(numbers)}")
        except pyarrow.ArrowException as error:
            raise UserError(f"{path}: not a valid Parquet file: {error}") from None


def write_rows(records: Iterable[Record], stream: IO[bytes], name: str) -> None:
    """Spools the rows to a temporary file, since the schema depends on all of them."""
    schema, batch_count = pyarrow.schema([]), 0
    with tempfile.TemporaryFile() as spool:
        for batch in itertools.batched(records, _MAX_BATCH_ROWS, strict=False):
            for column in dict.fromkeys(key for record in batch for key in record):
                try:
                    column_type = pyarrow.array([record.get(column) for record in batch]).type
                    schemas = [schema, pyarrow.schema({column: column_type})]
                    schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
                except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
                    raise UserError(
                        f"{name}: Parquet cannot hold the values of `{column}` ({error});"
                        " write JSON Lines instead"
                    ) from None
            pickle.dump([dict(record) for record in batch], spool)
            batch_count += 1
        spool.seek(0)
        try:
            with pyarrow.parquet.ParquetWriter(stream, schema, compression="zstd") as writer:
                for _ in range(batch_count):
                    writer.write_table(pyarrow.Table.from_pylist(pickle.load(spool), schema))
        except pyarrow.ArrowException as error:
            raise UserError(f"{name}: {error}; write JSON Lines instead") from None
