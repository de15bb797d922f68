"""What happens to rows between reading and packing them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.values import with_null_rows
from arrowpack.errors import failing_rows
from arrowpack.jobs.reading.ledger import Ledger
from arrowpack.options import Options
from arrowpack.sources.base import Batch, Batches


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
