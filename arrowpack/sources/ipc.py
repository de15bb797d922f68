"""Arrow IPC, as a file or as a stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.sources.base import Batch, Batches, Description, File, Format, Unit

_BYTES_PER_TOKEN = 8


class Ipc(Format):
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        whole = Unit(file, file.size // _BYTES_PER_TOKEN + 1)
        with file.open() as stream:
            schema, _ = _open(stream)
        is_local = isinstance(file.filesystem, pafs.LocalFileSystem)
        if unit_size is None or whole.size <= unit_size or not is_local:
            return schema, [whole]
        return schema, _units(file, unit_size) or [whole]

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        for unit in units:
            left = float(unit.size)
            with unit.file.open() as stream:
                _, batches = _open(stream, unit.extent)
                for batch in batches:
                    batch.validate(full=True)  # unlike the other formats, the reader doesn't
                    share = min(batch.nbytes / _BYTES_PER_TOKEN, left)
                    left -= share
                    yield Batch(pa.Table.from_batches([batch]), share)


def _is_file(stream: pa.NativeFile) -> bool:
    """An IPC file starts with magic bytes. An IPC stream, which `datasets` writes, doesn't."""
    is_file = bool(stream.read_at(6, 0) == b"ARROW1")
    stream.seek(0)
    return is_file


def _open(
    stream: pa.NativeFile, extent: range | None = None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The schema and the batches. `extent` is batch numbers in a file, and bytes in a stream."""
    if _is_file(stream):
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, extent or range(file.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    if extent is None:
        return reader.schema, iter(reader)
    messages = pa.ipc.MessageReader.open_stream(stream.get_stream(extent.start, len(extent)))
    return reader.schema, (pa.ipc.read_record_batch(message, reader.schema) for message in messages)


def _units(file: File, size: int) -> list[Unit]:
    """Runs of record batches, of about `size` tokens each.

    There are none if the batches are compressed, or share the dictionaries of a stream.
    """
    units: list[Unit] = []
    with pa.memory_map(file.path) as mapped:
        whole = mapped.read_buffer()
        stream = pa.BufferReader(whole)
        is_file = _is_file(stream)
        schema, batches = _open(stream)
        if "dictionary<" in str(schema) and not is_file:
            return []
        end = start = 0 if is_file else stream.tell()
        first_row = rows = filled = 0
        for batch in batches:
            if _was_decompressed(batch, whole):
                return []
            if filled >= size:
                units.append(Unit(file, filled, len(units), first_row, rows, range(start, end)))
                start = end
                first_row += rows
                rows = filled = 0
            end = end + 1 if is_file else stream.tell()
            rows += len(batch)
            filled += batch.get_total_buffer_size() // _BYTES_PER_TOKEN + 1
    last = Unit(file, filled, len(units), first_row, rows, range(start, end))
    return [*units, last] if units else []


def _was_decompressed(batch: pa.RecordBatch, mapped: pa.Buffer) -> bool:
    """Whether the batch has buffers, but none of them in the memory-mapped file."""
    buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer]
    is_mapped = any(0 <= buffer.address - mapped.address < len(mapped) for buffer in buffers)
    return bool(buffers) and not is_mapped
