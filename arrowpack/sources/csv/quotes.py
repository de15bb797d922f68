"""Allows spaces around quoted cells, and says how rows use quotes. `csv` does neither."""

from __future__ import annotations

import re
from typing import NamedTuple

_LINE_BREAK = re.compile(rb"[\r\n]")


class QuoteUse(NamedTuple):
    """How some rows use quotes."""

    has_quoted_cell: bool
    has_needed_quotes: bool
    """A quoted cell holds a separator, a line break or a doubled quote."""
    has_bare_quote: bool
    """A cell holds a quote, but doesn't start with one."""
    has_text_after_quote: bool
    """Text follows a closing quote."""
    has_runaway_quote: bool
    """Text follows a closing quote, and the opening quote is on an earlier line."""


def without_padding(data: bytes, separator: str) -> bytes:
    """The same lines, without the spaces around quoted cells: `a, "b" ,c` becomes `a,"b",c`."""
    if b'"' not in data:
        return data
    return b"".join(_split_at_quoted_cells(data, separator)).removeprefix(b"\n")


def quote_use(data: bytes, separator: str) -> QuoteUse:
    """How the complete rows in `data` use quotes."""
    parts = _split_at_quoted_cells(data, separator)
    unquoted = parts[0::3]
    quoted = parts[2::3]
    cell_ends = separator.encode() + b"\r\n"

    well_closed = []
    badly_closed = []
    for cell, following in zip(quoted, unquoted[1:], strict=True):
        if following and following[0] not in cell_ends:
            badly_closed.append(cell[1:-1])
        else:
            well_closed.append(cell[1:-1])

    inside_quotes = b"".join(well_closed)
    return QuoteUse(
        has_quoted_cell=bool(well_closed),
        has_needed_quotes=any(byte in inside_quotes for byte in cell_ends + b'"'),
        has_bare_quote=any(b'"' in text for text in unquoted),
        has_text_after_quote=bool(badly_closed),
        has_runaway_quote=any(_LINE_BREAK.search(cell) for cell in badly_closed),
    )


def _split_at_quoted_cells(data: bytes, separator: str) -> list[bytes]:
    """Unquoted text, then for each quoted cell: the byte before it, the cell, and unquoted text.

    The spaces around quoted cells are left out. A line break is put before the first row, so that
    every cell has a byte before it.
    """
    boundary = rb"[%s\r\n]" % re.escape(separator.encode())
    cell = rb'"[^"]*(?:""[^"]*)*"?'  # the data may end before the closing quote
    pattern = rb"(%s) *(%s)(?: +(?=%s))?" % (boundary, cell, boundary)
    return re.split(pattern, b"\n" + data)
