"""The layout of a batch: its distinct real tokens in one row.

A sequence that starts like an earlier one adds only the rest, its *own* tokens. Its *path* is the
places of all its tokens in the row:

    batch   a b c d .        row     a b c d e f g
            a b e . .        paths   0 1 2 3 | 0 1 4 | 0 1 4 5 6
            a b e f g        own     4, 1, 2
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch

from arrowpack.torch.engine.gather import repeat_rows
from arrowpack.torch.engine.host import to_device
from arrowpack.torch.engine.prefixes import Places
from arrowpack.torch.engine.reads import OnPadding, Recording
from arrowpack.torch.engine.sequences import CellRuns
from arrowpack.util.arrays import Ints, offsets_of, ranges

Made = TypeVar("Made")


class Layout:
    """Maps a batch's cells to one row of distinct tokens, and back."""

    def __init__(self, shape: tuple[int, ...], sequences: CellRuns, places: Places) -> None:
        starts, lengths, first_positions = sequences
        cells, own = places
        self.shape = shape
        self.size = int(own.sum())
        self.tokens = int(lengths.sum())
        self.own = own[own > 0]
        self.lengths = lengths[own > 0]
        """Like `own`, only of the sequences that have tokens of their own."""
        self.is_tail = 2 * self.own <= self.lengths
        """For each of those, whether most of it is shared."""
        self.kernels: set[str] = set()
        """The names of those that have run."""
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
            self.arrays["paths"] = cells[ranges(starts[own > 0], self.lengths)]
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """For what all layers of a call share."""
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
        return self.select("paths", row)

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        """From `(size, ...)` to `(batch, width, ...)`.

        Padding gets the first token's values. Zeros would give NaN in code that normalises first,
        and masks later.
        """
        return torch.unflatten(self.select("cells", row), 0, self.shape)

    def select(self, name: str, values: torch.Tensor, axis: int = 0) -> torch.Tensor:
        """An array that would select everything in order is left out."""
        if name not in self.arrays:
            return values
        rows = self.on(values.device)[name]
        may_repeat = self.size < self.tokens or name == "features"
        if may_repeat and axis == 0:
            return repeat_rows(values, rows)
        return values.index_select(axis, rows)
