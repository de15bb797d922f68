"""The stage that chooses the rows of one split, by a hash of their tokens.

The rows of the other split become empty rows. So row numbers stay those of the source, and no later
stage needs to know of the split.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.digest import combined, digest_rows, folded
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.pieces import Pieces
from arrowpack.core.windows import SMALL_WINDOW, windows
from arrowpack.errors import counting_rows_from
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.stages import Ledger, Stage
from arrowpack.jobs.spill import table_writer
from arrowpack.options import Options
from arrowpack.report import PADDING
from arrowpack.sources.base import Batch, Batches, reading
from arrowpack.storage.settings import VALIDATION, Settings
from arrowpack.storage.target import Target
from arrowpack.util.arrays import Ints

_Marked = Iterator[tuple[Sequences, NDArray[np.bool_]]]
"""The sequences of each window, and which of them are held out."""


@dataclass(frozen=True)
class Holdout(Stage):
    """Keeps the rows of one split, and empties the others."""

    share: float
    is_validation: bool
    options: Options
    column: str
    saved: Target | None = None
    """A folder in which the training split saves the held-out rows, to tokenise them only once."""

    def apply(self, batches: Batches, ledger: Ledger) -> Batches:
        saved = None
        if self.saved is not None:
            saved = self.saved.child(f"held-out-{ledger.shard_name}.arrows")
        marked = self._marked_windows((batch.table for batch in batches), ledger)
        if self.is_validation:
            return self._validation_rows(marked, saved, ledger)
        return self._training_rows(marked, saved, ledger)

    def _training_rows(self, marked: _Marked, saved: Target | None, ledger: Ledger) -> Batches:
        """The rows that aren't held out. The held-out rows are written to `saved`."""
        with ExitStack() as stack:
            writer = None
            for sequences, held in marked:
                ledger.count(notes={PADDING: sequences.padding})
                if saved is not None:
                    if writer is None:
                        writer = stack.enter_context(table_writer(saved, sequences.roles.pieces))
                    writer.write_table(_keeping(sequences, held))
                ledger.placeholders += int((_is_packed(sequences) & held).sum())
                yield Batch(_keeping(sequences, ~held), 0)

    def _validation_rows(self, marked: _Marked, saved: Target | None, ledger: Ledger) -> Batches:
        """The held-out rows. They come from `saved`, if the training split has written it."""
        if saved is not None and saved.exists():
            tables = _read_saved(saved)
        else:
            tables = (_keeping(sequences, held) for sequences, held in marked)
        empty_rows = 0
        for table in tables:
            empty_rows += int((~_is_packed(Sequences(table, self.options))).sum())
            yield Batch(table, 0)
        # Empty rows belong to the training split, and so do the counts of earlier stages.
        ledger.clear_counts()
        ledger.placeholders += empty_rows

    def _marked_windows(self, tables: Iterable[pa.Table], ledger: Ledger) -> _Marked:
        """Mark the held-out sequences of each window.

        All rows are checked, so that a bad row stops the job before either split is finished.
        """
        first = ledger.first_sequence
        is_last_held = False
        for table, _ in windows(tables, self.options, SMALL_WINDOW):
            with counting_rows_from(first):
                sequences = Sequences(table, self.options)
                sequences.cut()
            groups = None if sequences.groups is None else sequences.groups.ids
            unpadded = sequences.extract(sequences.whole()) if sequences.padding else table
            # Index 0 stands for the last sequence of the window before.
            held = np.append(is_last_held, is_held_out(unpadded[self.column], groups, self.share))
            # The added sequences of a row repeat its first sequence, so they go to the same split.
            indices = np.arange(len(held))
            is_added = np.isin(indices + first - 1, ledger.added)
            first_of_row = np.maximum.accumulate(np.where(is_added, 0, indices))
            held = held[first_of_row]
            first += len(table)
            is_last_held = held[-1]
            yield sequences, held[1:]

    def only(self, names: Sequence[str]) -> Holdout | None:
        """Without the tokens, rows can only be counted."""
        if not {self.column, *dict(self.options.budgets)} <= set(names):
            return None
        return replace(self, options=self.options.for_lengths(self.column, list(names)))


def choose_split(corpus: Corpus, settings: Settings, saved: Target | None = None) -> Corpus:
    """The rows of the split that `settings` name, if they name one."""
    if settings.holdout is None:
        return corpus
    is_validation = settings.split == VALIDATION
    column = corpus.roles(settings.options).column
    return corpus.then(Holdout(settings.holdout, is_validation, settings.options, column, saved))


def is_held_out(
    tokens: pa.ChunkedArray, groups: NDArray[np.int64] | None, share: float
) -> NDArray[np.bool_]:
    """Which rows go to the validation split. `verify` repeats this, so it must never change."""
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
    """Which rows have anything to pack."""
    lengths = sequences.lengths
    budgets = sequences.budgets
    sizes: Ints = lengths if budgets is None else budgets.beside(lengths).sum(axis=1)
    return sizes > 0


def _keeping(sequences: Sequences, kept: NDArray[np.bool_]) -> pa.Table:
    """All rows, with those emptied that aren't `kept`."""
    is_plain = sequences.table.schema == sequences.roles.pieces and not sequences.padding
    if is_plain and kept.all():  # a huge document is then not copied
        return sequences.table
    budgets = sequences.budgets
    if budgets is not None:
        budgets = budgets._replace(sizes=budgets.sizes * kept[:, None])
    table = sequences.extract(Pieces.whole(sequences.lengths * kept, budgets))
    for name in dict(sequences.options.budgets).keys() - sequences.streams.keys():
        counts = table[name].take(pa.array(np.arange(len(kept)), mask=~kept))
        table = table.set_column(table.schema.get_field_index(name), table.field(name), counts)
    return table


def _read_saved(saved: Target) -> Iterator[pa.Table]:
    [file] = saved.files()
    with reading(file), file.open() as stream:
        for batch in pa.ipc.open_stream(stream):
            yield pa.Table.from_batches([batch])
