"""The layout of a batch: its distinct real tokens in one row.

A sequence that starts like an earlier one adds only the rest, its *own* tokens. Its *path* is the
places of all its tokens in the row:

    batch   a b c d .        row     a b c d e f g
            a b e . .        paths   0 1 2 3 | 0 1 4 | 0 1 4 5 6
            a b e f g        own     4, 1, 2
"""

from __future__ import annotations

from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from arrowpack.util.arrays import Ints, offsets_of, ranges
from arrowpack.util.jit import kernel


class Sequences(NamedTuple):
    """Runs of cells in the flattened batch. None is empty, and positions rise by one in each."""

    starts: Ints
    lengths: Ints
    first_positions: Ints


class Group(NamedTuple):
    """Adjacent sequences of one shape, which attention takes as a batch."""

    size: int
    own: int
    length: int


class Layout:
    """Not a tuple or a dataclass: FSDP and accelerate would rebuild those for each layer."""

    def __init__(self, ids: Ints, sequences: Sequences, share: bool, device: torch.device) -> None:
        starts, lengths, first_positions = sequences
        self.shape, self.device = ids.shape, device
        if share:
            cells, own = _share_prefixes(ids.ravel(), starts, lengths, first_positions)
        else:
            cells, own = np.full(ids.size, -1), lengths
            cells[ranges(starts, lengths)] = np.arange(lengths.sum())
        self.size = int(own.sum())
        self.own, self.lengths = own[own > 0], lengths[own > 0]
        """Of the sequences that have tokens of their own."""
        self.positions = self._tensor(ranges(first_positions + lengths - own, own))[None]
        self._sources = self._cells = self._padding = self._paths = None
        if lengths.sum() < ids.size:
            self._padding = self._tensor(np.flatnonzero(cells < 0))
        if self.size < ids.size:
            self._sources = self._tensor(ranges(starts + lengths - own, own))
            self._cells = self._tensor(np.maximum(cells, 0, out=cells))
        if self.lengths.sum() > self.size:
            self._paths = self._tensor(cells[ranges(starts[own > 0], self.lengths)])

    @cached_property
    def groups(self) -> list[Group]:
        shapes = zip(self.own.tolist(), self.lengths.tolist(), strict=True)
        return [Group(len(list(same)), *shape) for shape, same in groupby(shapes)]

    @cached_property
    def boundaries(self) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        """As flash kernels take them: the offsets of queries and keys, and the longest of each."""
        queries, keys = (self._tensor(offsets_of(one)).int() for one in (self.own, self.lengths))
        return queries, keys, int(self.own.max()), int(self.lengths.max())

    def pack(self, cells: torch.Tensor) -> torch.Tensor:
        """From `(batch, width)` to `(1, size)`."""
        flat = cells.expand(self.shape).reshape(1, -1)
        return flat if self._sources is None else flat[:, self._sources.to(flat.device)]

    def paths(self, row: torch.Tensor) -> torch.Tensor:
        """From one value per token of the row to those of each path, end to end."""
        return row if self._paths is None else row.index_select(0, self._paths.to(row.device))

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        """From `(size, ...)` to `(batch, width, ...)`, with zeros on padding."""
        if self._cells is not None:
            row = row.index_select(0, self._cells.to(row.device))
        if self._padding is not None:
            row.index_fill_(0, self._padding.to(row.device), 0)
        return torch.unflatten(row, 0, self.shape)

    def _tensor(self, values: Ints) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device)


@kernel
def _share_prefixes(
    ids: Ints, starts: Ints, lengths: Ints, first_positions: Ints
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
        while cell < stop:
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
