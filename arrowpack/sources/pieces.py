"""Parquet files of packs, read as one row for each piece."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.errors import counting_rows_from, naming
from arrowpack.sources.base import Batch, Batches, Description, File, Unit
from arrowpack.sources.parquet import Parquet


class PackedPieces(Parquet):
    """A unit is a row group. Its `rows` are pieces, and its `extent` is its packs."""

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        packed, row_groups = super().describe(file, None)
        assert packed is not None
        with naming(file.name):
            schema = Packs(packed.empty_table()).unpacked_schema()
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
        leaf = [path[0] for path in parquet.reader.column_paths].index(SEQ_LENGTHS)
        units = []
        first_piece = 0
        for unit in row_groups:
            pieces = parquet.metadata.row_group(unit.group).column(leaf).num_values
            packs = range(unit.first_row, unit.first_row + (unit.rows or 0))
            units.append(unit._replace(first_row=first_piece, rows=pieces, extent=packs))
            first_piece += pieces
        return schema, units

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        file = units[0].file
        row_groups = [unit._replace(rows=len(unit.extent or ())) for unit in units]
        first_pack = (units[0].extent or range(0)).start
        for table, share, *_ in super().read(row_groups, pa.schema([]), False):
            with naming(file.name), counting_rows_from(first_pack):
                packs = Packs(table)
            first_pack += len(table)
            yield Batch(packs.pieces(packs.unpacked_schema()), share)
