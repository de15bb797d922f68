"""The rows of a JSON file as lines of bytes, in bounded batches."""

from __future__ import annotations

import io
from codecs import BOM_UTF8
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.errors import RowError
from arrowpack.formats.base import MAX_ROW_BYTES, File, Unit
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel

_BYTES_PER_BATCH = 4 << 20
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _NEWLINE, _RETURN = b'"\\, \n\r'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


def is_array(file: File) -> bool:
    with file.open() as raw:
        start = pa.input_stream(raw, compression=file.codec).read(4096)
    return bool(start.removeprefix(BOM_UTF8).lstrip().startswith(b"["))


def read_lines(unit: Unit) -> Iterator[tuple[list[bytes], float]]:
    """Lines that aren't blank, with their share of `unit.size`. Errors count rows from the batch.

    A unit with an `extent` has the lines that start in those bytes.
    """
    file, extent = unit.file, unit.extent or range(unit.file.size)
    as_array = unit.extent is None and is_array(file)
    with file.open() as raw:
        raw.seek(max(extent.start - 1, 0))
        source = pa.input_stream(raw, compression=file.codec)
        stream = io.BufferedReader(_ArrayAsLines(source) if as_array else source, 1 << 16)
        left = len(extent) if unit.extent else 1 << 62
        if extent.start:
            left -= len(stream.readline(left + 1)) - 1
        done = extent.start
        while left > 0 and (block := stream.read(min(_BYTES_PER_BATCH, left))):
            if not block.endswith(b"\n"):
                block += stream.readline(MAX_ROW_BYTES)
            left -= len(block)
            lines = block.splitlines() if b"\r" in block else io.BytesIO(block).readlines()
            lines = [one for one in lines if one and (one[0] == _OPEN_OBJECT or not _is_blank(one))]
            if lines and len(lines[-1].removesuffix(b"\n")) > MAX_ROW_BYTES:
                after = f": it has over {MAX_ROW_BYTES:,} bytes, the limit. Split that row."
                raise RowError("Can't read", len(lines) - 1, after)
            share, done = (
                (min(raw.tell(), extent.stop) - done) / len(extent),
                min(raw.tell(), extent.stop),
            )
            if lines:
                yield lines, unit.size * share


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(BOM_UTF8).strip()


class _ArrayAsLines(io.RawIOBase):
    """Reads a JSON array as JSON Lines, with the same number of bytes."""

    def __init__(self, source: pa.NativeFile) -> None:
        self._source, self._state = source, np.zeros(3, np.int64)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        size: int = self._source.readinto(buffer)
        _break_lines(np.frombuffer(buffer, np.uint8, size), self._state)
        if not size and self._state[0]:
            raise pa.ArrowInvalid("its array of rows has no end")
        return size


@kernel
def _break_lines(data: NDArray[np.uint8], state: Ints) -> None:
    """Put a line break between the array's items, and nowhere else."""
    depth, in_string, escaped = state[0], state[1], state[2]
    for at in range(len(data)):
        byte = data[at]
        if in_string:
            in_string = escaped or byte != _QUOTE
            escaped = not escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            in_string = 1
        elif byte in (_NEWLINE, _RETURN):
            data[at] = _SPACE
        elif byte in (_OPEN_LIST, _OPEN_OBJECT):
            depth += 1
            data[at] = _NEWLINE if depth == 1 and byte == _OPEN_LIST else byte
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth -= 1
            data[at] = _NEWLINE if depth == 0 and byte == _CLOSE_LIST else byte
        elif byte == _COMMA and depth == 1:
            data[at] = _NEWLINE
    state[0], state[1], state[2] = depth, in_string, escaped
