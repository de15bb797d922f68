"""Where the tokens of packed rows go in a batch's `(height, width)` tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.columns.segments import Segments
from arrowpack.errors import InvalidValueError
from arrowpack.util.arrays import Ints, offsets_of, ranges


class Grid:
    """`lengths` and `is_padding` describe the batch's segments, row after row."""

    def __init__(
        self, rows: Sequence[Segments], packed: bool, flatten: bool, width: int | None
    ) -> None:
        lengths, is_padding = map(np.concatenate, zip(*rows, strict=True))
        counts = np.array([len(row.lengths) for row in rows])
        self._taken: NDArray[np.bool_] | slice = slice(None)
        if not packed:
            if is_padding.all():
                raise InvalidValueError("The batch has only padding.")
            self._taken = np.repeat(~is_padding, lengths)
            lengths, is_padding = lengths[~is_padding], is_padding[~is_padding]
            counts = np.ones_like(lengths)
        elif flatten:
            counts = counts.sum(keepdims=True)

        ends = offsets_of(counts)
        fills = np.diff(offsets_of(lengths)[ends])
        if width is not None and fills.max() > width:
            raise InvalidValueError(f"A row has {fills.max()} tokens, above seq_length={width}.")
        self._shape = len(counts), width or int(fills.max())
        gaps = self._shape[1] - fills
        short = np.flatnonzero(gaps)
        self._cells: Ints | None = None
        if len(short):
            self._cells = ranges(np.arange(len(counts)) * self._shape[1], fills)
            lengths = np.insert(lengths, ends[short + 1], gaps[short])
            is_padding = np.insert(is_padding, ends[short + 1], True)
        self.lengths, self.is_padding = lengths, is_padding

    def place(self, values: NDArray[Any], fill: int) -> torch.Tensor:
        """From one value per token of the rows. The result may share their memory."""
        values = values[self._taken]
        if self._cells is None:
            return self.shaped(values)
        cells = np.full((self._shape[0] * self._shape[1], *values.shape[1:]), fill, values.dtype)
        cells[self._cells] = values
        return self.shaped(cells)

    def per_segment(self, values: NDArray[Any]) -> torch.Tensor:
        return self.shaped(np.repeat(values, self.lengths))

    def shaped(self, cells: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(cells.reshape(*self._shape, *cells.shape[1:]))
