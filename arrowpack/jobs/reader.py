"""Reading a shard, while keeping track of where each row came from."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from types import TracebackType

import numpy as np
import pyarrow as pa

from arrowpack.columns.index import lengths_of
from arrowpack.errors import Arg, InvalidValueError, RowError
from arrowpack.formats.base import Batch, Batches, File, Unit, reading
from arrowpack.jobs.corpus import ReadOptions, Shard
from arrowpack.jobs.runner import Tick
from arrowpack.jobs.schemas import cast
from arrowpack.report import Report
from arrowpack.util.arrays import Ints


@dataclass
class Tally:
    """What only a reader knows of the rows."""

    special_rows: int = 0
    """Rows of text that held the string of a special token. The training split counts them all."""
    other_rows: int = 0
    """Rows of the other split, which later steps see as empty."""

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.special_rows + other.special_rows, self.other_rows + other.other_rows)

    def applied_to(self, report: Report) -> Report:
        return replace(
            report,
            sequences=report.sequences - self.other_rows,
            sequences_empty=report.sequences_empty - self.other_rows,
            sequences_with_special_tokens=self.special_rows,
        )


class Reader:
    """Iterates over a shard's tables. As a context, it adds the file to a `RowError`.

    Rows are numbered from `first_row`; a preference pair counts as two.
    `tick` gets the token counts of `column`.
    """

    def __init__(self, shard: Shard, column: str | None, tick: Tick) -> None:
        self._shard, self._column, self._tick = shard, column, tick
        self._each = shard.read_options.sequences_per_row
        self.first_row = shard.first_row * self._each
        self.tally = Tally()
        self._firsts: list[int] = []
        self._origins: list[tuple[File, int]] = []

    def __iter__(self) -> Iterator[pa.Table]:
        if (holdout := self._shard.read_options.holdout) is None:
            yield from self._tables()
            return
        for table, other_rows in holdout.select(self._tables(), self.first_row, self._shard.name()):
            self.tally.other_rows += other_rows
            yield table

    def _tables(self) -> Iterator[pa.Table]:
        shard = self._shard
        row = shard.first_row - shard.skip
        stop = sys.maxsize if shard.rows is None else shard.first_row + shard.rows
        for file, group in groupby(shard.units, lambda unit: unit.file):
            units = list(group)
            self._firsts.append(row * self._each)
            self._origins.append((file, units[0].first_row))
            batches = _read(units, shard.read_options)
            while row < stop:
                with self._counting_from(row):
                    if (batch := next(batches, None)) is None:
                        break
                size = len(batch.table)
                own = slice(min(max(shard.first_row - row, 0), size), min(stop - row, size))
                with self._counting_from(row + own.start):
                    table = self._rows(batch, own, file, row + own.start)
                    self._tick(batch.share, self._tokens(table))
                row += size
                if len(table):
                    yield table

    def _rows(self, batch: Batch, own: slice, file: File, first_row: int) -> pa.Table:
        options = self._shard.read_options
        table = _cast(batch.table, options.stored, file)[own]
        if options.text is not None:
            table, special_rows = options.text(batch.records[own], table, first_row)
            if not (options.holdout and options.holdout.is_validation):
                self.tally.special_rows += special_rows
        return table

    @contextmanager
    def _counting_from(self, first_row: int) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise error.at((first_row + error.row) * self._each) from None

    def _tokens(self, table: pa.Table) -> int:
        name = self._column
        return 0 if name is None else int(lengths_of(name, table.column(name)).sum())

    def origin(self, row: int) -> tuple[File, int]:
        """The file that a row was read from, and its number there."""
        index = bisect_right(self._firsts, row) - 1
        file, first = self._origins[index]
        return file, first + (row - self._firsts[index]) // self._each

    def origins(self, rows: Ints) -> Iterator[tuple[File, slice, Ints]]:
        """`origin` for ascending rows: each file, which of `rows` it has, and their numbers."""
        cuts = [*np.searchsorted(rows, self._firsts).tolist(), len(rows)]
        for index in np.flatnonzero(np.diff(cuts)):
            (file, first), which = self._origins[index], slice(cuts[index], cuts[index + 1])
            yield file, which, first + (rows[which] - self._firsts[index]) // self._each

    def __enter__(self) -> Reader:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, RowError):
            file, row = self.origin(error.row)
            raise InvalidValueError(f"{file.name}: ", *error.at(row).parts) from None


def _read(units: list[Unit], options: ReadOptions) -> Batches:
    file = units[0].file
    schema = options.stored if file.format.stores_types else options.inferred
    with reading(file):
        if options.as_records:
            names = options.text.encoder.row_format.columns if options.text else ()
            yield from file.format.read_records(units, schema, names)
        else:
            read = file.format.read_checked if options.checked else file.format.read
            yield from read(units, schema, options.selects)


def _cast(table: pa.Table, schema: pa.Schema, file: File) -> pa.Table:
    if not len(schema):
        return table.select([])  # which keeps the number of rows
    columns = []
    for field in schema:
        column = table.column(field.name)
        try:
            columns.append(column if column.type == field.type else cast(column, field.type))
        except pa.ArrowException as error:
            raise InvalidValueError(
                f"{file.name}: Column {field.name!r} doesn't fit {field.type}, its type in this "
                f"job: {error}. Cast it. Or leave it out with ",
                Arg("columns", ...),
                ".",
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)
