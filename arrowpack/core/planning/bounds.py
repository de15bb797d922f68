"""Lower bounds on the number of packs, from the histogram of sizes alone.

Each bound gives every size a dual value, such that the values in a pack never exceed some limit.
The total of all values, divided by that limit, is then a lower bound. The arithmetic is in
integers, so rounding can't make a bound wrong.
"""

import numpy as np

from arrowpack.util.arrays import Ints, offsets_of

_STAIRCASES = 10


def lower_bound(sizes: Ints, counts: Ints, capacity: int, max_pieces: int, pieces: int) -> int:
    """`sizes` are distinct and descending. `pieces` is the total number of pieces."""
    bounds = [ceil_div(pieces, max_pieces), _by_threshold(sizes[::-1], counts[::-1], capacity)]
    for k in range(1, _STAIRCASES + 1):
        # Fekete and Schepers: round a size down to whole steps of capacity / (k + 1), and count a
        # step as 1 / k. That finds, say, that no three sizes above a third can share a pack.
        steps, rest = np.divmod((k + 1) * sizes, capacity)
        duals = np.where(rest == 0, k * sizes, steps * capacity)
        bounds.append(ceil_div(int(duals @ counts), k * capacity))
    return max(bounds)


def _by_threshold(sizes: Ints, counts: Ints, capacity: int) -> int:
    """Martello and Toth: sizes below a threshold count as 0, and sizes that leave less room than
    the threshold count as a whole pack. `sizes` are ascending.
    """
    items, tokens = offsets_of(counts), offsets_of(counts * sizes)
    thresholds = np.append(sizes[2 * sizes <= capacity], 1)
    small = np.searchsorted(sizes, thresholds)
    large = np.searchsorted(sizes, capacity - thresholds, "right")
    duals = tokens[large] - tokens[small] + (items[-1] - items[large]) * capacity
    return ceil_div(int(duals.max()), capacity)


def ceil_div(total: int, limit: int) -> int:
    return -(-total // limit)
