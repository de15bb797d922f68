"""CSV and TSV with a header, as people and spreadsheets save them. Every cell is text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from arrowpack.core.columns.values import python_values, with_null_rows
from arrowpack.errors import RowError, failing_rows
from arrowpack.sources.base import Batch, Batches, ColumnNames, Description, File, Format, Unit
from arrowpack.sources.csv.blocks import RowBlock, read_blocks
from arrowpack.sources.csv.header import HeaderRow, find_header
from arrowpack.sources.csv.rows import cell_bytes

_BYTES_PER_TOKEN = 4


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
        done = 0
        with file.open() as raw:
            stream = pa.input_stream(raw, compression=file.codec)
            for block in read_blocks(stream, header):
                table = _table(block, header, schema.names)
                not_utf8 = _rows_not_utf8(table)
                errors = sorted(block.errors + not_utf8, key=lambda error: error.row)
                share = unit.size * (raw.tell() - done) / file.size
                done = raw.tell()
                yield Batch(with_null_rows(table, not_utf8), share, (), errors)


class Tsv(Csv):
    suffixes = (".tsv",)
    usual_separator = "\t"


def _table(block: RowBlock, header: HeaderRow, names: Sequence[str]) -> pa.Table:
    """The named columns. A bad row holds nulls, so that later rows keep their numbers."""
    if not names:
        return pa.table([pa.nulls(len(block.rows))], [""]).select([])  # keeps the number of rows
    return pa.table([_column(block, header.names.index(name)) for name in names], names)


def _column(block: RowBlock, position: int) -> pa.StringArray:
    """The cells at this position of each row. They aren't checked to be UTF-8."""
    cells = [None if row is None else cell_bytes(row[position]) for row in block.rows]
    return pa.array(cells, pa.binary()).view(pa.string())


def _rows_not_utf8(table: pa.Table) -> list[RowError]:
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        return failing_rows(_require_utf8, table)
    return []


def _require_utf8(table: pa.Table) -> None:
    for name, column in zip(table.column_names, table.columns, strict=True):
        python_values(name, column)
