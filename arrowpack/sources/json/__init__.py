"""JSON Lines, and JSON files that hold one array of rows, or indented objects.

JSON stores no types, so a job reads it twice: `infer` finds the types of the selected columns in
all rows, and `read` then converts them. Other columns are only checked to be valid JSON.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow as pa

from arrowpack.errors import RowError
from arrowpack.sources.base import Batch, Batches, Description, File, Format, Inferred, Scan, Unit
from arrowpack.sources.json.columns import converted, parse_line, with_empty_rows
from arrowpack.sources.json.compare import compare_with_text
from arrowpack.sources.json.inference import infer
from arrowpack.sources.json.lines import JsonLayout, layout_of, map_lines, read_lines

_BYTES_PER_TOKEN = 6
_COMPRESSED_BYTES_PER_TOKEN = 2


class Json(Format):
    suffixes = (".jsonl", ".ndjson", ".json")
    compressible = True

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        bytes_per_token = _COMPRESSED_BYTES_PER_TOKEN if file.codec else _BYTES_PER_TOKEN
        size = file.size // bytes_per_token + 1
        if unit_size is None or size <= unit_size or not _can_split(file):
            return None, [Unit(file, size)]
        step = unit_size * _BYTES_PER_TOKEN
        extents = (range(at, min(at + step, file.size)) for at in range(0, file.size, step))
        return None, [
            Unit(file, len(extent) // _BYTES_PER_TOKEN + 1, number, extent=extent)
            for number, extent in enumerate(extents)
        ]

    def column_names(self, file: File) -> list[str] | None:
        lines, _ = next(read_lines(Unit(file, 0)), ([], 0))
        for line in lines:
            with suppress(RowError):
                return list(parse_line(line, 0))
        return list(parse_line(lines[0], 0)) if lines else None

    def infer(self, units: Sequence[Unit], columns: Sequence[str] | None, scan: Scan) -> Inferred:
        return infer(units, columns, scan)

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        def batch(lines: list[bytes], share: float) -> Batch:
            table, errors = converted(lines, lambda block: block.table(schema, selects))
            return Batch(table, share, (), errors)

        return _batches(batch, units)

    def read_checked(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        def batch(lines: list[bytes], share: float) -> Batch:
            table, errors = converted(lines, lambda block: block.table(schema, selects))
            compare_with_text(table, with_empty_rows(lines, errors), selects)
            return Batch(table, share, (), errors)

        return _batches(batch, units)

    def read_records(
        self, units: Sequence[Unit], schema: pa.Schema, names: Sequence[str]
    ) -> Batches:
        def batch(lines: list[bytes], share: float) -> Batch:
            (table, records), errors = converted(
                lines, lambda block: (block.table(schema), block.records(names))
            )
            return Batch(table, share, records, errors)

        return _batches(batch, units)


def _can_split(file: File) -> bool:
    return not file.codec and layout_of(file) is JsonLayout.LINES


def _batches(batch: Callable[[list[bytes], float], Batch], units: Sequence[Unit]) -> Batches:
    for unit in units:
        yield from map_lines(batch, unit)
