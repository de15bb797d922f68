"""CSV and TSV with a header. Every cell is text."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from arrowpack.columns.values import python_values, with_null_rows
from arrowpack.errors import InvalidValueError, RowError, failing_rows
from arrowpack.formats.base import Batch, Batches, Description, File, Format, Unit

_BLOCK_BYTES = 1 << 22
_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Csv(Format):
    suffixes, compressible = (".csv",), True
    delimiter = ","

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        with self._open(file, [], lambda _: None) as reader:
            schema = pa.schema([(name, pa.string()) for name in reader.schema.names])
        return schema, [Unit(file, file.size // _BYTES_PER_TOKEN + 1)]

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        [unit] = units
        stored, _ = self.describe(unit.file, None)
        invalid, first = deque[Any](), 2  # pyarrow numbers rows from 1, and counts the header
        with self._open(unit.file, (stored or schema).names, invalid.append) as reader:
            for batch in _with_empty_end(reader):
                table, errors = (
                    pa.Table.from_batches([batch]).select(schema.names),
                    list[RowError](),
                )
                while invalid and invalid[0].number - first <= len(batch) + len(errors):
                    errors.append(_wrong_cells(row := invalid.popleft(), row.number - first))
                table = _with_gaps(table, len(batch), errors)
                table = with_null_rows(table, more := failing_rows(_require_utf8, table))
                first += len(table)
                share = min(batch.nbytes / _BYTES_PER_TOKEN, unit.size) / (
                    1 + 2 * bool(unit.file.codec)
                )
                yield Batch(table, share, (), sorted(errors + more, key=lambda error: error.row))

    @contextmanager
    def _open(
        self, file: File, names: Sequence[str], on_invalid: Callable[[Any], object]
    ) -> Iterator[Any]:
        def skip(row: Any) -> str:
            on_invalid(row)
            return "skip"

        options = (
            csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES),
            csv.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=skip
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
        try:
            with file.open() as raw:
                yield csv.open_csv(pa.input_stream(raw, compression=file.codec), *options)
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise InvalidValueError(
                f"Can't read {file.name}: {error!s:.200}. It must be UTF-8, start with its header, "
                f"and have no row of over {_BLOCK_BYTES:,} bytes."
            ) from None


class Tsv(Csv):
    suffixes, delimiter = (".tsv",), "\t"


def _with_empty_end(reader: Any) -> Iterator[pa.RecordBatch]:
    """The last batch is a place for invalid rows that no valid row follows."""
    yield from reader
    yield pa.RecordBatch.from_pylist([], reader.schema)


def _wrong_cells(row: Any, number: int) -> RowError:
    cells = f"it has {row.actual_columns} cells, but the header has {row.expected_columns}"
    return RowError("Can't read", number, f": {cells}. Put quotes around a cell with a separator.")


def _with_gaps(table: pa.Table, rows: int, errors: Sequence[RowError]) -> pa.Table:
    """Insert a row of nulls for each invalid row, so that later rows keep their numbers."""
    is_gap = np.isin(np.arange(rows + len(errors)), [error.row for error in errors])
    if not table.num_columns:
        return pa.table([is_gap], [""]).select([])
    return table.take(pa.array((~is_gap).cumsum() - 1, mask=is_gap)) if errors else table


def _require_utf8(table: pa.Table) -> None:
    for name, column in zip(table.column_names, table.columns, strict=True):
        python_values(name, column)
