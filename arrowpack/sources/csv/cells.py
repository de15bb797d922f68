"""Splits the bytes of a CSV file into rows and cells.

pyarrow's reader can't do this job: it accepts a quote that never closes, and drops the quotes of
`"Hello," she said.` without an error.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.util.jit import inlined, kernel, unsigned

Bytes = NDArray[np.uint8]
Indices = NDArray[np.int32]

# The marks of a row say how its cells use quotes.
QUOTED = 1
"""A cell is in quotes."""
ESCAPED = 2
"""A cell is in quotes, and needs them: it holds a separator, a line break or a doubled quote."""
BARE = 4
"""A cell that doesn't start with a quote holds one."""
STRAY = 8
"""Text follows a closing quote."""
RUNS_ON = 16
"""Text follows a closing quote that was opened on an earlier line."""

_QUOTE, _SPACE, _NEWLINE, _RETURN = b'" \n\r'


class Dialect(NamedTuple):
    separator: str
    skips_spaces: bool = False
    """Whether the spaces after a separator are left out of the next cell."""
    has_quotes: bool = True
    """If not, a quote is a character like any other."""


@dataclass(frozen=True)
class Rows:
    """The complete rows at the start of some bytes, without those that are empty."""

    cells: pa.BinaryArray
    """Of all rows, in order."""
    first_cells: Indices
    widths: Indices
    marks: Indices
    starts: Indices
    """The first byte of each row."""
    stops: Indices
    size: int
    """The bytes that were used. An incomplete row may follow them."""

    def __len__(self) -> int:
        return len(self.starts)

    def row(self, number: int) -> list[bytes]:
        return list(self.cells.slice(self.first_cells[number], self.widths[number]).to_pylist())

    def column(self, position: int, is_null: NDArray[np.bool_]) -> pa.StringArray:
        """`is_null` must mark the rows that lack this cell. The text isn't checked to be UTF-8."""
        indices = pa.array(self.first_cells + position, mask=is_null)
        return self.cells.take(indices).view(pa.string())


def split_rows(data: bytes, dialect: Dialect) -> Rows:
    """A row is complete only with its line break."""
    size = data.rfind(b"\n") + 1
    size = max(size, data.rfind(b"\r", size) + 1)
    text = np.empty(size, np.uint8)
    offsets = np.empty(size + 1, np.int32)
    rows = np.empty((5, size // 2 + 1), np.int32)
    row_count, cell_count, used = _split(
        np.frombuffer(data, np.uint8, size),
        ord(dialect.separator),
        dialect.skips_spaces,
        dialect.has_quotes,
        text,
        offsets,
        rows,
    )
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    cells = pa.Array.from_buffers(pa.binary(), cell_count, buffers)
    first_cells, widths, marks, starts, stops = rows[:, :row_count]
    return Rows(cells, first_cells, widths, marks, starts, stops, used)


@kernel
def _split(
    data: Bytes,
    separator: int,
    skips_spaces: bool,
    has_quotes: bool,
    text: Bytes,
    offsets: Indices,
    rows: Indices,
) -> tuple[int, int, int]:
    """Returns the numbers of rows, cells and used bytes.

    `data` ends with a line break, which stops every loop but the one inside quotes.
    """
    at = row_count = cell_count = 0
    offsets[0] = 0
    while at < len(data):
        start = at
        first_cell = cell_count
        size = int(offsets[first_cell])
        marks = 0
        has_more = True
        while has_more:
            opening = _after_spaces(data, at)
            if has_quotes and data[opening] == _QUOTE:
                at, size, found = _copy_quoted(data, opening + 1, separator, text, size)
                if at == len(data):
                    return row_count, first_cell, start
                marks |= found
            elif skips_spaces and cell_count > first_cell:
                at = opening
            at, size, found = _copy_plain(data, at, separator, text, size)
            if has_quotes:
                marks |= found
            cell_count += 1
            offsets[cell_count] = size
            has_more = data[at] == separator
            at += 1

        width = cell_count - first_cell
        is_empty_text = width == 1 and marks != 0  # how writers tell it from an empty line
        if is_empty_text or not _is_blank(text, offsets[first_cell], size):
            rows[0, row_count] = first_cell
            rows[1, row_count] = width
            rows[2, row_count] = marks
            rows[3, row_count] = start
            rows[4, row_count] = at
            row_count += 1
        else:
            cell_count = first_cell
    return row_count, cell_count, at


@inlined
def _copy_quoted(
    data: Bytes, at: int, separator: int, text: Bytes, size: int
) -> tuple[int, int, int]:
    """Copy up to the closing quote. Returns the new `at` and `size`, and the cell's marks."""
    has_lines = needs_quotes = False
    while at < len(data):
        byte = data[unsigned(at)]
        at += 1
        if byte == _QUOTE:
            if data[unsigned(at)] != _QUOTE:
                break
            at += 1
            needs_quotes = True
        has_lines |= (byte == _NEWLINE) | (byte == _RETURN)
        needs_quotes |= byte == separator
        text[unsigned(size)] = byte
        size += 1

    marks = 0
    if at < len(data):
        at = _after_spaces(data, at)
        if _ends_cell(data[at], separator):
            marks = QUOTED | ESCAPED if needs_quotes or has_lines else QUOTED
        else:
            marks = STRAY | RUNS_ON if has_lines else STRAY
    return at, size, marks


@inlined
def _copy_plain(
    data: Bytes, at: int, separator: int, text: Bytes, size: int
) -> tuple[int, int, int]:
    """Copy up to the end of the cell. Returns the new `at` and `size`, and the cell's marks."""
    has_quote = False
    byte = data[unsigned(at)]
    while not _ends_cell(byte, separator):
        has_quote |= byte == _QUOTE
        text[unsigned(size)] = byte
        size += 1
        at += 1
        byte = data[unsigned(at)]
    return at, size, BARE if has_quote else 0


@inlined
def _ends_cell(byte: int, separator: int) -> bool:
    return (byte == separator) | (byte == _NEWLINE) | (byte == _RETURN)


@inlined
def _after_spaces(data: Bytes, at: int) -> int:
    while data[at] == _SPACE:
        at += 1
    return at


@inlined
def _is_blank(text: Bytes, start: int, stop: int) -> bool:
    while start < stop and text[start] <= _SPACE:
        start += 1
    return start == stop
