"""`plan`, and the registry of strategies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError
from arrowpack.options import Options, Strategy
from arrowpack.planning.bounds import lower_bound
from arrowpack.planning.items import Assignment, Items
from arrowpack.planning.strategies.balanced import balanced
from arrowpack.planning.strategies.best_fit import best_fit
from arrowpack.planning.strategies.first_fit import first_fit_decreasing
from arrowpack.planning.strategies.sequential import sequential
from arrowpack.planning.strategies.tight.search import tight
from arrowpack.report import fill_ratio
from arrowpack.util.arrays import Ints
from arrowpack.util.checks import integers

LazyBound = Callable[[], int]
"""Computes a lower bound on request. For few items, that takes as long as the plan itself."""

STRATEGIES: dict[str, Callable[[Items], Assignment]] = {
    "bfd": best_fit,
    "ffd": first_fit_decreasing,
    "tight": tight,
    "balanced": balanced,
    "sequential": sequential,
    "wrapped": sequential,  # of pieces that were cut to end where packs do
}


@dataclass(frozen=True, eq=False)
class Plan:
    """Pack `p` holds the inputs `order[offsets[p]:offsets[p + 1]]`. `len(plan)` counts packs."""

    order: Ints
    offsets: Ints
    efficiency: float
    """The share of the packs' capacity that is used, from 0 to 1."""
    _bound: LazyBound = field(repr=False)

    @cached_property
    def lower_bound(self) -> int:
        """No packing of these lengths has fewer packs. A plan that meets it is optimal."""
        return self._bound()

    def __len__(self) -> int:
        return len(self.offsets) - 1


def plan(
    lengths: ArrayLike,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    max_sequences: int | None = None,
    multiple_of: int = 1,
    costs: ArrayLike | None = None,
) -> Plan:
    """Assign whole sequences to packs, from their lengths alone. Lengths of 0 are left out.

    >>> packs = plan([2, 5, 0, 3, 4], seq_length=7)
    >>> packs.order, packs.offsets, packs.efficiency
    (array([1, 0, 4, 3]), array([0, 2, 4]), 1.0)

    `strategy="balanced"` makes the number of packs a multiple of `multiple_of`, and the largest sum
    of `costs` in a pack as small as it can. The costs default to the lengths.
    """
    options = Options.parse(
        seq_length, strategy, {"max_sequences": max_sequences, "multiple_of": multiple_of}
    )
    if options.strategy == "wrapped":
        raise InvalidValueError(
            "plan places whole sequences, but strategy='wrapped' cuts them. "
            "Use arrowpack.pack, or strategy='sequential'."
        )
    capacity = options.seq_length
    sizes, kept = _sizes(lengths, capacity)
    items = Items(sizes, capacity, options.max_pieces, multiple_of=options.multiple_of)
    if costs is not None:
        if options.strategy != "balanced":
            raise InvalidValueError(f"costs needs strategy='balanced', not {strategy!r}.")
        values = _costs(costs, len(np.asarray(lengths)))
        items = items._replace(costs=values if kept is None else values[kept])
    assignment = STRATEGIES[options.strategy](items)
    return Plan(
        assignment.order if kept is None else kept[assignment.order],
        assignment.offsets,
        fill_ratio(int(sizes.sum()), len(assignment.offsets) - 1, capacity),
        lazy_bound(items, assignment),
    )


def lazy_bound(items: Items, assignment: Assignment) -> LazyBound:
    if assignment.by_size is None:
        counts = np.bincount(items.sizes)
        sizes = np.flatnonzero(counts)[::-1]
        counts = counts[sizes]
    else:
        _, sizes, counts = assignment.by_size
    pieces = int(items.piece_counts.sum()) or len(items.sizes)
    return partial(
        _best_bound, assignment.bound, sizes, counts, items.capacity, items.max_pieces, pieces
    )


def _best_bound(proven: int, sizes: Ints, counts: Ints, *limits: int) -> int:
    return max(proven, lower_bound(sizes, counts, *limits))


def _costs(costs: ArrayLike, count: int) -> NDArray[np.float64]:
    try:
        values = np.require(np.asarray(costs), np.float64, ["C", "W", "A"])
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"costs must be numbers: {error}.") from None
    if values.shape != (count,):
        raise InvalidValueError(f"Expected {count} costs, but found the shape {values.shape}.")
    if (wrong := ~(np.isfinite(values) & (values >= 0))).any():
        row = int(wrong.argmax())
        raise RowError("The cost of", row, f" is {values[row]}. Costs must be finite, from 0 up.")
    return values


def _sizes(lengths: ArrayLike, seq_length: int) -> tuple[Ints, Ints | None]:
    """The lengths above 0, and their indices if some lengths are 0."""
    given = integers("lengths", lengths)
    shortest, longest = (int(given.min()), int(given.max())) if given.size else (1, 1)
    if shortest < 0:
        row = int(np.argmax(given < 0))
        raise RowError("The length of", row, f" is {given[row]}. Lengths can't be negative.")
    if longest > seq_length:
        row = int(np.argmax(given > seq_length))
        raise RowError(
            "The length of",
            row,
            f" is {given[row]}, above seq_length={seq_length}. plan places whole sequences: cut "
            "the lengths first, or use arrowpack.pack, which has overflow= for this.",
        )
    sizes = np.require(given, np.int64, ["C", "W", "A"])
    if shortest > 0:
        return sizes, None
    kept = np.flatnonzero(sizes)
    return sizes[kept], kept
