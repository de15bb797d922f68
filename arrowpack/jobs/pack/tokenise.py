"""The stage that tokenises a job's rows as they are read."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arrowpack.columns.index import as_arrow, as_numpy, list_array
from arrowpack.columns.sequences import Sequences
from arrowpack.errors import Arg, InvalidValueError, counting_rows_from
from arrowpack.formats.base import Batch, Batches
from arrowpack.jobs.reading.ledger import Ledger
from arrowpack.jobs.reading.stage import Stage
from arrowpack.notes import note
from arrowpack.options import Options
from arrowpack.text.encoder import ENDED, SPECIAL, Encoder
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.reader import FORMAT
from arrowpack.util.arrays import offsets_of, ranges


@dataclass(frozen=True)
class Tokenise(Stage):
    encoder: Encoder
    options: Options | None = None
    """How the sequences will be packed."""

    @property
    def sequences_per_row(self) -> int:
        return self.encoder.row_format.sequences_per_row

    @property
    def adds_sequences(self) -> bool:
        return self.encoder.options.reasoning == "split"

    def apply(self, batches: Batches, ledger: Ledger) -> Batches:
        row_format, options = self.encoder.row_format, self.options
        first_row, first_sequence = ledger.first_row, ledger.first_sequence
        for kept, share, records, _ in batches:
            table, rows, notes, errors = self.encoder.encode(records, kept, first_row)
            ledger.skip(errors, first_row)
            self._count(notes, ledger)
            if self.adds_sequences:
                ledger.added += (first_sequence + 1 + np.flatnonzero(np.diff(rows) == 0)).tolist()
            if row_format.mask and options and options.keep_last and options.truncates:
                with counting_rows_from(first_sequence):
                    table = _with_kept_ends_masked(table, row_format, options)
            first_row, first_sequence = first_row + len(kept), first_sequence + len(table)
            yield Batch(table, share)

    def _count(self, notes: Counter[str], ledger: Ledger) -> None:
        names = [one.name for one in self.encoder.reader.formats]
        ledger.count(
            row_formats={name: notes.pop(note(FORMAT, name), 0) for name in names},
            columns_unread=self.encoder.reader.unread,
            eos_token=self.encoder.eos_token if notes.pop(ENDED, 0) else None,
            sequences_with_special_tokens=notes.pop(SPECIAL, 0),
            notes=notes,
        )


def _with_kept_ends_masked(table: pa.Table, row_format: RowFormat, options: Options) -> pa.Table:
    """Mask the ends that `keep_last` keeps of truncated sequences.

    The text before them is gone, so they would teach the model to stop in mid-sentence.
    """
    if options.group_by not in (None, row_format.group_by):
        raise InvalidValueError(
            *(Arg("keep_last"), " can't be used with ", Arg("group_by"), " on text that has a "),
            "loss mask. Leave one of the two out.",
        )
    sequences, mask = Sequences(table, options), row_format.mask
    pieces = sequences.cut()
    truncated = pieces.take(np.flatnonzero(pieces.lengths < sequences.lengths[pieces.rows]))
    offsets, tails = offsets_of(sequences.lengths), np.minimum(truncated.lengths, options.keep_last)
    values = as_numpy(table[mask].combine_chunks().flatten()).copy()
    values[ranges(offsets[truncated.rows + 1] - tails, tails)] = 0
    at = table.schema.get_field_index(mask)
    return table.set_column(
        at, table.field(at), list_array(table[mask].type, offsets, as_arrow(values))
    )
