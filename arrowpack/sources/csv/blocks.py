"""The rows below a CSV file's header, in bounded blocks, with the errors of the bad ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from arrowpack.errors import RowError
from arrowpack.sources.csv.header import HeaderRow
from arrowpack.sources.csv.quotes import quote_use
from arrowpack.sources.csv.rows import CsvRow, Dialect, split_rows

_BLOCK_BYTES = 1 << 22
_MAX_ROW_BYTES = 1 << 22
_HOW_TO_QUOTE = 'To keep a quote as text, double it and put quotes around the cell: "5"" nail".'
_UNCLOSED = f"a quote opens a cell and never closes. Close it. {_HOW_TO_QUOTE}"
_RUNAWAY = (
    "a quote opens a cell, and the next one, on a later line, doesn't end it. Close the first. "
    f"{_HOW_TO_QUOTE}"
)


class RowBlock(NamedTuple):
    rows: list[list[str] | None]
    """The cells of each row, or None for a bad row."""
    errors: list[RowError]
    """Their rows are counted from the start of the block."""


def read_blocks(stream: pa.NativeFile, header: HeaderRow) -> Iterator[RowBlock]:
    """The rows below the header, one block at a time.

    A quote that leaves the end of its row unknown raises, since later rows depend on that end.
    That error counts rows from the end of the last block.
    """
    dialect = header.dialect
    # Some programs quote the cells of a TSV file, and others don't. Its first quotes show which.
    is_undecided = dialect.separator == "\t" and not header.is_quoted
    line = 1 + stream.read(header.stop).count(header.line_end)
    rest = b""
    for chunk in _chunks(stream):
        data = rest + chunk
        rows, size = split_rows(data, dialect)
        if is_undecided:
            row_data = b"".join(data[row.start : row.stop] for row in rows)
            is_undecided = b'"' not in row_data
            if not is_undecided and _quotes_are_text(row_data):
                dialect = dialect._replace(has_quotes=False)
                rows, size = split_rows(data, dialect)

        if rows:
            yield _checked(data, rows, header, dialect, line)
        line += data.count(header.line_end, 0, size)
        rest = data[size:]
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


def _quotes_are_text(data: bytes) -> bool:
    """Whether these TSV rows have quotes that no CSV writer would leave, and none that it would."""
    quotes = quote_use(data, "\t")
    has_wrong_quote = quotes.has_bare_quote or quotes.has_text_after_quote
    return has_wrong_quote and not quotes.has_needed_quotes


def _checked(
    data: bytes, rows: Sequence[CsvRow], header: HeaderRow, dialect: Dialect, first_line: int
) -> RowBlock:
    """The block of these rows, with an error in the place of each bad row."""
    # In a TSV file, a bare quote casts doubt on the quotes around other cells.
    refuses_bare_quotes = dialect.separator == "\t" and dialect.has_quotes
    widths = header.widths
    block = RowBlock([], [])
    line = first_line
    counted_bytes = 0
    for number, row in enumerate(rows):
        if row.is_malformed:
            quotes = quote_use(data[row.start : row.stop], dialect.separator)
            if quotes.has_runaway_quote:
                line += data.count(header.line_end, counted_bytes, row.start)
                raise _error(number, line, _RUNAWAY)
            cause = f"text follows the closing quote of a cell. {_HOW_TO_QUOTE}"
        elif refuses_bare_quotes and _has_bare_quote(data, row):
            cause = f"it has a bare quote, but the file also has quoted cells. {_HOW_TO_QUOTE}"
        elif len(row.cells) not in widths:
            cause = (
                f"it has {len(row.cells)} cells, but the header has {len(header.names)}. "
                "Put quotes around a cell with a separator."
            )
        else:
            block.rows.append(row.cells)
            continue

        line += data.count(header.line_end, counted_bytes, row.start)
        counted_bytes = row.start
        block.rows.append(None)
        block.errors.append(_error(number, line, cause))
    return block


def _has_bare_quote(data: bytes, row: CsvRow) -> bool:
    if '"' not in "".join(row.cells):
        return False
    return quote_use(data[row.start : row.stop], "\t").has_bare_quote


def _error(row: int, line: int, cause: str) -> RowError:
    return RowError("Can't read", row, f": {cause} The row starts on line {line}.")
