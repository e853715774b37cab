"""Parquet and Arrow, read a few rows at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from indexed_data.errors import DataError
from indexed_data.readers.arrow_values import decoded, decoders_for
from indexed_data.readers.fields import missing_field, names_for
from indexed_data.readers.records import Records
from indexed_data.readers.streams import Advance, Stream
from indexed_data.sources import is_regular, name_of

_BATCH_ROWS = 128


def columnar_records(stream: Stream, kind: str, fields: Sequence[str] | None, advance: Advance) -> Records:
    """With `fields`, only their columns are read."""
    name = name_of(stream.path)
    with ExitStack() as stack:
        if stream.packed or not is_regular(stream.path):  # their table of contents is at the end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream.body, copy)
            copy.seek(0)
            file: Any = copy
            size = 0  # the copy has reported the progress
        else:
            file = stack.enter_context(stream.path.open("rb"))
            size = stream.path.stat().st_size
        number = reported = 0
        try:
            batches = _parquet(file, fields, name) if kind == "parquet" else _arrow(file, fields, name, stream.head)
            for batch, share in batches:
                decoders = decoders_for(batch.schema)
                for first in range(0, batch.num_rows, _BATCH_ROWS):
                    for row in batch.slice(first, _BATCH_ROWS).to_pylist():
                        number += 1
                        yield number, decoded(decoders, row) if decoders else row
                done = min(size, file.tell() if share is None else int(size * share))
                advance(done - reported)
                reported = done
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            after = f" after row {number:,}" if number else ""
            raise DataError(
                f"{name} cannot be read as {kind.title()}{after} ({' '.join(str(error).split())[:200].rstrip('.')}). "
                "Copy it again, or leave it out."
            ) from error


def _parquet(file: Any, fields: Sequence[str] | None, name: str) -> Iterator[tuple[Any, float | None]]:
    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    columns = _columns(table.schema_arrow.names, fields, name)
    rows = 0
    for group in range(table.num_row_groups):  # one reader over all of them holds on to what it has read
        for batch in table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
            rows += batch.num_rows
            yield batch, rows / table.metadata.num_rows


def _arrow(file: Any, fields: Sequence[str] | None, name: str, head: bytes) -> Iterator[tuple[Any, float | None]]:
    if head.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = pyarrow.ipc.open_stream(file)
    columns = _columns(reader.schema.names, fields, name)
    for batch in batches:
        chosen = batch if columns is None else batch.select(columns)
        chosen.validate(full=True)  # nothing else checks the offsets in a damaged file before following them
        yield chosen, None


def _columns(names: Sequence[str], fields: Sequence[str] | None, file_name: str) -> list[str] | None:
    if fields is None:
        return None
    columns = []
    for field in fields:
        found = names_for(field, names) or names_for(field.partition(".")[0], names)
        if not found:
            raise DataError(f"{file_name}: {missing_field(field, dict.fromkeys(names))}")
        columns += found
    return list(dict.fromkeys(columns))
