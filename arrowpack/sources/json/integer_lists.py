"""Parsing the lists of integers in lines of JSON, which are most of the bytes of tokenised rows.

A kernel takes each top-level list out of its line, and leaves the list's number in its place:

    {"id": "a", "input_ids": [31, 7], "labels": [-100, 7]}
    {"id": "a", "input_ids": [0], "labels": [1]}

One valid value replaces another, so a line stays as valid or invalid as it was. msgspec, which
holds the GIL, then has little left to read.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.copying.gather import Runs, gatherer_for, offsets_buffer
from arrowpack.core.columns.index import as_arrow
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import inlined, kernel, load_byte, unsigned
from arrowpack.util.long_text import LONG

INT64_LIST = pa.list_(pa.int64())
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_QUOTE, _BACKSLASH, _COMMA, _MINUS, _ZERO, _SPACE, _TAB, _NEWLINE = b'"\\,-0 \t\n'
_MAX_DIGITS = 18  # which always fit in 64 bits. A list with a longer integer stays in its line
_MAX_BYTES_PER_COMMA = 32
_FAILED = -1

_START_OF_LIST = re.compile(rb'"(?<!\\")\s*:\s*\[\s*-?\d')
_NUMBER_OF_LIST = re.compile(rb"\[\d+\]")

_Bytes = NDArray[np.uint8]
_EMPTY, _NULL = -2, -1
"""The numbers of the two last lists in `IntegerLists`, from the end."""


class _Reference(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """`[number]` or `[]`. With a `list` for each row, the garbage collector would take longest."""

    number: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = _EMPTY


_REFERENCES = msgspec.json.Decoder(list[_Reference | None])


def is_worth_searching(line: bytes) -> bool:
    """A quick guess whether the line has a list of integers.

    `IntegerLists` copies its lines, so a long line must also be rich in numbers.
    """
    if len(line) > LONG and line.count(b",") * _MAX_BYTES_PER_COMMA < len(line):
        return False
    return bool(_START_OF_LIST.search(line))


class IntegerLists:
    """The top-level lists of integers in some lines. Empty lists stay in their lines."""

    def __init__(self, lines: Sequence[bytes]) -> None:
        text = pa.py_buffer(b"\n".join([*lines, b""]))
        # At worst, all of the text is `[1][1]...`, and each list's number has ten digits.
        short = _room_for(4 * len(text), np.uint8)
        values = _room_for(len(text) // 2, np.int64)
        offsets = _room_for(len(text) // 3 + 3, np.int64)
        size, count = _take_lists(text.address, text.address + len(text), short, values, offsets)

        self.short_lines = list(filter(None, short[:size].tobytes().split(b"\n")))
        # Two more lists follow those that were found: an empty one, and a null.
        self._count = count
        offsets[count + 1 : count + 3] = offsets[count]
        is_valid = np.packbits(np.arange(count + 2) <= count, bitorder="little")
        buffers = [pa.py_buffer(is_valid), offsets_buffer(offsets[: count + 3], INT64_LIST)]
        items = as_arrow(values[: offsets[count]])
        lists = pa.Array.from_buffers(INT64_LIST, count + 2, buffers, children=[items])
        self._gatherer = gatherer_for([lists], INT64_LIST)

    def column(self, text: bytes) -> pa.Array | None:
        """The lists for these values of `short_lines`. None if a value is no such list or null."""
        try:
            rows = _REFERENCES.decode(b"[%b]" % text)
        except (ValueError, RecursionError):
            return None
        numbers = np.array([_NULL if row is None else row.number for row in rows], np.int64)
        if numbers.max(initial=_NULL) >= self._count:
            return None
        numbers[numbers < 0] += self._count + 2
        return self._gatherer.gather(Runs.singles(numbers))

    @staticmethod
    def may_be_in(text: bytes) -> bool:
        """Whether a list may have been taken out of these values of `short_lines`."""
        return bool(_NUMBER_OF_LIST.search(text))


def _room_for(count: int, dtype: Any) -> NDArray[Any]:
    """Only what is written costs memory. Unlike NumPy's allocator, Arrow's uses its pages again."""
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


@kernel
def _take_lists(at: int, end: int, short: _Bytes, values: Ints, offsets: Ints) -> tuple[int, int]:
    """Returns the size of `short`, and the number of lists.

    The text lies between the addresses `at` and `end`. Its last byte is a line break.
    """
    size = count = depth = offsets[0] = 0
    in_string = escaped = False
    while at < end:
        byte = load_byte(at)
        at += 1
        short[unsigned(size)] = byte
        size += 1
        if byte == _NEWLINE:
            depth = 0
            in_string = escaped = False
        elif in_string:
            in_string = escaped or byte != _QUOTE
            escaped = not escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            in_string = True
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth -= 1
        elif byte in (_OPEN_LIST, _OPEN_OBJECT):
            depth += 1
            if byte == _OPEN_LIST and depth == 2:
                close, filled = _parse_items(at, values, offsets[count])
                if close != _FAILED:
                    at = close
                    size = _write_number(short, size, count)
                    count += 1
                    offsets[count] = filled
    return size, count


@inlined
def _parse_items(at: int, values: Ints, filled: int) -> tuple[int, int]:
    """Parse up to the closing bracket. Returns its place, and how many `values` are now filled."""
    while True:
        sign = 1
        if load_byte(at) < _ZERO:
            at = _after_spaces(at)
            if load_byte(at) == _MINUS:
                sign = -1
                at += 1
        if not _is_digit(load_byte(at)):
            return _FAILED, filled
        start = at
        value = load_byte(at) - _ZERO
        at += 1
        if value:  # no digit may follow a leading zero
            while _is_digit(load_byte(at)):
                value = 10 * value + load_byte(at) - _ZERO
                at += 1
        if at - start > _MAX_DIGITS:
            return _FAILED, filled
        values[unsigned(filled)] = sign * value
        filled += 1
        if load_byte(at) != _COMMA:
            at = _after_spaces(at)
            if load_byte(at) != _COMMA:
                return at if load_byte(at) == _CLOSE_LIST else _FAILED, filled
        at += 1


@inlined
def _is_digit(byte: int) -> bool:
    return bool(unsigned(byte - _ZERO) <= 9)


@inlined
def _after_spaces(at: int) -> int:
    while load_byte(at) == _SPACE or load_byte(at) == _TAB:
        at += 1
    return at


@inlined
def _write_number(text: _Bytes, at: int, number: int) -> int:
    power = 1
    while 10 * power <= number:
        power *= 10
    while power:
        text[at] = _ZERO + number // power % 10
        at += 1
        power //= 10
    return at
