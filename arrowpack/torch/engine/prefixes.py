"""Finding the tokens that several sequences start with."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.torch.engine.sequences import CellRuns
from arrowpack.util.arrays import Ints, ranges
from arrowpack.util.jit import kernel


class Places(NamedTuple):
    cells: Ints
    """Each cell's place in the row, or -1."""
    own: Ints
    """For each sequence, the number of tokens that no earlier one starts with."""


def separate_places(cells: int, sequences: CellRuns) -> Places:
    places = np.full(cells, -1)
    places[ranges(sequences.starts, sequences.lengths)] = np.arange(sequences.lengths.sum())
    return Places(places, sequences.lengths)


def shared_places(
    keys: Ints, sequences: CellRuns, separates_twins: Callable[[], bool] = bool
) -> Places:
    """Tokens with equal `keys` are equal. A twin is a copy of a whole sequence."""
    starts, lengths, _ = sequences
    is_twin = np.zeros(len(starts), np.bool_)
    cells, own = _share_prefixes(keys.ravel(), *sequences, is_twin)
    if not own.all():
        _, firsts = np.unique(cells[starts + lengths - 1], return_index=True)
        is_twin = ~np.isin(np.arange(len(starts)), firsts)
    if is_twin.any() and separates_twins():
        cells, own = _share_prefixes(keys.ravel(), *sequences, is_twin)
    return Places(cells, own)


@kernel
def _share_prefixes(
    ids: Ints, starts: Ints, lengths: Ints, first_positions: Ints, is_alone: NDArray[np.bool_]
) -> tuple[Ints, Ints]:
    """Each cell's place in the row, or -1; and each sequence's number of own tokens.

    The row is a radix tree. A token is followed by the next one of the same sequence, and by the
    `branches` that later sequences start there. Each first position has a root, below 0.
    """
    places, own = np.full(len(ids), -1), np.zeros_like(lengths)
    row, continues = np.empty_like(ids), np.zeros(len(ids) + 1, np.bool_)
    branches = {(len(ids), 0): 0}  # a place past the end, from which numba infers the types
    size, lowest = 0, first_positions.min()
    for number, start in enumerate(starts):
        cell, stop, last = start, start + lengths[number], lowest - first_positions[number] - 1
        while cell < stop and not is_alone[number]:
            if last >= 0 and continues[last + 1] and row[last + 1] == ids[cell]:
                last += 1
            elif (last, ids[cell]) in branches:
                last = branches[last, ids[cell]]
            else:
                branches[last, ids[cell]] = size
                break
            places[cell] = last
            cell += 1
        own[number] = stop - cell
        for at in range(cell, stop):
            places[at], row[size], continues[size] = size, ids[at], at > cell
            size += 1
    return places, own
