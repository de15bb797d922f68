"""The stages that change rows between reading and packing, and the ledger that they keep.

A shard's `Ledger` says where each sequence came from, and has the counts that packing can't see.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.values import with_null_rows
from arrowpack.errors import Arg, InvalidValueError, Placeholder, RowError, failing_rows
from arrowpack.options import Options
from arrowpack.report import BadRow, Report
from arrowpack.sources.base import Batch, Batches, File, Unit
from arrowpack.util.arrays import Ints

_NO_COUNTS = Report(seq_length=1)


class Tally(NamedTuple):
    """What the stages before packing have counted."""

    counts: Report
    placeholders: int
    """Empty sequences that stand for a bad row or for a row of another split."""

    def applied_to(self, report: Report) -> Report:
        """The report of packing the same rows, with these counts and without the placeholders."""
        total = report + replace(self.counts, seq_length=report.seq_length)
        return replace(
            total,
            sequences=total.sequences - self.placeholders,
            sequences_empty=total.sequences_empty - self.placeholders,
            lower_bound=report.lower_bound,
        )


@dataclass
class Ledger:
    """The record that the stages keep of one shard. Numbers count from the corpus's first row."""

    shard_name: str
    first_row: int
    first_sequence: int
    sequences_per_row: int
    max_bad_rows: int
    added: list[int] = field(default_factory=list)
    """The sequences beyond `sequences_per_row` of their row, in ascending order."""
    placeholders: int = 0
    """The sequences that a stage has emptied, besides those of bad rows."""
    _starts: list[int] = field(default_factory=list)
    """The row at which the reading of each file began."""
    _units: list[Unit] = field(default_factory=list)
    """The first unit that was read of each file."""
    _errors: list[RowError] = field(default_factory=list)
    _counts: Report = _NO_COUNTS

    def start_file(self, row: int, unit: Unit) -> None:
        self._starts.append(row)
        self._units.append(unit)

    def _file(self, number: int) -> tuple[File, int]:
        """A file, and what to add to a row of the corpus to get its row in that file."""
        unit = self._units[number]
        return unit.file, unit.file.format.first_row(unit) - self._starts[number]

    def rows_of(self, sequences: Ints) -> Ints:
        """The row that each of these sequences came from."""
        added_so_far = np.searchsorted(self.added, sequences, "right")
        regular_before = sequences - self.first_sequence - added_so_far
        return self.first_row + regular_before // self.sequences_per_row

    def origins(self, sequences: Ints) -> Iterator[tuple[File, slice, Ints]]:
        """For ascending sequences: each file, which of them it has, and their rows there."""
        rows = self.rows_of(sequences)
        cuts = [*np.searchsorted(rows, self._starts).tolist(), len(rows)]
        for index in np.flatnonzero(np.diff(cuts)):
            file, shift = self._file(int(index))
            which = slice(cuts[index], cuts[index + 1])
            yield file, which, rows[which] + shift

    def located(self, error: RowError, *advice: str | Arg) -> InvalidValueError:
        """The error in a row, with its file and its number there."""
        file, error = self._in_file(error)
        return InvalidValueError(f"{file.name}: ", *error.parts, *advice)

    def _in_file(self, error: RowError) -> tuple[File, RowError]:
        file, shift = self._file(bisect_right(self._starts, error.row) - 1)
        return file, error.at(error.row + shift)

    def skip(self, errors: Sequence[RowError], first_row: int) -> None:
        """List bad rows, which are numbered from `first_row`. The caller empties them."""
        self._errors += (error.at(first_row + error.row) for error in errors)
        if len(self._errors) > self.max_bad_rows:
            raise self.located(self._errors[self.max_bad_rows], *over_limit(self.max_bad_rows))

    def count(self, **counts: Any) -> None:
        """Add to fields of the shard's report."""
        self._counts += Report(seq_length=1, **counts)

    def clear_counts(self) -> None:
        self._errors = []
        self._counts = _NO_COUNTS
        self.placeholders = 0

    def tally(self) -> Tally:
        found = map(self._in_file, sorted(self._errors, key=lambda error: error.row))
        bad_rows = [BadRow(file.name, error.row, str(error)) for file, error in found]
        skipped = len(bad_rows) * self.sequences_per_row
        return Tally(replace(self._counts, bad_rows=bad_rows), self.placeholders + skipped)


def over_limit(limit: int) -> tuple[str | Arg, ...]:
    """What follows the error of the first bad row that can't be skipped."""
    if not limit:
        return " To skip such rows, pass ", Arg("max_bad_rows", Placeholder("N")), "."
    return " With it, more rows are bad than ", Arg("max_bad_rows", limit), " allows."


class Stage(ABC):
    """One change to the rows of a corpus. A row that it leaves out becomes an empty row."""

    @property
    def sequences_per_row(self) -> int:
        return 1

    @property
    def adds_sequences(self) -> bool:
        """Whether a row may give more sequences than `sequences_per_row`."""
        return False

    @abstractmethod
    def apply(self, batches: Batches, ledger: Ledger) -> Batches:
        """Change the rows of one shard. A `RowError` has the number of a sequence."""

    def only(self, names: Sequence[str]) -> Stage | None:
        """The stage to use when only these stored columns are read. None if they need no stage."""
        return None


@dataclass(frozen=True)
class SkipInvalid(Stage):
    """Empties the rows of tokens that packing would refuse."""

    options: Options

    def apply(self, batches: Batches, ledger: Ledger) -> Batches:
        first = ledger.first_row
        for table, share, *_ in batches:
            errors = failing_rows(lambda rows: Sequences(rows, self.options), table)
            ledger.skip(errors, first)
            first += len(table)
            emptied = with_null_rows(table, errors)
            if (key := self.options.group_by) is not None:  # so that the group shows its loss
                index = table.schema.get_field_index(key)
                emptied = emptied.set_column(index, table.field(index), table[key])
            yield Batch(emptied, share)
