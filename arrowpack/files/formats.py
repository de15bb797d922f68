"""Reading Parquet, Arrow IPC and JSON Lines in bounded batches."""

from __future__ import annotations

import io
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.errors import ArrowpackError, FileError, InvalidValueError
from arrowpack.files.sources import File, Format

_VALUES_A_BATCH = 1 << 20
_MOST_ROWS_A_BATCH = 1 << 14
_JSON_BYTES_A_BATCH = 4 << 20
_BYTES_A_VALUE = 16  # text and images count towards a unit's size at this rate


class Unit(NamedTuple):
    """The least that can be read alone: a row group of Parquet, or the whole of another file."""

    file: File
    size: int
    """Its tokens, or a guess at them from its bytes."""
    group: int = 0
    first_row: int = 0
    rows: int | None = None


Columns = Sequence[str] | None
Description = tuple[pa.Schema | None, list[Unit]]
Batches = Iterator[tuple[pa.Table, float]]


def describe(file: File, columns: Columns) -> Description:
    """The schema, which a file without rows may lack, and the units."""
    with _reading(file):
        return _READERS[file.format][0](file, columns)


def read(units: Sequence[Unit], schema: pa.Schema, only: bool) -> Batches:
    """Adjacent units of one file, as tables, each with the share of `Unit.size` it stands for.

    `only` says that the file may have columns that `schema` leaves out.
    """
    with _reading(units[0].file):
        yield from _READERS[units[0].file.format][1](units, schema, only)


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (ArrowpackError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        # Arrow reports damage as an OSError too, but without a number.
        if isinstance(error, OSError) and (error.errno or "://" in file.name):
            raise FileError(f"Can't read {file.name}: {error}") from None
        reason = str(error).strip().rstrip(".")
        raise InvalidValueError(
            f"{file.name} is damaged, or not in the format its name says: {reason}. "
            "Repair the file or leave it out."
        ) from None


def _open_parquet(stream: pa.NativeFile) -> pq.ParquetFile:
    # With pre_buffer, or without buffer_size, a whole row group is held in memory.
    return pq.ParquetFile(
        stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
    )


def _describe_parquet(file: File, columns: Columns) -> Description:
    with file.open() as stream:
        parquet = _open_parquet(stream)
        schema, metadata = parquet.schema_arrow, parquet.metadata
    paths = parquet.reader.column_paths
    leaves = [leaf for leaf, path in enumerate(paths) if columns is None or path[0] in columns]
    units, row = [], 0
    for number in range(metadata.num_row_groups):  # the footer's own row count can be wrong
        group = metadata.row_group(number)
        chunks = [group.column(leaf) for leaf in leaves]
        stored = sum(chunk.total_uncompressed_size for chunk in chunks) // _BYTES_A_VALUE
        size = max([1, stored, *(chunk.num_values for chunk in chunks)])
        if group.num_rows:
            units.append(Unit(file, size, number, row, group.num_rows))
            row += group.num_rows
    return schema, units


def _read_parquet(units: Sequence[Unit], schema: pa.Schema, only: bool) -> Batches:
    with units[0].file.open() as stream:
        parquet = _open_parquet(stream)
        for unit in units:
            rows, seen = unit.rows or 1, 0
            batch_size = min(max(_VALUES_A_BATCH * rows // unit.size, 1), _MOST_ROWS_A_BATCH)
            columns = schema.names if only else None
            for batch in parquet.iter_batches(batch_size, [unit.group], columns, use_threads=False):
                seen += len(batch)
                yield pa.Table.from_batches([batch]), unit.size * len(batch) / rows
            if seen != rows:
                raise pa.ArrowInvalid(f"row group {unit.group} has {seen} of its {rows} rows")


def _open_ipc(stream: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """IPC comes as a file, which starts with a mark, or as a stream, which `datasets` writes."""
    if stream.read_at(6, 0) == b"ARROW1":
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    stream.seek(0)
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)


def _describe_ipc(file: File, columns: Columns) -> Description:
    with file.open() as stream:
        return _open_ipc(stream)[0], [Unit(file, file.size // 8 + 1)]


def _read_ipc(units: Sequence[Unit], schema: pa.Schema, only: bool) -> Batches:
    [unit] = units
    left = float(unit.size)
    with unit.file.open() as stream:
        for batch in _open_ipc(stream)[1]:
            batch.validate(full=True)  # unlike the other formats, it arrives unchecked
            share = min(batch.nbytes / 8, left)
            left -= share
            yield pa.Table.from_batches([batch]), share


def _json_blocks(file: File) -> Iterator[tuple[bytes, float]]:
    """Whole lines, with the share of the file that has been read."""
    with file.open() as raw:
        compression = "gzip" if file.path.lower().endswith(".gz") else None
        stream = io.BufferedReader(pa.input_stream(raw, compression=compression))
        while block := stream.read(_JSON_BYTES_A_BATCH) + stream.readline():
            if block.removeprefix(BOM_UTF8).strip():
                yield block, raw.tell() / file.size


def _parse_json(file: File, block: bytes, first_row: int, **options: object) -> pa.Table:
    from pyarrow import json

    def parse(data: bytes) -> pa.Table | pa.ArrowInvalid:
        whole = json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, (1 << 31) - 1))
        try:
            table = json.read_json(pa.BufferReader(data), whole, json.ParseOptions(**options))
            table.validate(full=True)  # the parser lets through text that isn't UTF-8
        except pa.ArrowInvalid as error:
            return error
        return table

    if isinstance(result := parse(block), pa.Table):
        return result
    # The parser doesn't always say where, so the first row that it can't get past is searched for.
    lines = [line for line in block.removeprefix(BOM_UTF8).splitlines(True) if line.strip()]
    row = bisect_left(
        range(len(lines)),
        True,
        key=lambda n: not isinstance(parse(b"".join(lines[: n + 1])), pa.Table),
    )
    reason = re.sub(r"( in row \d+)?[ .]*$", "", str(result))
    raise InvalidValueError(
        f"{file.name}: row {first_row + row} can't be read: {reason}. Each line must be one JSON "
        "object in UTF-8, and each column must keep the type it starts with. Mend that row, or "
        "leave the column out with columns=."
    )


def _describe_jsonl(file: File, columns: Columns) -> Description:
    for block, _ in _json_blocks(file):
        found = _parse_json(file, block, 0).schema
        schema = pa.schema([field.with_type(_dates_as_text(field.type)) for field in found])
        bytes_a_token = 2 if file.path.lower().endswith(".gz") else 6
        return schema, [Unit(file, file.size // bytes_a_token + 1)]
    return None, []


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    """The parser takes strings that look like dates for timestamps. They are to stay as written."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_dates_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _read_jsonl(units: Sequence[Unit], schema: pa.Schema, only: bool) -> Batches:
    [unit] = units
    others, row, before = "ignore" if only else "error", 0, 0.0
    for block, share in _json_blocks(unit.file):
        table = _parse_json(
            unit.file, block, row, explicit_schema=schema, unexpected_field_behavior=others
        )
        yield table, unit.size * (share - before)
        row, before = row + len(table), share


_READERS: dict[
    Format,
    tuple[
        Callable[[File, Columns], Description], Callable[[Sequence[Unit], pa.Schema, bool], Batches]
    ],
] = {
    "parquet": (_describe_parquet, _read_parquet),
    "ipc": (_describe_ipc, _read_ipc),
    "jsonl": (_describe_jsonl, _read_jsonl),
}
