"""The layout of a batch: its distinct real tokens in one row.

A sequence that starts like an earlier one adds only the rest, its *own* tokens. Its *path* is the
places of all its tokens in the row:

    batch   a b c d .        row     a b c d e f g
            a b e . .        paths   0 1 2 3 | 0 1 4 | 0 1 4 5 6
            a b e f g        own     4, 1, 2

A batch of tree packs already has such rows. Its sequences are runs of cells that have a prefix.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.torch.engine.gather import gather_paths, repeat_rows
from arrowpack.torch.engine.host import to_device
from arrowpack.torch.engine.reads import OnPadding, Recording
from arrowpack.torch.engine.sequences import CellRuns
from arrowpack.util.arrays import Ints, offsets_of, ranges
from arrowpack.util.jit import kernel


class Places(NamedTuple):
    """Where the tokens of a batch go in the row."""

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
    """Give each shared prefix one place. Tokens with equal `keys` are equal.

    A twin is a copy of a whole sequence. `separates_twins` is asked only if there is one.
    """
    starts, lengths, first_positions, prefixes = sequences
    parents = np.full(len(starts), -1)
    if prefixes.any():
        lasts = offsets_of(prefixes + lengths)[:-1] + prefixes - 1
        parents[prefixes > 0] = sequences.paths()[lasts[prefixes > 0]]
    share = partial(_share_prefixes, keys.ravel(), starts, lengths, first_positions, parents)
    is_twin = np.zeros(len(starts), np.bool_)
    cells, own = share(is_twin)
    if not own.all():
        _, firsts = np.unique(cells[starts + lengths - 1], return_index=True)
        is_twin = ~np.isin(np.arange(len(starts)), firsts)
    if is_twin.any() and separates_twins():
        cells, own = share(is_twin)
    return Places(cells, own)


@kernel
def _share_prefixes(
    ids: Ints,
    starts: Ints,
    lengths: Ints,
    first_positions: Ints,
    parents: Ints,
    is_alone: NDArray[np.bool_],
) -> tuple[Ints, Ints]:
    """Each cell's place in the row, or -1; and each sequence's number of own tokens.

    The row is a radix tree. A token is followed by the next one of the same sequence, and by the
    `branches` that later sequences start there. Each first position has a root, below 0. A run
    with a prefix starts from its cell in `parents` instead.
    """
    places = np.full(len(ids), -1)
    own = np.zeros_like(lengths)
    row = np.empty_like(ids)
    continues = np.zeros(len(ids) + 1, np.bool_)
    branches = {(len(ids), 0): 0}  # a place past the end, from which numba infers the types
    size = 0
    lowest = first_positions.min()
    for number, cell in enumerate(starts):
        stop = cell + lengths[number]
        root = lowest - first_positions[number] - 1
        last = root if parents[number] < 0 else places[parents[number]]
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
            places[at] = size
            row[size] = ids[at]
            continues[size] = at > cell
            size += 1
    return places, own


Made = TypeVar("Made")


class Layout:
    """Maps a batch's cells to one row of distinct tokens, and back."""

    def __init__(self, shape: tuple[int, ...], sequences: CellRuns, places: Places) -> None:
        starts, lengths, first_positions, prefixes = sequences
        cells, own = places
        path_lengths = prefixes + lengths
        self.shape = shape
        self.size = int(own.sum())
        self.tokens = int(lengths.sum())
        self.own = own[own > 0]
        self.lengths = path_lengths[own > 0]
        """Of each path. Like `own`, it leaves out the sequences that have no own token."""
        self.is_tail = 2 * self.own <= self.lengths
        """For each path, whether most of it is shared."""
        self.is_tree = bool(prefixes.any())
        """If so, the paths may be many times longer than the batch, and no layer may keep them."""
        self.kernels: set[str] = set()
        """The names of the kernels that have run."""
        self.on_padding: OnPadding | None = None
        """Set if the batch has padding, and a trainer answers for what reads it."""
        self.recording: Recording | None = None
        self.arrays: dict[str, Ints] = {
            "positions": ranges(first_positions + lengths - own, own),
            "own_offsets": offsets_of(self.own),
            "path_offsets": offsets_of(self.lengths),
            "by_length": np.argsort(self.lengths, kind="stable"),
            "tails_last": np.lexsort((self.lengths, self.is_tail)),
        }
        """They go to a device together, at the first use of one. Until then, more can be added."""
        if self.tokens < len(cells):
            self.arrays["padding"] = np.flatnonzero(cells < 0)
        if self.size < len(cells):
            self.arrays["sources"] = ranges(starts + lengths - own, own)
            self.arrays["cells"] = np.maximum(cells, 0, out=cells)
        if self.lengths.sum() > self.size:
            self.arrays["paths"] = cells[sequences.paths()[np.repeat(own > 0, path_lengths)]]
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Make a value at its first use, and keep it for the other layers of the call."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def on(self, device: torch.device) -> dict[str, torch.Tensor]:
        return self.once(device, lambda: to_device(self.arrays, device))

    def boundaries(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        """As flash kernels take them: the offsets of queries and keys, and the longest of each."""

        def make() -> tuple[torch.Tensor, torch.Tensor, int, int]:
            queries, keys = (self.on(device)[name] for name in ("own_offsets", "path_offsets"))
            return queries.int(), keys.int(), int(self.own.max()), int(self.lengths.max())

        return self.once(("boundaries", device), make)

    def pack(self, cells: torch.Tensor) -> torch.Tensor:
        """From `(..., batch, width)` to `(..., 1, size)`."""
        flat = cells.expand(*cells.shape[:-2], *self.shape).flatten(-2)
        return self.select("sources", flat, -1).unsqueeze(-2)

    def paths(self, row: torch.Tensor) -> torch.Tensor:
        """From one value per token of the row to those of each path, end to end."""
        if self.is_tree and "paths" in self.arrays:
            return gather_paths(row, self.on(row.device)["paths"], row.dtype)
        return self.select("paths", row)

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        """From `(size, ...)` to `(batch, width, ...)`.

        Padding gets the first token's values. Zeros would give NaN in code that normalises first,
        and masks later.
        """
        return torch.unflatten(self.select("cells", row), 0, self.shape)

    def select(self, name: str, values: torch.Tensor, axis: int = 0) -> torch.Tensor:
        """Index `values` by one of the `arrays`. A missing array selects everything in order."""
        if name not in self.arrays:
            return values
        rows = self.on(values.device)[name]
        may_repeat = self.size < self.tokens or name == "features"
        if may_repeat and axis == 0:
            return repeat_rows(values, rows)
        return values.index_select(axis, rows)
