"""`plan`, and the registry of strategies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, SupportsIndex, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arrowpack.core.planning.bounds import lower_bound
from arrowpack.core.planning.items import Assignment, Items
from arrowpack.core.planning.strategies.balanced import balanced
from arrowpack.core.planning.strategies.best_fit import best_fit
from arrowpack.core.planning.strategies.first_fit import first_fit_decreasing
from arrowpack.core.planning.strategies.sequential import sequential
from arrowpack.core.planning.strategies.tight.search import tight
from arrowpack.core.planning.strategies.vectors import greedy, search
from arrowpack.core.planning.strategies.vectors.items import Vectors
from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError
from arrowpack.options import MAX_BUDGETS, MAX_SEQ_LENGTH, OPTIONS, Options, Strategy
from arrowpack.report import fill_ratio
from arrowpack.util.arrays import Ints, integers
from arrowpack.util.checks import integer, one_of
from arrowpack.util.declare import with_options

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
_VECTOR_STRATEGIES: dict[str, Callable[[Vectors], Assignment]] = {
    "bfd": greedy.best_fit,
    "ffd": greedy.first_fit,
    "tight": search.tight,
    "sequential": greedy.sequential,
}


@dataclass(frozen=True, eq=False)
class Plan:
    """Which sequences go into which pack. `plan` returns it.

    Pack `p` holds the sequences `order[offsets[p]:offsets[p + 1]]`. `len(plan)` is the number of
    packs.

    Attributes:
        order: The indices of the sequences, pack after pack. Lengths of 0 are left out.
        offsets: Where each pack starts in `order`, and then where the last pack ends.
        efficiency: The share of the packs' capacity that is used, from 0 to 1. With several
            capacities, the share of the fullest one.
    """

    order: Ints
    offsets: Ints
    efficiency: float
    _bound: LazyBound = field(repr=False)

    @cached_property
    def lower_bound(self) -> int:
        """A proven minimum: no packing has fewer packs. A plan that meets it is optimal."""
        return self._bound()

    def __len__(self) -> int:
        return len(self.offsets) - 1


@with_options({name: OPTIONS[name] for name in ("max_sequences", "multiple_of")})
def plan(
    lengths: ArrayLike,
    seq_length: SupportsIndex | Sequence[SupportsIndex],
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

    A pack can have several capacities, such as for source and target tokens:

    >>> packs = plan([[3, 1], [1, 3], [3, 0], [0, 0]], (4, 4))
    >>> packs.order, packs.offsets
    (array([0, 1, 2]), array([0, 2, 3]))

    Args:
        lengths: The length of each sequence. With several capacities, each sequence has a row with
            one size for each capacity.
        seq_length: The most tokens in a pack, or a sequence of several capacities.
        strategy: As in `pack`, but no strategy that splits sequences.
        costs: For `strategy="balanced"`, the cost of each sequence. The largest total cost of a
            pack is made as small as possible. By default, the costs are the lengths.

    Returns:
        A `Plan`.
    """
    if isinstance(seq_length, list | tuple) or np.ndim(cast(Any, seq_length)):
        if costs is not None or multiple_of != 1:
            raise InvalidValueError("costs and multiple_of need one capacity, not several.")
        return _plan_vectors(lengths, seq_length, strategy, max_sequences)
    options = Options.parse(
        cast(SupportsIndex, seq_length),
        strategy,
        {"max_sequences": max_sequences, "multiple_of": multiple_of},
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
    assignment, bound = place(items, options.strategy)
    return Plan(
        assignment.order if kept is None else kept[assignment.order],
        assignment.offsets,
        fill_ratio(int(sizes.sum()), assignment.packs, capacity),
        bound,
    )


def _plan_vectors(given: ArrayLike, limits: Any, strategy: str, max_sequences: int | None) -> Plan:
    one_of("strategy", strategy, list(_VECTOR_STRATEGIES))
    if not 1 <= len(limits) <= MAX_BUDGETS:
        raise InvalidValueError(f"Expected 1 to {MAX_BUDGETS} capacities, not {len(limits)}.")
    capacities = np.array([integer("seq_length", limit, 1, MAX_SEQ_LENGTH) for limit in limits])
    if max_sequences is not None:
        max_sequences = min(integer("max_sequences", max_sequences, 1), MAX_SEQ_LENGTH)
    try:
        table = np.asarray(given)
    except ValueError:  # rows of different lengths
        table = np.empty(1)
    if table.size and table.shape[1:] != capacities.shape:
        raise InvalidValueError(
            f"Expected a row of {len(capacities)} sizes for each item, one for each capacity."
        )
    sizes = integers("lengths", table.ravel()).reshape(-1, len(capacities))
    for column, capacity in zip(sizes.T, capacities.tolist(), strict=True):
        _sizes(column, capacity)  # which checks them
    kept = np.flatnonzero(sizes.any(axis=1))
    items = Vectors.of(sizes[kept].astype(np.int64), capacities, 1, max_sequences)
    assignment, bound = place(items, strategy)
    pairs, packs = zip(sizes.sum(axis=0), capacities, strict=True), assignment.packs
    filled = max(fill_ratio(int(total), packs, int(capacity)) for total, capacity in pairs)
    return Plan(kept[assignment.order], assignment.offsets, filled, bound)


def place(items: Items | Vectors, strategy: str) -> tuple[Assignment, LazyBound]:
    if isinstance(items, Items):
        assignment = STRATEGIES[strategy](items)
        return assignment, _lazy_bound(items, assignment)
    run = _VECTOR_STRATEGIES[strategy] if len(items.sizes) else greedy.sequential
    return run(items), items.lower_bound


def _lazy_bound(items: Items, assignment: Assignment) -> LazyBound:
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
