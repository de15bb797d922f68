"""The rows of a JSON file as lines of bytes, in bounded batches, whatever its layout."""

from __future__ import annotations

import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.errors import RowError
from arrowpack.sources.base import MAX_ROW_BYTES, File, Unit
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel, unsigned
from arrowpack.util.threads import map_ahead

_BYTES_PER_BATCH = 4 << 20
_T = TypeVar("_T")
_HEAD_BYTES = 1 << 14
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _NEWLINE, _RETURN = b'"\\, \n\r'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_INDENTED_OBJECT = re.compile(
    rb"""
    \{ ( " (\\. | [^"\\\r\n])* " | [^"\r\n] )*  # The first line has only whole strings,
    (?<= [{\[,:] ) \s* [\r\n]                   # and ends inside the object.
    ( [ \t]+ \S | " )                           # A new row of JSON Lines doesn't start like this.
    """,
    re.VERBOSE,
)


def map_lines(function: Callable[[list[bytes], float], _T], unit: Unit) -> Iterator[_T]:
    """The function's result for each batch of `read_lines`, on the workers that are free."""
    return map_ahead(lambda batch: function(*batch), read_lines(unit))


def read_lines(unit: Unit) -> Iterator[tuple[list[bytes], float]]:
    """Lines that aren't blank, with their share of `unit.size`. Errors count rows from the batch.

    A unit with an `extent` has the lines that start in those bytes. With a `head`, it has only
    one batch, of that size.
    """
    file = unit.file
    extent = unit.extent or range(file.size)
    layout = JsonLayout.LINES if unit.extent else layout_of(file)
    with file.open() as raw:
        raw.seek(max(extent.start - 1, 0))
        source = pa.input_stream(raw, compression=file.codec)
        if layout is not JsonLayout.LINES:
            source = AsLines(source, layout)
        batch_bytes = unit.head or _BYTES_PER_BATCH
        stream = io.BufferedReader(source, min(batch_bytes, 1 << 16))
        left = len(extent) if unit.extent else 1 << 62
        if extent.start:
            left -= len(stream.readline(left + 1)) - 1
        done = extent.start
        while left > 0 and (block := stream.read(min(batch_bytes, left))):
            if not block.endswith(b"\n"):
                block += stream.readline(MAX_ROW_BYTES)
            left -= len(block)
            lines = block.splitlines() if b"\r" in block else io.BytesIO(block).readlines()
            del block  # a long line must not be held twice
            lines = [
                line for line in lines if line and (line[0] == _OPEN_OBJECT or not _is_blank(line))
            ]
            if lines and _length_without_break(lines[-1]) > MAX_ROW_BYTES:
                after = f": it has over {MAX_ROW_BYTES:,} bytes, the limit. Split that row."
                raise RowError("Can't read", len(lines) - 1, after)
            reached = min(raw.tell(), extent.stop)
            share = (reached - done) / len(extent)
            done = reached
            if lines:
                yield lines, unit.size * share
                if unit.head:
                    return


def _length_without_break(line: bytes) -> int:
    return len(line) - 1 if line.endswith(b"\n") else len(line)


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(BOM_UTF8).strip()


class JsonLayout(Enum):
    LINES = auto()
    ARRAY = auto()
    INDENTED = auto()
    """One or more objects, each on several lines."""


def layout_of(file: File) -> JsonLayout:
    with file.open() as raw:
        head = pa.input_stream(raw, compression=file.codec).read(_HEAD_BYTES)
    head = head.removeprefix(BOM_UTF8).lstrip()
    if head.startswith(b"["):
        return JsonLayout.ARRAY
    return JsonLayout.INDENTED if _INDENTED_OBJECT.match(head) else JsonLayout.LINES


class AsLines(io.RawIOBase):
    """Reads an array or indented objects as JSON Lines."""

    def __init__(self, source: pa.NativeFile, layout: JsonLayout) -> None:
        self._source = source
        self._is_array = layout is JsonLayout.ARRAY
        self._state = np.zeros(3, np.int64)
        """The depth of nesting, whether in a string, and whether after a backslash."""
        self._unread = np.empty(0, np.uint8)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if not len(self._unread):
            self._unread = self._convert(self._source.read(len(buffer)))
        size = min(len(buffer), len(self._unread))
        np.frombuffer(buffer, np.uint8, size)[:] = self._unread[:size]
        self._unread = self._unread[size:]
        return size

    def _convert(self, data: bytes) -> NDArray[np.uint8]:
        if not data and self._state[0]:
            what = "its array of rows" if self._is_array else "one of its objects"
            raise pa.ArrowInvalid(f"{what} has no end")
        lines = np.empty(2 * len(data), np.uint8)
        size = _break_lines(np.frombuffer(data, np.uint8), self._is_array, self._state, lines)
        return lines[:size]


@kernel
def _break_lines(
    data: NDArray[np.uint8], is_array: bool, state: Ints, lines: NDArray[np.uint8]
) -> int:
    """Copy `data` with a line break between its rows, and nowhere else. Returns the new size."""
    depth, in_string, escaped = state[0], state[1], state[2]
    depth_of_rows = 1 if is_array else 0
    size = 0
    for byte in data:
        written = byte
        if in_string:
            in_string = escaped or byte != _QUOTE
            escaped = not escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            in_string = 1
        elif byte in (_NEWLINE, _RETURN):
            written = _SPACE
        elif byte in (_OPEN_LIST, _OPEN_OBJECT):
            depth += 1
            if depth == depth_of_rows and byte == _OPEN_LIST:
                written = _NEWLINE
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth -= 1
            if depth == 0 and is_array and byte == _CLOSE_LIST:
                written = _NEWLINE
            elif depth == 0:  # the next object may follow with nothing between
                lines[unsigned(size)] = byte
                size += 1
                written = _NEWLINE
        elif byte == _COMMA and depth == depth_of_rows:
            written = _NEWLINE
        lines[unsigned(size)] = written
        size += 1
    state[0], state[1], state[2] = depth, in_string, escaped
    return size
