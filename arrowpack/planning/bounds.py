"""Floors on the number of packs, from the histogram of sizes alone.

Each gives every size a weight such that no pack can weigh more than some limit. The total weight
over that limit is then a floor. All of it is done in integers, so rounding can't break a proof.
"""

import numpy as np

from arrowpack.jit import Ints, offsets_of

_STAIRCASES = 10


def lower_bound(sizes: Ints, counts: Ints, capacity: int, slots: int, pieces: int) -> int:
    """`sizes` are distinct and fall. `pieces` is how many of them count against `slots`."""
    floors = [ceil_div(pieces, slots), _by_threshold(sizes[::-1], counts[::-1], capacity)]
    for k in range(1, _STAIRCASES + 1):
        # Fekete and Schepers: round a size down to whole steps of capacity / (k + 1), and count a
        # step as 1 / k. That finds, say, that no three sizes above a third can share a pack.
        steps, rest = np.divmod((k + 1) * sizes, capacity)
        weights = np.where(rest == 0, k * sizes, steps * capacity)
        floors.append(ceil_div(int(weights @ counts), k * capacity))
    return max(floors)


def _by_threshold(sizes: Ints, counts: Ints, capacity: int) -> int:
    """Martello and Toth: sizes below a threshold weigh nothing, and those that leave less room
    than it weigh a whole pack. `sizes` rise.
    """
    items, tokens = offsets_of(counts), offsets_of(counts * sizes)
    thresholds = np.append(sizes[2 * sizes <= capacity], 1)
    small = np.searchsorted(sizes, thresholds)
    large = np.searchsorted(sizes, capacity - thresholds, "right")
    weights = tokens[large] - tokens[small] + (items[-1] - items[large]) * capacity
    return ceil_div(int(weights.max()), capacity)


def ceil_div(total: int, limit: int) -> int:
    return -(-total // limit)
