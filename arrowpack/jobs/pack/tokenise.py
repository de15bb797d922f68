"""The stage that tokenises a job's rows as they are read."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import as_arrow, as_numpy, lengths_of, list_array
from arrowpack.core.columns.sequences import Sequences
from arrowpack.errors import Arg, InvalidValueError, RowError, counting_rows_from, naming
from arrowpack.jobs.pack.text_settings import CUTS_ONLY_TEXT
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.ledger import Ledger
from arrowpack.jobs.reading.stages import Stage
from arrowpack.options import Options
from arrowpack.sources.base import Batch, Batches
from arrowpack.storage.settings import Settings
from arrowpack.text.encoder import Bounds, Encoder
from arrowpack.text.length_limit import too_long
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.plain import PlainText
from arrowpack.text.tokenised import RowFacts, Tokenised
from arrowpack.util.arrays import offsets_of, ranges


@dataclass(frozen=True)
class Tokenise(Stage):
    """Turns rows of text into sequences of token ids."""

    encoder: Encoder
    options: Options | None = None
    """How the sequences will be packed."""
    cuts_only_text: bool = False
    """Whether a row that doesn't fit a pack is bad, unless it is plain text and can be split."""

    @property
    def sequences_per_row(self) -> int:
        return self.encoder.row_format.sequences_per_row

    @property
    def adds_sequences(self) -> bool:
        text = self.encoder.options
        has_chats = self.encoder.row_format.mask is not None and self.sequences_per_row == 1
        return has_chats and text.reasoning != "drop" and text.train_on != "all"

    def apply(self, batches: Batches, ledger: Ledger) -> Batches:
        row_format = self.encoder.row_format
        options = self.options
        first_row = ledger.first_row
        first_sequence = ledger.first_sequence
        for kept, share, records, _ in batches:
            found = self.encoder.encode(records, kept, first_row)
            if options and self.cuts_only_text:
                found = found.with_errors(_long_rows(found, options))
            ledger.skip(found.errors, first_row)
            self._count(found.good_rows, ledger)
            if self.adds_sequences:
                added = first_sequence + 1 + np.flatnonzero(np.diff(found.rows) == 0)
                ledger.added += added.tolist()
            table = found.table
            if row_format.mask and options and options.keep_last and options.truncates:
                with counting_rows_from(first_sequence):
                    table = _with_kept_ends_masked(table, row_format, options)
            first_row += len(kept)
            first_sequence += len(table)
            yield Batch(table, share)

    def _count(self, rows: list[RowFacts], ledger: Ledger) -> None:
        counts = Counter(row.row_format for row in rows)
        names = [row_format.name for row_format in self.encoder.reader.formats]
        ledger.count(
            row_formats={name: counts[name] for name in names},
            columns_unread=self.encoder.reader.unread,
            eos_token=self.encoder.eos_token if any(row.got_eos for row in rows) else None,
            sequences_with_special_tokens=sum(row.has_special for row in rows),
            notes=Counter(note for row in rows for note in row.notes),
        )


def tokenised(rows: Corpus, encoder: Encoder, settings: Settings | None = None) -> Corpus:
    """The corpus with the stage that tokenises. Without `settings`, no row is too long."""
    stage = Tokenise(replace(encoder, bounds=Bounds(may_spill=True)))
    if settings is not None:
        options = settings.options
        cuts_only_text = CUTS_ONLY_TEXT in (settings.text or ())
        refuses = cuts_only_text or options.overflow == "error"
        max_tokens = options.max_piece_length if refuses else None
        bounds = Bounds(max_tokens, splits_text=options.overflow == "split", may_spill=True)
        stage = Tokenise(replace(encoder, bounds=bounds), options, cuts_only_text)
    with naming(rows.files[0].name):
        return rows.then(stage, encoder.schema(rows.schema))


def _long_rows(found: Tokenised, options: Options) -> list[RowError]:
    """An error for each row that doesn't fit a pack, and that can't be split."""
    sizes = options.aligned(lengths_of("input_ids", found.table["input_ids"]))
    needed = np.zeros(len(found.facts), np.int64)
    if options.group_by is None:
        np.maximum.at(needed, found.rows, sizes)
    else:  # the sequences of a row share one pack
        np.add.at(needed, found.rows, sizes)
    errors = []
    for row in np.flatnonzero(needed > options.max_piece_length).tolist():
        if options.overflow == "split" and found.facts[row].row_format == PlainText.name:
            continue
        cause = too_long(f"{needed[row]:,}", options.max_piece_length)
        errors.append(RowError("Can't pack", row, ". ", *cause))
    return errors


def _with_kept_ends_masked(table: pa.Table, row_format: RowFormat, options: Options) -> pa.Table:
    """Mask the ends that `keep_last` keeps of truncated sequences.

    The text before them is gone, so they would teach the model to stop in mid-sentence.
    """
    if options.group_by not in (None, row_format.group_by):
        raise InvalidValueError(
            *(Arg("keep_last"), " can't be used with ", Arg("group_by"), " on text that has a "),
            "loss mask. Leave one of the two out.",
        )
    mask = row_format.mask
    sequences = Sequences(table, options)
    pieces = sequences.cut()
    truncated = pieces.take(np.flatnonzero(pieces.lengths < sequences.lengths[pieces.rows]))
    offsets = offsets_of(sequences.lengths)
    tails = np.minimum(truncated.lengths, options.keep_last)
    values = as_numpy(table[mask].combine_chunks().flatten()).copy()
    values[ranges(offsets[truncated.rows + 1] - tails, tails)] = 0
    index = table.schema.get_field_index(mask)
    masked = list_array(table[mask].type, offsets, as_arrow(values))
    return table.set_column(index, table.field(index), masked)
