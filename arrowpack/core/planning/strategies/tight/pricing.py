"""The knapsack that finds the patterns of highest value at given prices.

Prices are integers, so the value of the best pattern is exact and can prove a lower bound.
"""

import numpy as np

from arrowpack.core.planning.strategies.tight.patterns import Patterns
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel, unsigned


def levels_for(sizes: Ints, capacity: int, max_pieces: int) -> int:
    """The table's rows: one per number of items, or only one if `max_pieces` never binds."""
    return 1 if max_pieces >= capacity // sizes[-1] else max_pieces + 1


def best_patterns(
    sizes: Ints, prices: Ints, capacity: int, max_pieces: int, above: int, most: int
) -> tuple[int, Patterns]:
    """The highest value of any pattern, and up to `most` patterns with a value over `above`.

    There is one per size: the best that holds that size. Those differ widely, which the LP needs.
    """
    # An item that is longer than another and has no higher price is never needed.
    highest_below = np.append(np.maximum.accumulate(prices[::-1])[::-1][1:], 0)
    useful = np.flatnonzero(prices > highest_below)
    table = np.zeros((levels_for(sizes, capacity, max_pieces), capacity + 1), np.int64)
    _tabulate(sizes[useful], prices[useful], table)

    values = prices + table[max(len(table) - 2, 0), capacity - sizes]
    firsts = np.flatnonzero((values > above) & (prices > 0))
    firsts = firsts[np.argsort(-values[firsts], kind="stable")[:most]]
    widest = min(max_pieces, capacity // int(sizes[-1]))
    size_indices, widths = np.empty(len(firsts) * widest, np.int64), np.empty_like(firsts)
    _trace(sizes, prices, useful, table, firsts, size_indices, widths)
    return int(table[-1, -1]), Patterns(size_indices[: widths.sum()], widths, np.ones_like(widths))


@kernel
def _tabulate(sizes: Ints, prices: Ints, table: Ints) -> None:
    """`table[k, room]` becomes the highest value of k items in that room."""
    for level in range(min(1, len(table) - 1), len(table)):
        row, before = table[level], table[max(level - 1, 0)]
        for size_index in range(len(sizes) - 1, -1, -1):
            size, price = sizes[size_index], prices[size_index]
            if len(table) == 1 and row[size] >= price:
                continue  # shorter items do as well in its place
            for rest in range(len(row) - size):
                at = unsigned(rest + size)
                row[at] = max(row[at], before[unsigned(rest)] + price)


@kernel
def _trace(
    sizes: Ints,
    prices: Ints,
    useful: Ints,
    table: Ints,
    firsts: Ints,
    size_indices: Ints,
    widths: Ints,
) -> None:
    used = 0
    for pattern in range(len(firsts)):
        start, size_indices[used] = used, firsts[pattern]
        room, level = table.shape[1] - 1 - sizes[firsts[pattern]], max(len(table) - 2, 0)
        used += 1
        place = 0
        while table[level, room] > 0:
            size_index, below = useful[place], max(level - 1, 0)
            rest = room - sizes[size_index]
            if rest >= 0 and table[below, rest] + prices[size_index] == table[level, room]:
                size_indices[used] = size_index
                used += 1
                room, level = rest, below
            else:
                place += 1
        widths[pattern] = used - start
