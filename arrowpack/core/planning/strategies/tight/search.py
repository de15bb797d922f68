"""The search: best fit, then exact fill, then the LP, each only if a gap is left.

Effort is counted in steps, about a nanosecond each, and never by the clock. So the same input
gives the same packs on a busy machine as on an idle one.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.planning.bounds import lower_bound
from arrowpack.core.planning.items import ONE_PIECE_EACH, Assignment, Items
from arrowpack.core.planning.strategies.best_fit import best_fit_sorted, count_best_fit
from arrowpack.core.planning.strategies.tight.fill import fill
from arrowpack.core.planning.strategies.tight.patterns import NO_PATTERNS, Patterns, assign_items
from arrowpack.core.planning.strategies.tight.relaxation import Relaxation, pricing_steps
from arrowpack.options import NO_LIMIT
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.threads import allow_stop

_FILL_STEPS = 1 << 31
_LP_STEPS = 1 << 33
_QUICK_SHARE = 6  # a sixth of the steps usually finds over nine tenths of the packs saved
_MAX_LP_ROWS = 2500
_MIN_LP_ROUNDS = 100


def tight(items: Items) -> Assignment:
    by_size = items.by_size()
    if not len(by_size.order):
        return best_fit_sorted(items, by_size)
    # Patterns count items, so where those are groups, each counts as the largest group.
    piece_counts = (
        items.piece_counts
        if len(items.piece_counts) and items.max_pieces < items.capacity
        else np.ones(1)
    )
    even = items._replace(
        max_pieces=items.max_pieces // int(piece_counts.max()), piece_counts=ONE_PIECE_EACH
    )
    search = _Search(by_size.sizes, by_size.counts, even.capacity, even.max_pieces, items.quick)
    search.run()

    order, counts, rest = assign_items(search.best, by_size)
    others = best_fit_sorted(even, rest)
    offsets = offsets_of(np.concatenate([counts, np.diff(others.offsets)]))
    order = np.concatenate([order, others.order]) if len(rest.order) else order
    if piece_counts.min() == piece_counts.max():
        return Assignment(order, offsets, by_size, search.bound)
    plain = best_fit_sorted(items, by_size)  # which counts pieces exactly, and may do better for it
    return plain if len(plain.offsets) <= len(offsets) else Assignment(order, offsets, by_size)


class _Search:
    """`best`, plus best fit for the remaining items, makes `packs` packs. `bound` is a minimum."""

    def __init__(
        self, sizes: Ints, counts: Ints, capacity: int, max_pieces: int, quick: bool
    ) -> None:
        self._sizes, self._counts, self._capacity, self._max_pieces = (
            sizes,
            counts,
            capacity,
            max_pieces,
        )
        share = _QUICK_SHARE if quick else 1
        self._fill_steps, self._lp_steps = _FILL_STEPS // share, _LP_STEPS // share
        self.best, self.packs = NO_PATTERNS, int(counts.sum()) + 1
        self.bound = self._bound(counts)

    def run(self) -> None:
        forced = self._forced_packs()
        left = forced.remaining(self._counts)
        self.bound = max(self.bound, forced.packs + self._bound(left))
        filled = self._complete(forced)
        if self.packs > self.bound:
            self._consider(NO_PATTERNS)
        if self.packs > self.bound:
            filled = filled.followed_by(self._complete(forced, evenly=True))
        if self.packs > self.bound:
            self._relax(forced, filled)

    def _bound(self, counts: Ints) -> int:
        return lower_bound(self._sizes, counts, self._capacity, self._max_pieces, int(counts.sum()))

    def _forced_packs(self) -> Patterns:
        """Packs that some optimal packing has: items that fill one, and pairs that fill one."""
        sizes, counts, capacity = self._sizes, self._counts, self._capacity
        alone = Patterns.of([[0]], [counts[0]]) if sizes[0] == capacity else NO_PATTERNS
        if self._max_pieces < max(capacity // sizes[-1], 2):
            return alone  # the proof for pairs swaps one item for many, which may be too many
        long = np.flatnonzero(2 * sizes >= capacity)
        short = np.minimum(np.searchsorted(-sizes, sizes[long] - capacity), len(sizes) - 1)
        times = np.minimum(counts[long], counts[short]) // (1 + (long == short))
        pairs = np.flatnonzero((sizes[long] + sizes[short] == capacity) & (times > 0))
        size_indices = np.stack([long[pairs], short[pairs]], axis=1).ravel()
        return alone.followed_by(Patterns(size_indices, np.full(len(pairs), 2), times[pairs]))

    def _consider(self, patterns: Patterns) -> None:
        left = patterns.remaining(self._counts)
        rest = count_best_fit(
            self._sizes[left > 0], left[left > 0], self._capacity, self._max_pieces
        )
        if patterns.packs + rest < self.packs:
            self.best, self.packs = patterns, patterns.packs + rest

    def _complete(self, fixed: Patterns, evenly: bool = False) -> Patterns:
        """Try `fixed` with exact fill for the rest, and give the patterns of that fill."""
        allow_stop()
        left = fixed.remaining(self._counts)
        filled, steps = fill(
            self._sizes, left, self._capacity, self._max_pieces, self._fill_steps // 2, evenly
        )
        self._fill_steps -= steps
        self._consider(fixed.followed_by(filled))
        return filled

    def _relax(self, fixed: Patterns, start: Patterns) -> None:
        """Dive: solve the LP, fix the packs that it uses most, and solve it for the rest."""
        left = fixed.remaining(self._counts)
        size_indices = np.flatnonzero(left)
        sizes, left = self._sizes[size_indices], left[size_indices]
        shape = sizes, self._capacity, self._max_pieces
        if len(size_indices) > _MAX_LP_ROWS or pricing_steps(*shape) * _MIN_LP_ROUNDS > _LP_STEPS:
            return
        lp = Relaxation(
            *shape,
            start._replace(size_indices=np.searchsorted(size_indices, start.size_indices)),
            self._lp_steps,
        )

        is_first = True
        while self.packs > self.bound and left.any():
            solved = lp.solve(left, self.bound - fixed.packs, self.packs - fixed.packs)
            if solved is None:
                return
            amounts, bound = solved
            if is_first:  # later bounds hold only given the packs that were fixed
                self.bound, is_first = fixed.packs + bound, False
            if fixed.packs + bound >= self.packs:
                return
            made = _make(lp.patterns, _rounded(amounts), left)
            if not made.packs:
                return
            left = made.remaining(left)
            fixed = fixed.followed_by(made._replace(size_indices=size_indices[made.size_indices]))
            self._consider(fixed)
            self._complete(fixed)


def _rounded(amounts: NDArray[np.float64]) -> Ints:
    """Rounded down; or if that leaves nothing, the largest few rounded up."""
    times = (amounts + 1e-6).astype(np.int64)
    if not times.any():
        largest = np.argsort(-amounts, kind="stable")[: 1 + int(amounts.sum()) // 16]
        times[largest[amounts[largest] >= min(amounts.max(), 0.5)]] = 1
    return times


def _make(patterns: Patterns, times: Ints, left: Ints) -> Patterns:
    """Fill these patterns with the items left. A slot takes the longest item that fits."""
    offsets, available = offsets_of(patterns.widths), [*left.tolist(), NO_LIMIT]
    made, repeats, nothing = [], [], len(left)
    for number in np.flatnonzero(times):
        slots = sorted(patterns.size_indices[offsets[number] : offsets[number + 1]].tolist())
        wanted = int(times[number])
        while wanted:
            taken: dict[int, int] = {}
            size_index = 0
            for slot in slots:
                size_index = max(size_index, slot)
                while available[size_index] <= taken.get(size_index, 0):
                    size_index += 1
                taken[size_index] = taken.get(size_index, 0) + 1
            taken.pop(nothing, None)
            if not taken:
                break
            count = min(
                wanted, *(available[size_index] // copies for size_index, copies in taken.items())
            )
            for size_index, copies in taken.items():
                available[size_index] -= count * copies
            made.append([size_index for size_index, copies in taken.items() for _ in range(copies)])
            repeats.append(count)
            wanted -= count
    return Patterns.of(made, repeats)
