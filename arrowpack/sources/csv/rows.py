"""Splits the lines of a CSV file into rows and cells, with the `csv` module.

pyarrow's reader can't do this job: it accepts a quote that never closes, and drops the quotes of
`"Hello," she said.` without an error.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import pyarrow as pa

_MAX_ROW_LENGTH = 1 << 22
_MAX_CELL_LENGTH = 1 << 24
"""For the `csv` module. Our limit for a row applies first."""
_NULL_STAND_IN = "\ud800"
"""In Python 3.10, `csv` refuses a null character. Decoding never gives this surrogate."""
_BLANK = "".join(map(chr, range(ord(" ") + 1))) + _NULL_STAND_IN
"""The control characters and the space."""
_HOW_TO_QUOTE = 'To keep a quote as text, double it and put quotes around the cell: "5"" nail".'


class Fault(Enum):
    """Why a row can't be read."""

    TEXT_AFTER_QUOTE = f"text follows the closing quote of a cell. {_HOW_TO_QUOTE}"
    BARE_QUOTE = f"it has a bare quote, but the file also has quoted cells. {_HOW_TO_QUOTE}"
    RUNAWAY_QUOTE = (
        "a quote opens a cell, and the next one, on a later line, doesn't end it. Close the first. "
        f"{_HOW_TO_QUOTE}"
    )
    UNCLOSED_QUOTE = f"a quote opens a cell and never closes. Close it. {_HOW_TO_QUOTE}"
    TOO_LONG = (
        f"it has over {_MAX_ROW_LENGTH:,} bytes, the limit, or a quote never closes. Close the "
        "quote, or use JSON Lines for such rows."
    )


class Dialect(NamedTuple):
    separator: str
    skips_spaces: bool = False
    """Whether the spaces after a separator are left out of the next cell."""
    has_quotes: bool = True
    """If not, a quote is a character like any other."""


class CsvRow(NamedTuple):
    text: str
    lines: range
    """The numbers of its lines, from 0."""
    cells: list[str]
    """Empty if the row has no end. `cell_bytes` gives a cell's bytes, which may not be UTF-8."""
    fault: Fault | None


@contextmanager
def lines_of(raw: Any, codec: str | None, first: int = 0) -> Iterator[Iterator[str]]:
    """The lines of an open file, from line `first` on. One that is too long comes in parts."""
    stream = pa.input_stream(raw, compression=codec)
    with io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape", newline="") as text:
        lines = iter(partial(text.readline, _MAX_ROW_LENGTH + 1), "")
        yield (line.replace("\0", _NULL_STAND_IN) for line in islice(lines, first, None))


def cell_bytes(cell: str) -> bytes:
    return cell.replace(_NULL_STAND_IN, "\0").encode(errors="surrogateescape")


def split_rows(lines: Iterable[str], dialect: Dialect, first_line: int = 0) -> Iterator[CsvRow]:
    """The rows that aren't empty. A row that has no end is the last."""
    if csv.field_size_limit() < _MAX_CELL_LENGTH:  # the whole process shares it, so never lower it
        csv.field_size_limit(_MAX_CELL_LENGTH)
    taken: list[str] = []
    length = 0
    has_ended = False

    def take_lines() -> Iterator[str]:
        nonlocal length, has_ended
        for line in lines:
            taken.append(line)
            length += len(line)
            if length > _MAX_ROW_LENGTH:
                break
            yield line
        has_ended = True

    # This reader refuses nothing, so it also finds the end of a bad row.
    for loose_cells in _reader(take_lines(), dialect._replace(skips_spaces=True), strict=False):
        if has_ended:
            break
        text = "".join(taken)
        numbers = range(first_line, first_line + len(taken))
        # Writers put an empty text in quotes, to tell it from an empty line.
        is_quoted_text = len(loose_cells) == 1 and text.lstrip(" ").startswith('"')
        if is_quoted_text or "".join(loose_cells).strip(_BLANK):
            cells, fault = _strict_cells(text, dialect)
            yield CsvRow(text, numbers, cells or loose_cells, fault)
        first_line = numbers.stop
        taken.clear()
        length = 0
    if taken:
        fault = Fault.TOO_LONG if length > _MAX_ROW_LENGTH else Fault.UNCLOSED_QUOTE
        yield CsvRow("", range(first_line, first_line + len(taken)), [], fault)


def _strict_cells(text: str, dialect: Dialect) -> tuple[list[str], Fault | None]:
    if '"' not in text and not dialect.skips_spaces:  # as the reader would, but sooner
        return text.rstrip("\r\n").split(dialect.separator), None
    quoted_cell = _quoted_cell(dialect.separator)
    if dialect.has_quotes and (' "' in text or '" ' in text):
        text = quoted_cell.sub(r"\g<cell>", text)  # `a, "b" ,c` becomes `a,"b",c`
    try:
        [cells] = _reader([text], dialect, strict=True)
    except csv.Error:
        badly_closed = [found[0] for found in quoted_cell.finditer(text) if found["end"] is None]
        is_runaway = any(re.search("[\r\n]", cell) for cell in badly_closed)
        return [], Fault.RUNAWAY_QUOTE if is_runaway else Fault.TEXT_AFTER_QUOTE

    if dialect.skips_spaces:  # no separator is before the first cell, so it keeps its spaces
        cells[0] = text.removesuffix(text.lstrip(" ")) + cells[0]
    # In a TSV file, a bare quote casts doubt on the quotes around other cells.
    if dialect.separator == "\t" and dialect.has_quotes and _has_bare_quote(text):
        return cells, Fault.BARE_QUOTE
    return cells, None


def _reader(lines: Iterable[str], dialect: Dialect, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=dialect.separator,
        skipinitialspace=dialect.skips_spaces,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE,
        strict=strict,
    )


def tsv_has_quotes(header: CsvRow, lines: Iterable[str]) -> bool:
    """Some programs quote the cells of a TSV file, and others don't. Its first quotes show which.

    Quotes are text if no CSV writer would leave one of them, and none is needed.
    """
    quoted_cell = _quoted_cell("\t")
    if quoted_cell.search(header.text):
        return True
    has_wrong_quote = False
    length = 0
    for row in split_rows(dropwhile(lambda line: '"' not in line, lines), Dialect("\t")):
        for found in quoted_cell.finditer(row.text):
            if found["end"] is not None and re.search('[\t\r\n"]', found["cell"][1:-1]):
                return True
        if row.fault is not None and row.cells:
            has_wrong_quote = True
        length += len(row.text)
        if length > _MAX_ROW_LENGTH:
            break
    return not has_wrong_quote


def _has_bare_quote(tsv_row: str) -> bool:
    """Whether a cell holds a quote, but doesn't start with one."""
    return '"' in tsv_row and '"' in _quoted_cell("\t").sub("", tsv_row)


@cache
def _quoted_cell(separator: str) -> re.Pattern[str]:
    """Matches a quoted cell, with the spaces around it. `end` is None if text follows the cell."""
    ends = re.escape(separator) + "\r\n"
    return re.compile(rf'(?<![^{ends}]) *(?P<cell>"[^"]*(?:""[^"]*)*")(?P<end> *(?![^{ends}]))?')
