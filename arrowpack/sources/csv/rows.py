"""Splits the bytes of a CSV file into rows and cells, with the `csv` module in strict mode.

pyarrow's reader can't do this job: it accepts a quote that never closes, and drops the quotes of
`"Hello," she said.` without an error.
"""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from arrowpack.sources.csv.quotes import without_padding

_MAX_CELL_LENGTH = 1 << 24
"""For the `csv` module. It is above the size of any block, so our limit for a row applies first."""
_NULL_STAND_IN = "\ud800"
"""In Python 3.10, `csv` refuses a null character. Decoding never gives this surrogate."""
_BLANK = "".join(map(chr, range(ord(" ") + 1))) + _NULL_STAND_IN
"""The control characters and the space."""


class Dialect(NamedTuple):
    separator: str
    skips_spaces: bool = False
    """Whether the spaces after a separator are left out of the next cell."""
    has_quotes: bool = True
    """If not, a quote is a character like any other."""


class CsvRow(NamedTuple):
    cells: list[str]
    """They aren't checked to be UTF-8. `cell_bytes` gives a cell's bytes back."""
    start: int
    stop: int
    """The row is `data[start:stop]`, with its line break."""
    is_malformed: bool
    """Whether strict mode refuses the row, because text follows a closing quote."""


def split_rows(
    data: bytes, dialect: Dialect, max_rows: int | None = None
) -> tuple[list[CsvRow], int]:
    """The complete rows of `data` that aren't empty, and the byte where the rest starts.

    A row is complete only with its line break.
    """
    if csv.field_size_limit() < _MAX_CELL_LENGTH:  # the whole process shares it, so never lower it
        csv.field_size_limit(_MAX_CELL_LENGTH)

    raw_lines = data.splitlines(keepends=True)
    if not data.endswith((b"\r", b"\n")):
        raw_lines = raw_lines[:-1]
    line_starts = list(accumulate(map(len, raw_lines), initial=0))
    lines = _decoded_lines(data[: line_starts[-1]], dialect)

    rows = []
    first = 0
    for cells, stop, is_malformed in _parse(lines, dialect):
        line = lines[first]
        # Writers put an empty text in quotes, to tell it from an empty line.
        is_quoted_text = len(cells) == 1 and line.startswith('"')
        if is_quoted_text or "".join(cells).strip(_BLANK):
            if dialect.skips_spaces:  # no separator is before the first cell, so it keeps spaces
                cells[0] = line.removesuffix(line.lstrip(" ")) + cells[0]
            rows.append(CsvRow(cells, line_starts[first], line_starts[stop], is_malformed))
        first = stop
        if len(rows) == max_rows:
            break
    return rows, line_starts[first]


def cell_bytes(cell: str) -> bytes:
    """The bytes that the cell was decoded from, even if they aren't UTF-8."""
    return cell.replace(_NULL_STAND_IN, "\0").encode(errors="surrogateescape")


def _decoded_lines(data: bytes, dialect: Dialect) -> list[str]:
    if dialect.has_quotes:
        data = without_padding(data, dialect.separator)
    return [
        line.decode(errors="surrogateescape").replace("\0", _NULL_STAND_IN)
        for line in data.splitlines(keepends=True)
    ]


def _parse(lines: Sequence[str], dialect: Dialect) -> Iterator[tuple[list[str], int, bool]]:
    """For each complete row: its cells, the number of the next line, and if it is malformed."""
    done = 0
    while done < len(lines):
        try:
            for cells, stop in _read(_lines_from(done, lines), done, dialect, strict=True):
                yield cells, stop, False
                done = stop
        except csv.Error:
            # Read the row again to find its end. Only an open quote reaches the added line.
            with_added_line = chain(_lines_from(done, lines), ["\n"])
            cells, done = next(_read(with_added_line, done, dialect, strict=False))
            if done > len(lines):
                return
            yield cells, done, True


def _lines_from(first: int, lines: Sequence[str]) -> Iterator[str]:
    """`lines[first:]`, without a copy for each malformed row."""
    return map(lines.__getitem__, range(first, len(lines)))


def _read(
    lines: Iterable[str], first_line: int, dialect: Dialect, *, strict: bool
) -> Iterator[tuple[list[str], int]]:
    """For each row: its cells, and the number of the next line."""
    reader = csv.reader(
        lines,
        delimiter=dialect.separator,
        skipinitialspace=dialect.skips_spaces,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE,
        strict=strict,
    )
    for cells in reader:
        yield cells, first_line + reader.line_num
