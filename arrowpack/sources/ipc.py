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
                for batch in _open(stream, unit.extent)[1]:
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
    """An `extent` has the numbers of a file's batches, or the bytes of a stream's."""
    if _is_file(stream):
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, extent or range(file.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    if extent is None:
        return reader.schema, iter(reader)
    messages = pa.ipc.MessageReader.open_stream(stream.get_stream(extent.start, len(extent)))
    return reader.schema, (pa.ipc.read_record_batch(message, reader.schema) for message in messages)


def _units(file: File, size: int) -> list[Unit]:
    """Runs of record batches. Empty if finding them means reading them, or they share state."""
    units: list[Unit] = []
    with pa.memory_map(file.path) as mapped:
        whole = mapped.read_buffer()
        stream = pa.BufferReader(whole)
        is_file, (schema, batches) = _is_file(stream), _open(stream)
        if "dictionary<" in str(schema) and not is_file:
            return []
        end = start = 0 if is_file else stream.tell()
        first_row = rows = filled = 0
        for batch in batches:
            buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer]
            if buffers and not any(
                0 <= buffer.address - whole.address < len(whole) for buffer in buffers
            ):
                return []  # it was decompressed
            if filled >= size:
                units.append(Unit(file, filled, len(units), first_row, rows, range(start, end)))
                start, first_row, rows, filled = end, first_row + rows, 0, 0
            end, rows = end + 1 if is_file else stream.tell(), rows + len(batch)
            filled += batch.get_total_buffer_size() // _BYTES_PER_TOKEN + 1
    last = Unit(file, filled, len(units), first_row, rows, range(start, end))
    return [*units, last] if units else []
