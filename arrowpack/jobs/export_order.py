"""The order in which an export reads the packs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.errors import RowError
from arrowpack.loading.order import permutation
from arrowpack.sources.base import Unit, runs_of
from arrowpack.storage.pack_reader import PackBatch
from arrowpack.storage.packed import PackedOutput
from arrowpack.util.arrays import Ints, offsets_of

_TOKENS_PER_RUN = 1 << 21


def needs_shuffle(packed: PackedOutput) -> bool:
    """False if the job shuffled all its packs together, or was told not to shuffle them."""
    options = packed.settings.options
    if options.seed is None:
        return packed.settings.has_early_defaults and not options.keeps_order
    return packed.settings.window is not None and packed.report.lower_bound is None


def runs_in_order(units: list[Unit], seed: int | None) -> list[list[Unit]]:
    """The row groups that are read together."""
    if seed is not None:
        units = [units[number] for number in permutation(len(units), seed, 0)]
    return runs_of(units, _TOKENS_PER_RUN)


class Selection(NamedTuple):
    """Packs from several batches, in any order."""

    batches: Sequence[PackBatch]
    rows: Ints
    """The numbers of the packs, counted through all the batches."""

    def table(self) -> pa.Table:
        table = pa.concat_tables(batch.table for batch in self.batches)
        is_whole = np.array_equal(self.rows, np.arange(len(table)))
        return table if is_whole else table.take(self.rows)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Give an error about a row of `table` its file, and its number there."""
        try:
            yield
        except RowError as error:
            firsts = offsets_of(np.array([len(batch.table) for batch in self.batches]))
            row = int(self.rows[error.row])
            number = int(np.searchsorted(firsts, row, "right")) - 1
            with self.batches[number].locating_errors():
                raise error.at(row - int(firsts[number])) from None


def selections(batches: Iterator[PackBatch], seed: int | None, run: int) -> Iterator[Selection]:
    """The packs of one run: batch by batch, or with a seed, all shuffled together."""
    if seed is None:
        for batch in batches:
            yield Selection([batch], np.arange(len(batch.table)))
    elif held := list(batches):
        yield Selection(held, permutation(sum(len(batch.table) for batch in held), seed, run + 1))
