"""The knapsack that finds the patterns worth most at given prices.

Prices are integers, so the worth of the best pattern is exact and can carry a proof.
"""

import numpy as np

from arrowpack.jit import Ints, kernel, unsigned
from arrowpack.planning.tight.patterns import Patterns


def levels_for(sizes: Ints, capacity: int, slots: int) -> int:
    """The rows of the table: one for each number of items, or one in all if `slots` never binds."""
    return 1 if slots >= capacity // sizes[-1] else slots + 1


def best_patterns(
    sizes: Ints, prices: Ints, capacity: int, slots: int, above: int, most: int
) -> tuple[int, Patterns]:
    """The greatest worth of any pattern, and up to `most` patterns that are worth over `above`.

    There is one for each kind: the best that holds it. Those differ widely, which the LP needs.
    """
    # An item that is longer than another and no dearer is never needed to fill up a pattern.
    dearest_below = np.append(np.maximum.accumulate(prices[::-1])[::-1][1:], 0)
    useful = np.flatnonzero(prices > dearest_below)
    table = np.zeros((levels_for(sizes, capacity, slots), capacity + 1), np.int64)
    _tabulate(sizes[useful], prices[useful], table)

    worth = prices + table[max(len(table) - 2, 0), capacity - sizes]
    firsts = np.flatnonzero((worth > above) & (prices > 0))
    firsts = firsts[np.argsort(-worth[firsts], kind="stable")[:most]]
    widest = min(slots, capacity // int(sizes[-1]))
    kinds, widths = np.empty(len(firsts) * widest, np.int64), np.empty_like(firsts)
    _trace(sizes, prices, useful, table, firsts, kinds, widths)
    return int(table[-1, -1]), Patterns(kinds[: widths.sum()], widths, np.ones_like(widths))


@kernel
def _tabulate(sizes: Ints, prices: Ints, table: Ints) -> None:
    """`table[k, room]` becomes the most that k items in that room are worth."""
    for level in range(min(1, len(table) - 1), len(table)):
        row, before = table[level], table[max(level - 1, 0)]
        for kind in range(len(sizes) - 1, -1, -1):
            size, price = sizes[kind], prices[kind]
            if len(table) == 1 and row[size] >= price:
                continue  # shorter items do as well in its place
            for rest in range(len(row) - size):
                at = unsigned(rest + size)
                row[at] = max(row[at], before[unsigned(rest)] + price)


@kernel
def _trace(
    sizes: Ints, prices: Ints, useful: Ints, table: Ints, firsts: Ints, kinds: Ints, widths: Ints
) -> None:
    used = 0
    for pattern in range(len(firsts)):
        start, kinds[used] = used, firsts[pattern]
        room, level = table.shape[1] - 1 - sizes[firsts[pattern]], max(len(table) - 2, 0)
        used += 1
        place = 0
        while table[level, room] > 0:
            kind, below = useful[place], max(level - 1, 0)
            rest = room - sizes[kind]
            if rest >= 0 and table[below, rest] + prices[kind] == table[level, room]:
                kinds[used] = kind
                used += 1
                room, level = rest, below
            else:
                place += 1
        widths[pattern] = used - start
