"""What happens to rows between reading and packing them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from arrowpack.formats.base import Batches
from arrowpack.report import Report


@dataclass
class Tally:
    """What stages count, and packing can't see."""

    special_rows: int = 0
    """Rows of text that held the string of a special token. The training split counts them all."""
    other_rows: int = 0
    """Rows of the other split, which packing sees as empty."""

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.special_rows + other.special_rows, self.other_rows + other.other_rows)

    def applied_to(self, report: Report) -> Report:
        return replace(
            report,
            sequences=report.sequences - self.other_rows,
            sequences_empty=report.sequences_empty - self.other_rows,
            sequences_with_special_tokens=self.special_rows,
        )


class Stage(Protocol):
    @property
    def sequences_per_row(self) -> int: ...

    def apply(self, batches: Batches, first_row: int, shard_name: str, tally: Tally) -> Batches:
        """Change the rows of one shard. A `RowError` has a row number of the output."""

    def only(self, names: Sequence[str]) -> Stage | None:
        """The stage for reading only these stored columns, if they need it."""
