"""A set of small integers that finds the smallest member at or above a value.

It is a segment tree with 64 children a node. Row 0 has a bit for each value; each bit of a higher
row says whether one word of the row below is non-zero. Four rows cover 2^24 values.
"""

import numpy as np

from arrowpack.util.arrays import Ints
from arrowpack.util.jit import inlined, lowest_bit, unsigned


def empty_tree(largest: int) -> Ints:
    """A tree for the values from 0 to `largest`."""
    rows = -(-largest.bit_length() // 6)
    return np.zeros((rows, (largest >> 6) + 1), np.int64)


@inlined
def contains(tree: Ints, value: int) -> bool:
    return bool(tree[0, unsigned(value >> 6)] >> (value & 63) & 1)


@inlined
def add(tree: Ints, value: int) -> None:
    for row in range(len(tree)):
        tree[row, unsigned(value >> 6)] |= 1 << (value & 63)
        value >>= 6


@inlined
def remove(tree: Ints, value: int) -> None:
    emptied = 1
    for row in range(len(tree)):
        word = tree[row, unsigned(value >> 6)] & ~(emptied << (value & 63))
        tree[row, unsigned(value >> 6)] = word
        emptied = int(word == 0)
        value >>= 6


@inlined
def smallest_from(tree: Ints, value: int) -> int:
    """The smallest member that is `value` or more, or -1."""
    for row in range(len(tree)):
        word = tree[row, unsigned(value >> 6)] & (-1 << (value & 63))
        if word:
            value = (value & ~63) + lowest_bit(word)
            for below in range(row - 1, -1, -1):
                value = (value << 6) + lowest_bit(tree[unsigned(below), unsigned(value)])
            return value
        value = (value >> 6) + 1
    return -1
