"""`Tokenised`: what the encoder makes of a batch of rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.errors import Arg, RowError
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.empty_prompts import require_prompts
from arrowpack.util.arrays import Ints


class RowFacts(NamedTuple):
    """What the report counts of one row."""

    row_format: str | None = None
    got_eos: bool = False
    has_special: bool = False
    """Whether a string in its text became a special token."""
    notes: Sequence[str] = ()
    """Keys of `Report.notes`."""


@dataclass
class RowCounts:
    """What the batches of one input add up to."""

    row_formats: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)

    def add(self, rows: Iterable[RowFacts]) -> None:
        for row in rows:
            if row.row_format is not None:
                self.row_formats[row.row_format] += 1
            if row.notes:
                self.notes.update(row.notes)

    def check(self) -> None:
        """Raise for what is wrong with the rows as a whole."""
        require_prompts(self.row_formats, self.notes)


def bad_row(row: int, *cause: str | Arg) -> RowError:
    return RowError("Can't tokenise", row, ". ", *cause)


@dataclass(frozen=True)
class Tokenised:
    table: pa.Table
    row_format: RowFormat
    rows: Ints
    """For each sequence, the row that it is from."""
    facts: Sequence[RowFacts]
    errors: Sequence[RowError] = ()
    """Of the bad rows, in order. Their sequences are empty."""

    @property
    def good_rows(self) -> list[RowFacts]:
        bad = {error.row for error in self.errors}
        return [facts for row, facts in enumerate(self.facts) if row not in bad]

    def with_errors(self, errors: Sequence[RowError]) -> Tokenised:
        """Make more rows bad. Each keeps the usual number of sequences, which are null."""
        if not errors:
            return self
        is_bad = np.isin(self.rows, [error.row for error in errors])
        place_in_row = np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows)
        kept = np.flatnonzero(~is_bad | (place_in_row < self.row_format.sequences_per_row))
        table = self.table.take(kept)
        for name in filter(None, ["input_ids", self.row_format.mask]):
            column = self.table[name].take(pa.array(kept, mask=is_bad[kept]))
            table = table.set_column(table.schema.get_field_index(name), name, column)
        errors = sorted([*self.errors, *errors], key=lambda error: error.row)
        return replace(self, table=table, rows=self.rows[kept], errors=errors)

    def with_sequence(self, row: int, columns: Mapping[str, pa.Array]) -> Tokenised:
        """Replace the token columns of a row that has one sequence, without copying them."""
        table = self.table
        at = int(np.searchsorted(self.rows, row))
        for name, column in columns.items():
            chunks = [*table[name][:at].chunks, column, *table[name][at + 1 :].chunks]
            index = table.schema.get_field_index(name)
            table = table.set_column(index, name, pa.chunked_array(chunks))
        return replace(self, table=table)
