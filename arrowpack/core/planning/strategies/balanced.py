"""`balanced`: the fewest packs that are a multiple of a number, with costs as even as possible.

The start is the costliest item into the cheapest pack that fits. If that doesn't place all items,
it is best fit or `tight`. Then the costliest pack exchanges items with others while that helps.
Effort is counted in steps, never by the clock.
"""

from __future__ import annotations

import heapq

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.planning.bounds import ceil_div, lower_bound
from arrowpack.core.planning.items import Assignment, Items, SortedItems
from arrowpack.core.planning.strategies.best_fit import best_fit_sorted
from arrowpack.core.planning.strategies.exchange import even_out
from arrowpack.core.planning.strategies.tight.search import tight
from arrowpack.errors import Arg, InvalidValueError
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.jit import kernel

_MAX_PACKS_TRIED = 256  # for one item, which keeps the start fast where packs are many


def balanced(items: Items) -> Assignment:
    by_size, count = items.by_size(), len(items.sizes)
    if not count:
        return best_fit_sorted(items, by_size)
    costs = items.sizes.astype(np.float64) if items.costs is None else items.costs
    pieces = items.piece_counts if len(items.piece_counts) else np.ones(count, np.int64)
    limits = items.capacity, items.max_pieces

    def rounded(packs: int) -> int:
        packs = ceil_div(packs, items.multiple_of) * items.multiple_of
        if packs > count:
            raise InvalidValueError(
                Arg("multiple_of", items.multiple_of),
                f" needs {packs:,} packs here, but there are only {count:,} sequences or groups, "
                "and no pack may be empty. Pack more rows at a time, or choose a lower number.",
            )
        return packs

    def spread(packs: int) -> Ints | None:
        pack_of, order = np.empty(count, np.int64), np.argsort(-costs, kind="stable")
        loads = np.zeros((2, packs), np.int64)
        return (
            pack_of if _spread(order, items.sizes, pieces, costs, *limits, loads, pack_of) else None
        )

    packs = bound = rounded(lower_bound(*by_size[1:], *limits, int(pieces.sum())))
    if (pack_of := spread(packs)) is None:
        dense = best_fit_sorted(items, by_size)
        if dense.packs > packs:
            dense = tight(items)
        packs, bound = rounded(dense.packs), max(bound, rounded(dense.bound))
        if (pack_of := spread(packs)) is None:
            pack_of = np.empty(count, np.int64)
            pack_of[dense.order] = np.repeat(np.arange(dense.packs), np.diff(dense.offsets))
    _fill_empty_packs(pack_of, packs, costs)
    even_out(pack_of, packs, items.sizes, pieces, costs, limits)
    return _longest_first(pack_of, by_size)._replace(bound=bound)


@kernel
def _spread(
    order: Ints,
    sizes: Ints,
    pieces: Ints,
    costs: NDArray[np.float64],
    capacity: int,
    max_pieces: int,
    loads: Ints,  # the size and the pieces of each pack
    pack_of: Ints,
) -> bool:
    """Put each item in the cheapest pack that fits. Returns whether all items were placed."""
    heap = [(0.0, pack) for pack in range(loads.shape[1])]
    full = heap[:0]
    for item in order:
        cost, pack = heapq.heappop(heap)
        while loads[0, pack] + sizes[item] > capacity or loads[1, pack] + pieces[item] > max_pieces:
            if not heap or len(full) == _MAX_PACKS_TRIED:
                return False
            full.append((cost, pack))
            cost, pack = heapq.heappop(heap)
        pack_of[item] = pack
        loads[0, pack] += sizes[item]
        loads[1, pack] += pieces[item]
        heapq.heappush(heap, (cost + costs[item], pack))
        while full:
            heapq.heappush(heap, full.pop())
    return True


def _fill_empty_packs(pack_of: Ints, packs: int, costs: NDArray[np.float64]) -> None:
    """Each gets one of the costliest items that aren't the costliest of their own pack."""
    empty = np.flatnonzero(np.bincount(pack_of, minlength=packs) == 0)
    if len(empty):
        order = np.argsort(-costs, kind="stable")
        spare = np.delete(order, np.unique(pack_of[order], return_index=True)[1])
        pack_of[spare[: len(empty)]] = empty


def _longest_first(pack_of: Ints, by_size: SortedItems) -> Assignment:
    """In the order that best fit gives, which `unpack` relies on to join split sequences."""
    packs = pack_of[by_size.order]
    firsts = np.unique(packs, return_index=True)[1]
    order = by_size.order[np.argsort(firsts[packs], kind="stable")]
    return Assignment(order, offsets_of(np.bincount(packs)[np.argsort(firsts)]), by_size)
