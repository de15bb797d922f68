"""Choosing the rows of one split, by a hash of their tokens.

The rows of the other split become empty rows. So row numbers stay those of the source, and no later
step needs to know of the split.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.columns.digest import combined, digest_rows, folded
from arrowpack.columns.sequences import Sequences
from arrowpack.errors import counting_rows_from
from arrowpack.formats.base import reading
from arrowpack.jobs.spill import table_writer
from arrowpack.options import Options
from arrowpack.planning.pieces import Pieces
from arrowpack.storage.target import Target
from arrowpack.util.arrays import Ints
from arrowpack.windows import SMALL_WINDOW, windows


@dataclass(frozen=True)
class Holdout:
    share: float
    is_validation: bool
    options: Options
    column: str
    saved: Target | None = None
    """A folder in which the training split saves the held-out rows, to tokenise them only once."""

    def select(
        self, tables: Iterable[pa.Table], first_row: int, name: str
    ) -> Iterator[tuple[pa.Table, int]]:
        """Each table, and how many of its rows belong to the other split. `name` is the shard's.

        Empty rows belong to the training split.
        """
        saved = self.saved and self.saved.child(f"held-out-{name}.arrows")
        if not self.is_validation:
            yield from self._training(tables, first_row, saved)
            return
        if saved is not None and saved.exists():
            tables = _read(saved)
        else:
            tables = (_only(*window) for window in self._windows(tables, first_row))
        for table in tables:
            yield table, int(np.count_nonzero(~_is_packed(Sequences(table, self.options))))

    def _training(
        self, tables: Iterable[pa.Table], first_row: int, saved: Target | None
    ) -> Iterator[tuple[pa.Table, int]]:
        with ExitStack() as stack:
            writer = None
            for sequences, held in self._windows(tables, first_row):
                if saved is not None:
                    schema = sequences.roles.pieces
                    writer = writer or stack.enter_context(table_writer(saved, schema))
                    writer.write_table(_only(sequences, held))
                yield _only(sequences, ~held), int(np.count_nonzero(_is_packed(sequences) & held))

    def _windows(
        self, tables: Iterable[pa.Table], first_row: int
    ) -> Iterator[tuple[Sequences, NDArray[np.bool_]]]:
        """All rows are checked, so that a bad one stops the job before either split is finished."""
        for table, _ in windows(tables, self.options, SMALL_WINDOW):
            with counting_rows_from(first_row):
                sequences = Sequences(table, self.options)
                sequences.cut()
            first_row += len(table)
            groups = None if sequences.groups is None else sequences.groups.ids
            yield sequences, is_held_out(table[self.column], groups, self.share)

    def only(self, names: list[str]) -> Holdout | None:
        """For reading only these columns. Without the tokens, rows can only be counted."""
        if not {self.column, *dict(self.options.budgets)} <= set(names):
            return None
        return replace(self, options=self.options.for_lengths(self.column, names))


def is_held_out(
    tokens: pa.ChunkedArray, groups: NDArray[np.int64] | None, share: float
) -> NDArray[np.bool_]:
    """`verify` repeats this choice for stored folders, so it must never change."""
    if pa.types.is_unsigned_integer(tokens.type.value_type):  # which `digest_rows` reads as signed
        tokens = tokens.cast(pa.large_list(pa.int64()), safe=False)
    digests = digest_rows(pa.table([tokens], [""]))
    edges = np.arange(len(digests) + 1)
    if groups is not None:
        edges = np.flatnonzero(np.diff(groups, prepend=-1, append=-1))
    digests = folded(digests, edges)
    uniform = (combined([digests, digests]).view(np.uint64) >> np.uint64(11)) / 2.0**53
    return np.repeat(uniform < share, np.diff(edges))


def _is_packed(sequences: Sequences) -> NDArray[np.bool_]:
    lengths, budgets = sequences.lengths, sequences.budgets
    sizes: Ints = lengths if budgets is None else budgets.beside(lengths).sum(axis=1)
    return sizes > 0


def _only(sequences: Sequences, kept: NDArray[np.bool_]) -> pa.Table:
    budgets = sequences.budgets
    budgets = budgets and budgets._replace(sizes=budgets.sizes * kept[:, None])
    table = sequences.extract(Pieces.whole(sequences.lengths * kept, budgets))
    for name in dict(sequences.options.budgets).keys() - sequences.streams.keys():
        counts = table[name].take(pa.array(np.arange(len(kept)), mask=~kept))
        table = table.set_column(table.schema.get_field_index(name), table.field(name), counts)
    return table


def _read(saved: Target) -> Iterator[pa.Table]:
    [file] = saved.files()
    with reading(file), file.open() as stream:
        for batch in pa.ipc.open_stream(stream):
            yield pa.Table.from_batches([batch])
