"""Finds the header and the separator of a CSV file, by the column names that the job looks for."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from arrowpack.errors import InvalidValueError
from arrowpack.sources.base import ColumnNames, File
from arrowpack.sources.csv.quotes import quote_use
from arrowpack.sources.csv.rows import Dialect, cell_bytes, split_rows

_HEAD_BYTES = 1 << 18
_MAX_TITLE_ROWS = 10
_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(rb'"?sep=([\t!#-~])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)


@dataclass(frozen=True)
class HeaderRow:
    names: list[str]
    """One for each cell. An empty cell has an empty name."""
    dialect: Dialect
    is_quoted: bool
    stop: int
    """The first byte after the header."""
    line_end: bytes
    """The byte by which lines are counted."""

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of cells that a row may have: with the empty last columns, or without."""
        named = [position for position, name in enumerate(self.names) if name]
        return len(self.names), max(named, default=0) + 1


@dataclass(frozen=True)
class _Candidate:
    """One of the first rows, as one separator splits it."""

    cells: list[bytes]
    separator: str
    is_malformed: bool
    start: int
    stop: int

    @property
    def texts(self) -> list[str]:
        # It may be a row of data. If that isn't UTF-8, it is refused later, as a bad row.
        return [cell.decode(errors="replace") for cell in self.cells]

    @property
    def filled(self) -> int:
        """The number of cells that aren't empty."""
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(file: File, usual_separator: str, wanted: ColumnNames) -> HeaderRow:
    """The row that names the columns of a sample. Without one, it is the first row."""
    with file.open() as raw:
        head = pa.input_stream(raw, compression=file.codec).read(_HEAD_BYTES)
    if len(head) < _HEAD_BYTES:
        head += b"\n"
    start = len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0
    if head.startswith(b"```", start):  # it would pass as a title, and its end as a row
        raise InvalidValueError(f"{file.name} is a Markdown code block. Remove its ``` lines.")
    separators = list(dict.fromkeys(usual_separator + _SEPARATORS))
    if declared := _SEPARATOR_LINE.match(head, start):
        separators = [declared[1].decode()]
        start = declared.end()

    tables = [_first_rows(head, start, separator) for separator in separators]
    fitting = [row for rows in tables for row in _possible_headers(rows, wanted)]
    # A header of one cell is the same with any separator.
    fitting = [row for row in fitting if len(row.cells) > 1 or row.separator == separators[0]]
    row = _only_header(file, fitting, wanted) if fitting else _first_row(file, tables)

    try:
        cells = [cell.decode() for cell in row.cells]
    except UnicodeError as error:
        raise InvalidValueError(f"{file.name} isn't UTF-8 ({error}). Save it as UTF-8.") from None
    line = head[row.start : row.stop]
    return HeaderRow(
        names=_names(file, cells, wanted),
        dialect=Dialect(row.separator, skips_spaces=_has_spaces(line, row)),
        is_quoted=quote_use(line, row.separator).has_quoted_cell,
        stop=row.stop,
        line_end=line[-1:],
    )


def _first_rows(head: bytes, start: int, separator: str) -> list[_Candidate]:
    rows, _ = split_rows(head[start:], Dialect(separator), max_rows=_MAX_TITLE_ROWS + 1)
    return [
        _Candidate(
            cells=[cell_bytes(cell) for cell in row.cells],
            separator=separator,
            is_malformed=row.is_malformed,
            start=start + row.start,
            stop=start + row.stop,
        )
        for row in rows
    ]


def _possible_headers(rows: Sequence[_Candidate], wanted: ColumnNames) -> Iterator[_Candidate]:
    widest_above = 0
    for row in rows:
        found = _wanted_names(row, wanted)
        has_sample = any(found.issuperset(names) for names in wanted.samples)
        # Below a row that is as wide, one cell such as "text" is more likely a value than a name.
        is_value = len(found) == 1 and widest_above >= max(row.filled, 2)
        if has_sample and not is_value and not row.is_malformed:
            yield row
        widest_above = max(widest_above, row.filled)


def _only_header(file: File, fitting: Sequence[_Candidate], wanted: ColumnNames) -> _Candidate:
    """The first fitting row. Raises if two separators fit it, or if a later row fits better."""

    def likeness(row: _Candidate) -> tuple[int, bool]:
        return len(_wanted_names(row, wanted)), row.filled > 1

    first, *others = sorted(fitting, key=lambda row: row.start)
    for other in others:
        if other.start == first.start or likeness(other) > likeness(first):
            raise InvalidValueError(
                f"The header of {file.name} could be {first.texts!s:.200} or "
                f"{other.texts!s:.200}. Remove any rows above the header, and name the separator "
                "in a first line such as sep=;"
            )
    return first


def _first_row(file: File, tables: Sequence[Sequence[_Candidate]]) -> _Candidate:
    """The first row, split by the separator that gives it the most cells."""
    first_rows = [rows[0] for rows in tables if rows]
    if not first_rows:
        raise InvalidValueError(
            f"{file.name} has no header: it is empty, or a quote in its first row never closes. "
            "Start it with the names of its columns, and save it as UTF-8."
        )
    return max(first_rows, key=lambda row: row.filled)


def _has_spaces(line: bytes, row: _Candidate) -> bool:
    """Whether the header has a space after each separator, as in `prompt, completion`."""
    separator = row.separator.encode()
    line = line.rstrip(separator + b" \r\n")
    return 0 < line.count(separator) == line.count(separator + b" ")


def _wanted_names(row: _Candidate, wanted: ColumnNames) -> set[str]:
    """The wanted names that the row has."""
    return {_name_of(cell, wanted) for cell in row.texts} & {*wanted.known, *wanted.given}


def _names(file: File, cells: Sequence[str], wanted: ColumnNames) -> list[str]:
    names: list[str] = []
    for cell in cells:
        name = _name_of(cell, wanted)
        if name != cell and name in wanted.given and name in cells:
            name = cell  # the user has named the other one
        if name in names and name in (*wanted.known, *wanted.given):
            raise InvalidValueError(
                f"{file.name} has the columns {cells[names.index(name)]!r} and {cell!r}, which "
                f"both mean {name!r}. Rename one of them."
            )
        names.append(name)
    return names


def _name_of(cell: str, wanted: ColumnNames) -> str:
    if cell in wanted.given:
        return cell
    folded = _folded(cell)
    for name in (*wanted.known, *wanted.given):
        if _folded(name) == folded:
            return name
    return cell.strip()


def _folded(name: str) -> str:
    """`System Prompt` becomes `system_prompt`."""
    return "_".join(name.casefold().split())
