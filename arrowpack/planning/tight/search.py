"""The search: best fit, then exact fill, then the LP, each only if a gap is left.

Effort is counted in steps, about a nanosecond each, and never by the clock. So the same input
gives the same packs on a busy machine as on an idle one.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from arrowpack.jit import Ints, offsets_of
from arrowpack.options import ALL
from arrowpack.planning.best_fit import best_fit_sorted, count_best_fit
from arrowpack.planning.bounds import lower_bound
from arrowpack.planning.items import ONE_EACH, Assignment, Items
from arrowpack.planning.tight.fill import fill
from arrowpack.planning.tight.patterns import NO_PATTERNS, Patterns, deal
from arrowpack.planning.tight.relaxation import Relaxation, pricing_steps

_FILL_STEPS = 1 << 31
_LP_STEPS = 1 << 33
_MOST_LP_ROWS = 2500
_LEAST_LP_ROUNDS = 100


def tight(items: Items) -> Assignment:
    queue = items.by_size()
    if not len(queue.order):
        return best_fit_sorted(items, queue)
    # Patterns count items, so where those are groups, each is taken to be as large as the largest.
    weights = items.weights if len(items.weights) and items.slots < items.capacity else np.ones(1)
    even = items._replace(slots=items.slots // int(weights.max()), weights=ONE_EACH)
    search = _Search(queue.sizes, queue.counts, even.capacity, even.slots)
    search.run()

    order, counts, rest = deal(search.best, queue)
    others = best_fit_sorted(even, rest)
    offsets = offsets_of(np.concatenate([counts, np.diff(others.offsets)]))
    order = np.concatenate([order, others.order]) if len(rest.order) else order
    if weights.min() == weights.max():
        return Assignment(order, offsets, queue, search.floor)
    plain = best_fit_sorted(items, queue)  # which counts pieces exactly, and may do better for it
    return plain if len(plain.offsets) <= len(offsets) else Assignment(order, offsets, queue)


class _Search:
    """`best` and then best fit on what it leaves make `packs` packs; none make under `floor`."""

    def __init__(self, sizes: Ints, counts: Ints, capacity: int, slots: int) -> None:
        self._sizes, self._counts, self._capacity, self._slots = sizes, counts, capacity, slots
        self._fill_steps = _FILL_STEPS
        self.best, self.packs = NO_PATTERNS, int(counts.sum()) + 1
        self.floor = self._bound(counts)

    def run(self) -> None:
        sure = self._sure_packs()
        left = sure.leave(self._counts)
        self.floor = max(self.floor, sure.packs + self._bound(left))
        filled = self._complete(sure)
        if self.packs > self.floor:
            self._consider(NO_PATTERNS)
        if self.packs > self.floor:
            filled = filled.then(self._complete(sure, evenly=True))
        if self.packs > self.floor:
            self._relax(sure, filled)

    def _bound(self, counts: Ints) -> int:
        return lower_bound(self._sizes, counts, self._capacity, self._slots, int(counts.sum()))

    def _sure_packs(self) -> Patterns:
        """Packs that some optimal packing has: items that fill one, and pairs that fill one."""
        sizes, counts, capacity = self._sizes, self._counts, self._capacity
        alone = Patterns.of([[0]], [counts[0]]) if sizes[0] == capacity else NO_PATTERNS
        if self._slots < max(capacity // sizes[-1], 2):
            return alone  # the proof for pairs swaps one item for many, which needs free slots
        long = np.flatnonzero(2 * sizes >= capacity)
        short = np.minimum(np.searchsorted(-sizes, sizes[long] - capacity), len(sizes) - 1)
        times = np.minimum(counts[long], counts[short]) // (1 + (long == short))
        pairs = np.flatnonzero((sizes[long] + sizes[short] == capacity) & (times > 0))
        kinds = np.stack([long[pairs], short[pairs]], axis=1).ravel()
        return alone.then(Patterns(kinds, np.full(len(pairs), 2), times[pairs]))

    def _consider(self, patterns: Patterns) -> None:
        left = patterns.leave(self._counts)
        rest = count_best_fit(self._sizes[left > 0], left[left > 0], self._capacity, self._slots)
        if patterns.packs + rest < self.packs:
            self.best, self.packs = patterns, patterns.packs + rest

    def _complete(self, fixed: Patterns, evenly: bool = False) -> Patterns:
        """Try `fixed` with exact fill for the rest, and give the patterns of that fill."""
        left = fixed.leave(self._counts)
        filled, steps = fill(
            self._sizes, left, self._capacity, self._slots, self._fill_steps // 2, evenly
        )
        self._fill_steps -= steps
        self._consider(fixed.then(filled))
        return filled

    def _relax(self, fixed: Patterns, start: Patterns) -> None:
        """Dive: solve the LP, fix the packs that it is surest of, and solve it for the rest."""
        left = fixed.leave(self._counts)
        kinds = np.flatnonzero(left)
        sizes, left = self._sizes[kinds], left[kinds]
        shape = sizes, self._capacity, self._slots
        if len(kinds) > _MOST_LP_ROWS or pricing_steps(*shape) * _LEAST_LP_ROUNDS > _LP_STEPS:
            return
        lp = Relaxation(
            *shape, start._replace(kinds=np.searchsorted(kinds, start.kinds)), _LP_STEPS
        )

        is_first = True
        while self.packs > self.floor and left.any():
            solved = lp.solve(left, self.floor - fixed.packs, self.packs - fixed.packs)
            if solved is None:
                return
            amounts, floor = solved
            if is_first:  # later floors hold only given the packs that were fixed
                self.floor, is_first = fixed.packs + floor, False
            if fixed.packs + floor >= self.packs:
                return
            made = _make(lp.patterns, _rounded(amounts), left)
            if not made.packs:
                return
            left = made.leave(left)
            fixed = fixed.then(made._replace(kinds=kinds[made.kinds]))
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
    """Packs after these patterns from the items left. A slot takes the longest item that fits."""
    offsets, stock = offsets_of(patterns.widths), [*left.tolist(), ALL]
    made, repeats, nothing = [], [], len(left)
    for number in np.flatnonzero(times):
        slots = sorted(patterns.kinds[offsets[number] : offsets[number + 1]].tolist())
        wanted = int(times[number])
        while wanted:
            taken: dict[int, int] = {}
            kind = 0
            for slot in slots:
                kind = max(kind, slot)
                while stock[kind] <= taken.get(kind, 0):
                    kind += 1
                taken[kind] = taken.get(kind, 0) + 1
            taken.pop(nothing, None)
            if not taken:
                break
            count = min(wanted, *(stock[kind] // copies for kind, copies in taken.items()))
            for kind, copies in taken.items():
                stock[kind] -= count * copies
            made.append([kind for kind, copies in taken.items() for _ in range(copies)])
            repeats.append(count)
            wanted -= count
    return Patterns.of(made, repeats)
