"""JSON Lines, and JSON files that hold one array of rows.

JSON stores no types, so a job reads it twice: `infer` finds the types of the selected columns in
all rows, and `read` then converts them. Other columns are only checked to be valid JSON.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from arrowpack.formats.base import Batch, Batches, Description, File, Format, Inferred, Scan, Unit
from arrowpack.formats.json.columns import Block, parse_line
from arrowpack.formats.json.compare import compare_with_text
from arrowpack.formats.json.inference import infer
from arrowpack.formats.json.lines import is_array, read_lines

_BYTES_PER_TOKEN, _COMPRESSED_BYTES_PER_TOKEN = 6, 2


class Json(Format):
    suffixes = (".jsonl", ".ndjson", ".json")
    compressible = True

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

    def infer(self, units: Sequence[Unit], columns: Sequence[str] | None, scan: Scan) -> Inferred:
        return infer(units, columns, scan)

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
