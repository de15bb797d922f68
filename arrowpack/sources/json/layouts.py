"""How a JSON file lays out its rows, and how to read any layout as JSON Lines."""

from __future__ import annotations

import io
import re
from codecs import BOM_UTF8
from enum import Enum, auto

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.sources.base import File
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel, unsigned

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
