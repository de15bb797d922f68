"""The rows below a CSV file's header, in bounded blocks, with the errors of the bad ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.errors import RowError
from arrowpack.sources.csv.cells import BARE, ESCAPED, RUNS_ON, STRAY, Rows, split_rows
from arrowpack.sources.csv.header import HeaderRow
from arrowpack.util.arrays import Ints

_BLOCK_BYTES = 1 << 22
_MAX_ROW_BYTES = 1 << 22
_HOW_TO_QUOTE = 'To keep a quote as text, double it and put quotes around the cell: "5"" nail".'
_UNCLOSED = f"a quote opens a cell and never closes. Close it. {_HOW_TO_QUOTE}"


class RowBlock(NamedTuple):
    rows: Rows
    is_bad: NDArray[np.bool_]
    errors: list[RowError]
    """Their rows are counted from the start of the block."""


def read_blocks(stream: pa.NativeFile, header: HeaderRow) -> Iterator[RowBlock]:
    """A quote that leaves the end of its row unknown raises, since later rows depend on it.

    That error counts rows from the end of the last block.
    """
    dialect = header.dialect
    # Some programs quote the cells of a TSV file, and others don't. Its first quotes show which.
    is_undecided = dialect.separator == "\t" and not header.is_quoted
    above = stream.read(header.stop)
    line = 1 + len(_line_ends(above, header))
    rest = b""
    for more in _chunks(stream):
        data = rest + more
        rows = split_rows(data, dialect)
        if is_undecided and (marks := np.bitwise_or.reduce(rows.marks)):
            is_undecided = False
            if marks & (BARE | STRAY) and not marks & ESCAPED:
                dialect = dialect._replace(has_quotes=False)
                rows = split_rows(data, dialect)

        line_ends = _line_ends(data, header)
        if len(rows):
            yield _checked(rows, header, line, line_ends)
        line += int(line_ends.searchsorted(rows.size))
        rest = data[rows.size :]
        if len(rest) > _MAX_ROW_BYTES:
            cause = f"it has over {_MAX_ROW_BYTES:,} bytes, the limit, or a quote never closes."
            raise _error(0, line, f"{cause} Close the quote, or use JSON Lines for such rows.")
    if rest:
        raise _error(0, line, _UNCLOSED)


def _chunks(stream: pa.NativeFile) -> Iterator[bytes]:
    """A line break is added at the end, because the last row may have none."""
    chunk = stream.read(_BLOCK_BYTES)
    while following := stream.read(_BLOCK_BYTES):
        yield chunk
        chunk = following
    yield chunk + b"\n"


def _line_ends(data: bytes, header: HeaderRow) -> Ints:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == header.line_end)


def _checked(rows: Rows, header: HeaderRow, first_line: int, line_ends: Ints) -> RowBlock:
    # In a TSV file, a bare quote casts doubt on the quotes around other cells.
    wrong_marks = STRAY | BARE if header.dialect.separator == "\t" else STRAY
    has_wrong_quote = rows.marks & wrong_marks != 0
    is_bad = has_wrong_quote | ~np.isin(rows.widths, header.widths)

    errors = []
    for row in np.flatnonzero(is_bad):
        line = first_line + int(line_ends.searchsorted(rows.starts[row]))
        if rows.marks[row] & RUNS_ON:
            cause = "a quote opens a cell, and the next one, on a later line, doesn't end it."
            raise _error(row, line, f"{cause} Close the first. {_HOW_TO_QUOTE}")
        if rows.marks[row] & STRAY:
            cause = f"text follows the closing quote of a cell. {_HOW_TO_QUOTE}"
        elif has_wrong_quote[row]:
            cause = f"it has a bare quote, but the file also has quoted cells. {_HOW_TO_QUOTE}"
        else:
            cause = (
                f"it has {rows.widths[row]} cells, but the header has {len(header.names)}. "
                "Put quotes around a cell with a separator."
            )
        errors.append(_error(row, line, cause))
    return RowBlock(rows, is_bad, errors)


def _error(row: int, line: int, cause: str) -> RowError:
    return RowError("Can't read", row, f": {cause} The row starts on line {line}.")
