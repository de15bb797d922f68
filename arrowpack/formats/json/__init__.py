"""JSON Lines, and JSON files that hold one array of rows.

JSON stores no types, so a job reads it twice: `survey` finds the types of the selected columns in
all rows, and `read` then converts them. Other columns are only checked to be valid JSON.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from arrowpack.errors import RowError
from arrowpack.formats.base import Batch, Batches, Description, File, Format, Unit
from arrowpack.formats.json.columns import Block, parse_line
from arrowpack.formats.json.compare import compare_with_text
from arrowpack.formats.json.lines import is_array, read_lines
from arrowpack.formats.json.types import Seen

_BYTES_PER_TOKEN, _COMPRESSED_BYTES_PER_TOKEN = 6, 2


class Survey(NamedTuple):
    rows: int
    columns: Seen
    """The rows, as objects."""
    error: RowError | None
    """The first row that isn't JSON. The job reports it when it gets there."""


class Json(Format):
    suffixes = (".jsonl", ".ndjson", ".json")
    compressible = True
    stores_types = False

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        size = file.size // (_COMPRESSED_BYTES_PER_TOKEN if file.codec else _BYTES_PER_TOKEN) + 1
        if unit_size is None or size <= unit_size or file.codec or is_array(file):
            return None, [Unit(file, size)]
        step = unit_size * _BYTES_PER_TOKEN
        extents = (range(at, min(at + step, file.size)) for at in range(0, file.size, step))
        return None, [
            Unit(file, len(extent) // _BYTES_PER_TOKEN + 1, number, extent=extent)
            for number, extent in enumerate(extents)
        ]

    def column_names(self, file: File) -> list[str] | None:
        lines, _ = next(read_lines(Unit(file, 0)), ([], 0))
        return list(parse_line(lines[0], 0)) if lines else None

    def survey(
        self, unit: Unit, columns: Sequence[str] | None, tick: Callable[[float, int], None]
    ) -> Survey:
        rows, seen, error = 0, Seen(), None
        try:
            for lines, share in read_lines(unit):
                if columns != ():
                    block = Block(lines, skip_bad=True)
                    seen |= block.seen(columns)
                    error = error or (block.error and block.error.at(rows + block.error.row))
                rows += len(lines)
                tick(share, 0)
        except RowError as found:
            rows, error = rows + 1, error or found.at(rows + found.row)
        return Survey(rows, seen, error)

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        for lines, share in _lines_of(units):
            yield Batch(Block(lines).table(schema), share)

    def read_checked(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        for lines, share in _lines_of(units):
            table = Block(lines).table(schema)
            compare_with_text(table, lines, selects)
            yield Batch(table, share)

    def read_records(
        self, units: Sequence[Unit], schema: pa.Schema, names: Sequence[str]
    ) -> Batches:
        for lines, share in _lines_of(units):
            block = Block(lines)
            yield Batch(block.table(schema), share, block.records(names))


def _lines_of(units: Sequence[Unit]) -> Iterator[tuple[list[bytes], float]]:
    for unit in units:
        yield from read_lines(unit)
