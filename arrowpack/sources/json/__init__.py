"""JSON Lines, and JSON files that hold one array of rows, or indented objects.

JSON stores no types, so a job reads it twice: `infer` finds the types of the selected columns in
all rows, and `read` then converts them. Other columns are only checked to be valid JSON.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa

from arrowpack.errors import RowError
from arrowpack.sources.base import (
    Batch,
    Batches,
    Description,
    File,
    Format,
    Inferred,
    Scan,
    Unit,
    reading,
)
from arrowpack.sources.json.columns import converted, parse_line, with_empty_rows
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

    def first_row(self, unit: Unit) -> int:
        """A task hasn't counted the rows before the unit. Only a bad row makes it do so."""
        if unit.rows is not None or not unit.group or unit.extent is None:
            return unit.first_row
        step = unit.extent.start // unit.group
        starts = range(0, unit.extent.start, step)
        return sum(_count_rows(unit.file, range(at, at + step)) for at in starts)

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        def batch(lines: list[bytes], share: float) -> Batch:
            table, errors = converted(lines, lambda block: block.table(schema, selects))
            return Batch(table, share, (), errors)

        return _batches(batch, units)

    def read_checked(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        def batch(lines: list[bytes], share: float) -> Batch:
            table, errors = converted(lines, lambda block: block.table(schema, selects))
            _compare_with_text(table, with_empty_rows(lines, errors), selects)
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


@lru_cache(1 << 16)
def _count_rows(file: File, extent: range) -> int:
    rows = 0
    with reading(file), suppress(RowError):  # a line over the limit stops the job in its own task
        for lines, _ in read_lines(Unit(file, 0, extent=extent)):
            rows += len(lines)
    return rows


def _batches(batch: Callable[[list[bytes], float], Batch], units: Sequence[Unit]) -> Batches:
    for unit in units:
        yield from map_lines(batch, unit)


def _compare_with_text(table: pa.Table, lines: Sequence[bytes], selects: bool) -> None:
    """For `verify`: compare a converted table with what Python's parser reads from the text."""
    for row, (line, found) in enumerate(zip(lines, table.to_pylist(), strict=True)):
        written = parse_line(line, row)
        names = found if selects else {**found, **written}
        for name in names:
            if not _is_same(written.get(name), found.get(name)):
                after = " as another value than the file has. Please report this."
                raise RowError(f"arrowpack read column {name!r} of", row, after)


def _is_same(written: Any, found: Any) -> bool:
    if written == found:
        return True
    if isinstance(written, dict) and isinstance(found, dict):
        return all(_is_same(written.get(key), found.get(key)) for key in {**written, **found})
    if isinstance(written, list) and isinstance(found, list):
        return len(written) == len(found) and all(map(_is_same, written, found))
    if isinstance(written, float) and isinstance(found, float):
        return math.isnan(written) and math.isnan(found)
    return isinstance(written, str) and type(found) is int and int(written) == found
