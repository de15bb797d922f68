"""Parquet, which is also the stored format of packs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.core.columns.index import as_numpy, is_list
from arrowpack.errors import LEAVE_OUT, InvalidTypeError
from arrowpack.sources.base import Batch, Batches, Description, File, Format, Unit
from arrowpack.util.atomic import arrow_sink

_VALUES_PER_BATCH = 1 << 20
_MAX_ROWS_PER_BATCH = 1 << 14
_MAX_ROWS_WITH_DICTIONARY = 1 << 10  # the first rows may be the small ones
_BYTES_PER_VALUE = 16  # text and images count towards a unit's size at this rate
_MIN_BYTES_PER_WRITE = 8 << 20
_SAMPLE_VALUES = 1 << 16  # about those of a row group of packs
PACKS_ROW_GROUP_BYTES = 1 << 20
"""A shuffled read holds many row groups at once, so those of packs are small."""


class Parquet(Format):
    suffixes = (".parquet", ".pq")

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        with file.open() as stream:
            parquet = _open(stream)
            schema = parquet.schema_arrow
            metadata = parquet.metadata
        paths = parquet.reader.column_paths
        leaves = [leaf for leaf, path in enumerate(paths) if columns is None or path[0] in columns]
        units = []
        row = 0
        for number in range(metadata.num_row_groups):  # the footer's own row count can be wrong
            group = metadata.row_group(number)
            chunks = [group.column(leaf) for leaf in leaves]
            stored = sum(chunk.total_uncompressed_size for chunk in chunks) // _BYTES_PER_VALUE
            size = max([1, stored, *(chunk.num_values for chunk in chunks)])
            if group.num_rows:
                units.append(Unit(file, size, number, row, group.num_rows))
                row += group.num_rows
        return schema, units

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        with units[0].file.open() as stream:
            parquet = _open(stream)
            for unit in units:
                rows = unit.rows or 1
                seen = 0
                batch_size = min(max(_VALUES_PER_BATCH * rows // unit.size, 1), _MAX_ROWS_PER_BATCH)
                columns = schema.names if selects else None
                batch_size = _within_bytes(parquet, unit.group, schema.names, batch_size)
                for batch in parquet.iter_batches(
                    batch_size, [unit.group], columns, use_threads=False
                ):
                    seen += len(batch)
                    yield Batch(pa.Table.from_batches([batch]), unit.size * len(batch) / rows)
                if seen != rows:
                    raise pa.ArrowInvalid(f"row group {unit.group} has {seen} of its {rows} rows")


def _within_bytes(parquet: pq.ParquetFile, group: int, names: list[str], batch_size: int) -> int:
    """`batch_size`, or less if the first rows of the row group turn out to be large.

    A dictionary stores a repeated text once, so the footer doesn't show how large rows are.
    """
    metadata = parquet.metadata.row_group(group)
    paths = parquet.reader.column_paths
    chunks = [
        (path[0], metadata.column(leaf)) for leaf, path in enumerate(paths) if path[0] in names
    ]
    dictionary_columns = [
        name
        for name, chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    ]
    if not dictionary_columns:
        return batch_size
    first = next(
        parquet.iter_batches(
            16, [group], list(dict.fromkeys(dictionary_columns)), use_threads=False
        )
    )
    fitting = _VALUES_PER_BATCH * _BYTES_PER_VALUE * len(first) // max(first.nbytes, 1)
    return int(min(batch_size, max(fitting, 1), _MAX_ROWS_WITH_DICTIONARY))


def _open(stream: pa.NativeFile) -> pq.ParquetFile:
    # With pre_buffer, or without buffer_size, a whole row group is held in memory.
    return pq.ParquetFile(
        stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
    )


def write_parquet(
    file: BinaryIO,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    footer: Callable[[], Mapping[str, Any]] | None = None,
    row_group_bytes: int | None = None,
) -> None:
    """Write the batches. `footer` is called after the last batch, and gives the metadata to add."""
    tables = _gathered(batches)
    table = next(tables, None)
    encoding = _encoding(pa.table({}) if table is None else table)
    with arrow_sink(file) as sink, pq.ParquetWriter(sink, schema, **encoding) as writer:
        while table is not None:
            groups = -(-table.nbytes // row_group_bytes) if row_group_bytes else 1
            writer.write_table(table, row_group_size=-(-len(table) // groups))
            table = next(tables, None)
        if footer is not None:
            writer.add_key_value_metadata(
                {key: json.dumps(value) for key, value in footer().items()}
            )


def _encoding(first: pa.Table) -> dict[str, Any]:
    """The writer's options, chosen from the first rows.

    Encoding is most of a job's time. docs/reference/format.md has the reasons for these choices.
    """
    repeats = {
        f"{field.name}.list.element": _has_many_repeats(first[field.name])
        for field in first.schema
        if is_list(field.type) and field.type.value_type == pa.int64()
    }
    return {
        "compression": "zstd",
        "compression_level": 1,
        "use_dictionary": [name for name in repeats if repeats[name]],
        "column_encoding": {name: "DELTA_BINARY_PACKED" for name in repeats if not repeats[name]},
        "write_statistics": False,
        "write_page_checksum": True,
        "write_batch_size": 1 << 13,
    }


def _has_many_repeats(lists: pa.ChunkedArray) -> bool:
    values = pa.chunked_array([chunk.flatten() for chunk in lists.chunks], pa.int64())
    sample = as_numpy(values[:_SAMPLE_VALUES].combine_chunks())
    return 3 * len(np.unique(sample)) < len(sample)


def stored_schema(schema: pa.Schema) -> pa.Schema:
    """The schema that a Parquet file has when it is read, if it was written with this one."""
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, schema).close()
    return pq.read_schema(pa.BufferReader(sink.getvalue()))


def require_writable(schema: pa.Schema) -> None:
    """Refuse a type that Parquet can't store, before any work is done."""
    for field in schema:
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except (pa.ArrowException, OSError) as error:
            raise InvalidTypeError(
                f"Parquet can't store column {field.name!r}: {error}. Cast it.", *LEAVE_OUT
            ) from None


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """The batches, joined into tables that are large enough for one write."""
    held = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= _MIN_BYTES_PER_WRITE:
            yield pa.Table.from_batches(held)
            held = []
            size = 0
    if held:
        yield pa.Table.from_batches(held)
