"""Finds the header and the separator of a CSV file, by the column names that the job looks for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from arrowpack.errors import InvalidValueError
from arrowpack.sources.base import ColumnNames, File
from arrowpack.sources.csv.rows import CsvRow, Dialect, Fault, cell_bytes, lines_of, split_rows

_HEAD_LENGTH = 1 << 18
_MAX_TITLE_ROWS = 10
_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([\t!#-~])"?[,;\s]*', re.IGNORECASE)


class HeaderRow(NamedTuple):
    names: list[str]
    """One for each cell. An empty cell has an empty name."""
    dialect: Dialect
    row: CsvRow

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of cells that a row may have: with the empty last columns, or without."""
        named = [position for position, name in enumerate(self.names) if name]
        return len(self.names), max(named, default=0) + 1


class _Candidate(NamedTuple):
    """One of the first rows, as one separator splits it."""

    row: CsvRow
    separator: str
    found: set[str]
    """The wanted names among its cells."""
    filled: int
    """The number of cells that aren't empty."""


def find_header(file: File, usual_separator: str, wanted: ColumnNames) -> HeaderRow:
    """The row that names the columns of a sample. Without one, it is the first row."""
    head = _first_lines(file)
    if head[0].startswith("```"):  # it would pass as a title, and its end as a row
        raise InvalidValueError(f"{file.name} is a Markdown code block. Remove its ``` lines.")
    separators = list(dict.fromkeys(usual_separator + _SEPARATORS))
    if declared := _SEPARATOR_LINE.fullmatch(head[0]):
        separators = [declared[1]]
        head[0] = "\n"

    tables = [list(_candidates(head, separator, wanted)) for separator in separators]
    fitting = [fit for table in tables for fit in _possible_headers(table, wanted)]
    # A header of one cell is the same with any separator.
    fitting = [fit for fit in fitting if len(fit.row.cells) > 1 or fit.separator == separators[0]]
    chosen = _only_header(file, fitting) if fitting else _first_row(file, tables)

    try:
        cells = [cell_bytes(cell).decode() for cell in chosen.row.cells]
    except UnicodeError as error:
        raise InvalidValueError(f"{file.name} isn't UTF-8 ({error}). Save it as UTF-8.") from None
    dialect = Dialect(chosen.separator, _has_spaces(chosen.row.text, chosen.separator))
    return HeaderRow(_names(file, cells, wanted), dialect, chosen.row)


def _first_lines(file: File) -> list[str]:
    head = []
    length = 0
    with file.open() as raw, lines_of(raw, file.codec) as lines:
        for line in lines:
            head.append(line)
            length += len(line)
            if length > _HEAD_LENGTH:
                break
    return head or ["\n"]


def _candidates(head: list[str], separator: str, wanted: ColumnNames) -> Iterator[_Candidate]:
    for row in islice(split_rows(head, Dialect(separator)), _MAX_TITLE_ROWS + 1):
        if row.cells:
            found = {_name_of(cell, wanted) for cell in row.cells} & {*wanted.known, *wanted.given}
            filled = sum(bool(cell.strip()) for cell in row.cells)
            yield _Candidate(row, separator, found, filled)


def _possible_headers(table: Sequence[_Candidate], wanted: ColumnNames) -> Iterator[_Candidate]:
    widest_above = 0
    for candidate in table:
        has_sample = any(candidate.found.issuperset(names) for names in wanted.samples)
        # Below a row that is as wide, one cell such as "text" is more likely a value than a name.
        is_value = len(candidate.found) == 1 and widest_above >= max(candidate.filled, 2)
        if has_sample and not is_value and candidate.row.fault in (None, Fault.BARE_QUOTE):
            yield candidate
        widest_above = max(widest_above, candidate.filled)


def _only_header(file: File, fitting: Sequence[_Candidate]) -> _Candidate:
    """The first fitting row. Raises if two separators fit it, or if a later row fits better."""

    def likeness(candidate: _Candidate) -> tuple[int, bool]:
        return len(candidate.found), candidate.filled > 1

    first, *others = sorted(fitting, key=lambda candidate: candidate.row.lines.start)
    for other in others:
        if other.row.lines.start == first.row.lines.start or likeness(other) > likeness(first):
            raise InvalidValueError(
                f"The header of {file.name} could be {first.row.cells!s:.200} or "
                f"{other.row.cells!s:.200}. Remove any rows above the header, and name the "
                "separator in a first line such as sep=;"
            )
    return first


def _first_row(file: File, tables: Sequence[Sequence[_Candidate]]) -> _Candidate:
    """The first row, split by the separator that gives it the most cells."""
    first_rows = [table[0] for table in tables if table]
    if not first_rows:
        raise InvalidValueError(
            f"{file.name} has no header: it is empty, or a quote in its first row never closes. "
            "Start it with the names of its columns, and save it as UTF-8."
        )
    return max(first_rows, key=lambda candidate: candidate.filled)


def _has_spaces(header: str, separator: str) -> bool:
    """Whether the header has a space after each separator, as in `prompt, completion`."""
    header = header.rstrip(separator + " \r\n")
    return 0 < header.count(separator) == header.count(separator + " ")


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
