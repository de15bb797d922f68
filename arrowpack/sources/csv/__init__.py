"""CSV and TSV with a header, as people and spreadsheets save them. Every cell is text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from arrowpack.core.columns.values import python_values, with_null_rows
from arrowpack.errors import RowError, failing_rows
from arrowpack.sources.base import Batch, Batches, ColumnNames, Description, File, Format, Unit
from arrowpack.sources.csv.header import HeaderRow, find_header
from arrowpack.sources.csv.rows import (
    CsvRow,
    Fault,
    cell_bytes,
    lines_of,
    split_rows,
    tsv_has_quotes,
)

_BYTES_PER_TOKEN = 4
_BLOCK_LENGTH = 1 << 22


@dataclass(frozen=True)
class Csv(Format):
    suffixes = (".csv",)
    compressible = True
    usual_separator = ","

    wanted: ColumnNames = field(default_factory=ColumnNames)

    def looking_for(self, wanted: ColumnNames) -> Format:
        return replace(self, wanted=wanted)

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        header = find_header(file, self.usual_separator, self.wanted)
        schema = pa.schema([(name, pa.string()) for name in header.names if name])
        return schema, [Unit(file, file.size // _BYTES_PER_TOKEN + 1)]

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        [unit] = units
        file = unit.file
        header = find_header(file, self.usual_separator, self.wanted)
        dialect = header.dialect
        first_line = header.row.lines.stop
        if dialect.separator == "\t":
            with file.open() as raw, lines_of(raw, file.codec, first_line) as lines:
                dialect = dialect._replace(has_quotes=tsv_has_quotes(header.row, lines))

        done = 0
        with file.open() as raw, lines_of(raw, file.codec, first_line) as lines:
            for rows in _blocks(split_rows(lines, dialect, first_line)):
                errors = _errors(rows, header)
                table = _table(rows, header, schema.names, errors)
                not_utf8 = _rows_not_utf8(table)
                errors = sorted(errors + not_utf8, key=lambda error: error.row)
                share = unit.size * (raw.tell() - done) / file.size
                done = raw.tell()
                yield Batch(with_null_rows(table, not_utf8), share, (), errors)


class Tsv(Csv):
    suffixes = (".tsv",)
    usual_separator = "\t"


def _blocks(rows: Iterator[CsvRow]) -> Iterator[list[CsvRow]]:
    block = []
    length = 0
    for row in rows:
        block.append(row)
        length += len(row.text)
        if length >= _BLOCK_LENGTH:
            yield block
            block = []
            length = 0
    if block:
        yield block


def _errors(rows: Sequence[CsvRow], header: HeaderRow) -> list[RowError]:
    """An error for each bad row. One that hides where the next row starts is raised."""
    widths = header.widths
    errors = []
    for number, row in enumerate(rows):
        if row.fault is not None:
            cause = row.fault.value
        elif len(row.cells) not in widths:
            cause = (
                f"it has {len(row.cells)} cells, but the header has {len(header.names)}. "
                "Put quotes around a cell with a separator."
            )
            if len(header.names) == 1 and header.dialect.separator == ",":
                # A header of one name shows no separator. Only the user knows what a comma means.
                cause += " Or, if commas are text, start the file with the line 'sep=;'."
        else:
            continue
        line = row.lines.start + 1
        errors.append(RowError("Can't read", number, f": {cause} The row starts on line {line}."))
        if row.fault in (Fault.RUNAWAY_QUOTE, Fault.UNCLOSED_QUOTE, Fault.TOO_LONG):
            raise errors[-1]
    return errors


def _table(
    rows: Sequence[CsvRow], header: HeaderRow, names: Sequence[str], errors: Sequence[RowError]
) -> pa.Table:
    """The named columns, which may not be UTF-8. Bad rows are null, so rows keep their numbers."""
    if not names:
        return pa.table([pa.nulls(len(rows))], [""]).select([])  # keeps the number of rows
    bad = {error.row for error in errors}
    columns = []
    for position in map(header.names.index, names):
        cells = [
            None if number in bad else cell_bytes(row.cells[position])
            for number, row in enumerate(rows)
        ]
        columns.append(pa.array(cells, pa.binary()).view(pa.string()))
    return pa.table(columns, names)


def _rows_not_utf8(table: pa.Table) -> list[RowError]:
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        return failing_rows(_require_utf8, table)
    return []


def _require_utf8(table: pa.Table) -> None:
    for name, column in zip(table.column_names, table.columns, strict=True):
        python_values(name, column)
