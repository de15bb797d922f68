"""Arrow IPC, as a file or as a stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from arrowpack.formats.base import Batch, Batches, Description, File, Format, Unit


class Ipc(Format):
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    def describe(self, file: File, columns: Sequence[str] | None) -> Description:
        with file.open() as stream:
            return _open(stream)[0], [Unit(file, file.size // 8 + 1)]

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        [unit] = units
        left = float(unit.size)
        with unit.file.open() as stream:
            for batch in _open(stream)[1]:
                batch.validate(full=True)  # unlike the other formats, the reader doesn't check it
                share = min(batch.nbytes / 8, left)
                left -= share
                yield Batch(pa.Table.from_batches([batch]), share)


def _open(stream: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """An IPC file starts with magic bytes. An IPC stream, which `datasets` writes, doesn't."""
    if stream.read_at(6, 0) == b"ARROW1":
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    stream.seek(0)
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)
