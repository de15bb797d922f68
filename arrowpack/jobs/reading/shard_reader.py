"""Reading a shard, while keeping track of where each row came from."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import groupby
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import lengths_of
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.pieces import Pieces
from arrowpack.core.windows import SMALL_WINDOW, windows
from arrowpack.errors import (
    LEAVE_OUT,
    ArrowpackError,
    InvalidValueError,
    RowError,
    counting_rows_from,
)
from arrowpack.jobs.reading.changed_files import require_unchanged
from arrowpack.jobs.reading.corpus import ReadOptions, Shard
from arrowpack.jobs.reading.schemas import cast
from arrowpack.jobs.reading.stages import Ledger
from arrowpack.options import Options
from arrowpack.sources.base import Batch, Batches, File, Tick, Unit, reading


class ShardReader:
    """A shard's tables, after its stages.

    As a context manager, it adds the file's name to a `RowError`. At the end, it raises if a file
    has changed.

    Sequences are numbered from `first_row`. `tick` gets the token counts of `column`.
    """

    def __init__(self, shard: Shard, column: str | None, tick: Tick) -> None:
        self._shard = shard
        self._column = column
        self._tick = tick
        self.first_row = shard.first_sequence or shard.first_row * shard.sequences_per_row
        self.ledger = Ledger(
            shard_name=shard.name(),
            first_row=shard.first_row,
            first_sequence=self.first_row,
            sequences_per_row=shard.sequences_per_row,
            max_bad_rows=shard.read_options.max_bad_rows,
        )

    def __iter__(self) -> Iterator[pa.Table]:
        batches = self._batches()
        for stage in self._shard.stages:
            batches = stage.apply(batches, self.ledger)
        first_row = self.first_row
        for table, *_ in batches:
            with counting_rows_from(first_row):
                self._tick(0, self._count_tokens(table))
            first_row += len(table)
            yield table

    def _count_tokens(self, table: pa.Table) -> int:
        if self._column is None:
            return 0
        return int(lengths_of(self._column, table[self._column]).sum())

    def _batches(self) -> Batches:
        """The shard's rows before any stage. Its units may also hold rows of other shards."""
        shard = self._shard
        row = shard.first_row - shard.skip
        stop = sys.maxsize if shard.rows is None else shard.first_row + shard.rows
        for file, group in groupby(shard.units, lambda unit: unit.file):
            units = list(group)
            self.ledger.start_file(row, units[0])
            batches = _read(units, shard.read_options)
            while row < stop:
                try:
                    batch = next(batches, None)
                except RowError as error:
                    raise self.ledger.located(error.at(row + error.row)) from None
                if batch is None:
                    break
                self._tick(batch.share, 0)
                size = len(batch.table)
                rows_before_shard = min(max(shard.first_row - row, 0), size)
                in_shard = slice(rows_before_shard, min(stop - row, size))
                errors = [error for error in batch.errors if error.row in range(size)[in_shard]]
                self._skip(errors, row)
                table = _cast(batch.table, shard.read_options.stored, file)[in_shard]
                row += size
                if len(table):
                    yield Batch(table, batch.share, _readable_records(batch)[in_shard])

    def _skip(self, errors: list[RowError], first_row: int) -> None:
        if errors and self._shard.read_options.has_groups:
            reason = " Its group is unknown, so it can't be skipped."
            raise self.ledger.located(errors[0].at(first_row + errors[0].row), reason)
        self.ledger.skip(errors, first_row)

    def __enter__(self) -> ShardReader:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or isinstance(error, ArrowpackError):  # a change can cause any error
            require_unchanged([*dict.fromkeys(unit.file for unit in self._shard.units)])
        if isinstance(error, RowError):
            [row] = self.ledger.rows_of(np.array([error.row]))
            raise self.ledger.located(error.at(row)) from None


class Window(NamedTuple):
    first_row: int
    """The number of its first row in the corpus. `pieces` count rows from there."""
    table: pa.Table
    sequences: Sequences
    pieces: Pieces


def scan(
    reader: ShardReader, options: Options, window: int = SMALL_WINDOW, tokens_before: int = 0
) -> Iterator[Window]:
    """Read a shard window by window, with its rows checked, numbered and cut into pieces.

    An error in a row names its file. See `Sequences.cut` for `tokens_before`.
    """
    first_row = reader.first_row
    with reader:
        for table, _ in windows(reader, options, window):
            with counting_rows_from(first_row):
                sequences = Sequences(table, options)
                pieces = sequences.cut(tokens_before)
            yield Window(first_row, table, sequences, pieces)
            first_row += len(table)
            tokens_before += int(options.aligned(sequences.lengths).sum())


def _readable_records(batch: Batch) -> list[Any]:
    """The batch's records, if it has any, with None for each row that has an error."""
    records = list(batch.records)
    if records:
        for error in batch.errors:
            records[error.row] = None
    return records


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
