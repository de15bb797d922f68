"""Reading a shard, while keeping track of where each row came from."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import groupby
from types import TracebackType

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import lengths_of
from arrowpack.errors import ArrowpackError, InvalidValueError, RowError, counting_rows_from
from arrowpack.jobs.reading.changes import require_unchanged
from arrowpack.jobs.reading.corpus import ReadOptions, Shard
from arrowpack.jobs.reading.ledger import Ledger
from arrowpack.jobs.reading.schemas import cast
from arrowpack.sources.advice import LEAVE_OUT
from arrowpack.sources.base import Batch, Batches, File, Tick, Unit, reading


class Reader:
    """A shard's tables, after its stages.

    As a context, it adds the file to a `RowError`, and raises at the end if a file has changed.
    Sequences are numbered from `first_row`. `tick` gets the token counts of `column`.
    """

    def __init__(self, shard: Shard, column: str | None, tick: Tick) -> None:
        self._shard, self._column, self._tick = shard, column, tick
        each, limit = shard.sequences_per_row, shard.read_options.max_bad_rows
        self.first_row = shard.first_sequence or shard.first_row * each
        self.ledger = Ledger(shard.name(), shard.first_row, self.first_row, each, limit)

    def __iter__(self) -> Iterator[pa.Table]:
        batches, first_row, name = self._batches(), self.first_row, self._column
        for stage in self._shard.stages:
            batches = stage.apply(batches, self.ledger)
        for table, *_ in batches:
            with counting_rows_from(first_row):
                self._tick(0, 0 if name is None else int(lengths_of(name, table[name]).sum()))
            first_row += len(table)
            yield table

    def _batches(self) -> Batches:
        shard = self._shard
        row = shard.first_row - shard.skip
        stop = sys.maxsize if shard.rows is None else shard.first_row + shard.rows
        for file, group in groupby(shard.units, lambda unit: unit.file):
            units = list(group)
            self.ledger.start_file(row, file, units[0].first_row)
            batches = _read(units, shard.read_options)
            while row < stop:
                try:
                    if (batch := next(batches, None)) is None:
                        break
                except RowError as error:
                    raise self.ledger.located(error.at(row + error.row)) from None
                self._tick(batch.share, 0)
                size = len(batch.table)
                own = slice(min(max(shard.first_row - row, 0), size), min(stop - row, size))
                errors = [error for error in batch.errors if error.row in range(size)[own]]
                if errors and shard.read_options.has_groups:
                    reason = " Its group is unknown, so it can't be skipped."
                    raise self.ledger.located(errors[0].at(row + errors[0].row), reason)
                self.ledger.skip(errors, row)
                records = list(batch.records)
                for error_row in (error.row for error in batch.errors if records):
                    records[error_row] = None
                table = _cast(batch.table, shard.read_options.stored, file)[own]
                row += size
                if len(table):
                    yield Batch(table, batch.share, records[own])

    def __enter__(self) -> Reader:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or isinstance(error, ArrowpackError):  # a change can cause any error
            require_unchanged([*dict.fromkeys(unit.file for unit in self._shard.units)])
        if isinstance(error, RowError):
            [row] = self.ledger.rows_of(np.array([error.row]))
            raise self.ledger.located(error.at(row)) from None


def _read(units: list[Unit], options: ReadOptions) -> Batches:
    file = units[0].file
    schema = options.inferred.get(file.format, options.stored)
    with reading(file):
        if options.records is not None:
            yield from file.format.read_records(units, schema, options.records)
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
                f"job: {error}. Cast it.",
                *LEAVE_OUT,
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)
