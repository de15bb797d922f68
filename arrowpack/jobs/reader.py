"""ReadOptions a shard, while keeping track of where each row came from."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from types import TracebackType

import numpy as np
import pyarrow as pa

from arrowpack.columns.index import lengths_of
from arrowpack.errors import Arg, InvalidValueError, RowError, counting_rows_from
from arrowpack.formats.base import Batches, File, Unit, reading
from arrowpack.jobs.corpus import ReadOptions, Shard
from arrowpack.jobs.runner import Tick
from arrowpack.util.arrays import Ints


class Reader:
    """Iterates over a shard's tables. As a context, it adds the file to a `RowError`.

    Rows are numbered from the shard's `first_row`. `tick` gets the token counts of `column`.
    """

    def __init__(self, shard: Shard, column: str | None, tick: Tick) -> None:
        self._shard, self._column, self._tick = shard, column, tick
        self.first_row = shard.first_row
        self._firsts: list[int] = []
        self._origins: list[tuple[File, int]] = []

    def __iter__(self) -> Iterator[pa.Table]:
        shard, read_options = self._shard, self._shard.read_options
        row = shard.first_row - shard.skip
        stop = sys.maxsize if shard.rows is None else shard.first_row + shard.rows
        for file, group in groupby(shard.units, lambda unit: unit.file):
            units = list(group)
            self._firsts.append(row)
            self._origins.append((file, units[0].first_row))
            for table, share in _read(units, read_options):
                table = _cast(table, read_options.stored, file)
                with counting_rows_from(row):
                    if read_options.transform is not None:
                        table = read_options.transform(table)
                    self._tick(share, self._tokens(table))
                own = table[max(shard.first_row - row, 0) : stop - row]
                row += len(table)
                if len(own):
                    yield own
                if row >= stop:
                    return

    def _tokens(self, table: pa.Table) -> int:
        name = self._column
        return 0 if name is None else int(lengths_of(name, table.column(name)).sum())

    def origin(self, row: int) -> tuple[File, int]:
        """The file that a row was read from, and its number there."""
        index = bisect_right(self._firsts, row) - 1
        file, first = self._origins[index]
        return file, first + row - self._firsts[index]

    def origins(self, rows: Ints) -> Iterator[tuple[File, slice, Ints]]:
        """`origin` for ascending rows: each file, which of `rows` it has, and their numbers."""
        cuts = [*np.searchsorted(rows, self._firsts).tolist(), len(rows)]
        for index in np.flatnonzero(np.diff(cuts)):
            (file, first), which = self._origins[index], slice(cuts[index], cuts[index + 1])
            yield file, which, rows[which] + (first - self._firsts[index])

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
        yield from file.format.read(units, schema, options.selects)


def _cast(table: pa.Table, schema: pa.Schema, file: File) -> pa.Table:
    columns = []
    for field in schema:
        column = table.column(field.name)
        try:
            columns.append(column if column.type == field.type else column.cast(field.type))
        except pa.ArrowException as error:
            raise InvalidValueError(
                f"{file.name}: Column {field.name!r} doesn't fit {field.type}, its type in this "
                f"job: {error}. Cast it, or leave it out with ",
                Arg("columns", ...),
                ".",
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)
