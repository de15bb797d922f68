"""Where the tokens of one stream go in a batch's `(height, width)` tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.core.columns.segments import Segments
from arrowpack.errors import InvalidValueError
from arrowpack.util.arrays import Ints, offsets_of, ranges

Place = Callable[[NDArray[Any], int], torch.Tensor]
"""Lays out one value per stored token, and fills the other cells."""


class Grid:
    """The cells of a batch. Row after row, they are segments: sequences, and runs of padding."""

    def __init__(
        self, given: Segments, counts: Ints, width: int | None, slots: Ints | None = None
    ) -> None:
        """Row `j` gets `counts[j]` segments. Segment `i` takes `slots[i]` cells, or its length."""
        edges = offsets_of(given.lengths if slots is None else slots)
        ends = offsets_of(counts)
        longest = int(np.diff(edges[ends]).max(initial=1))
        if width is not None and longest > width:
            raise InvalidValueError(
                f"A row has {longest} tokens, above seq_length={width}. Raise it, or leave it out."
                if slots is None
                else f"A row needs {longest} cells, above seq_length={width}. A packed sequence "
                "takes the longer of its source and target, so allow the sum of the two budgets."
            )
        self.shape = len(counts), width or longest
        row_starts = np.arange(len(counts) + 1) * self.shape[1]
        starts = edges[:-1] + np.repeat(row_starts[:-1] - edges[ends[:-1]], counts)
        is_full = given.lengths.sum() == row_starts[-1]
        self._cells = None if is_full else ranges(starts, given.lengths)

        cuts = np.unique(np.concatenate([row_starts, starts, starts + given.lengths]))
        self.lengths = np.diff(cuts)
        self.numbers = np.full(len(self.lengths), -1)
        """For each segment, the number of its sequence, or -1."""
        has_tokens = ~given.is_padding & (given.lengths > 0)
        numbers = np.cumsum(~given.is_padding) - 1
        self.numbers[np.searchsorted(cuts, starts[has_tokens])] = numbers[has_tokens]

    def place(self, values: NDArray[Any], fill: int) -> torch.Tensor:
        """From one value per cell of the given segments. The result may share their memory."""
        if self._cells is None:
            return self._shaped(values)
        cells = np.full((self.shape[0] * self.shape[1], *values.shape[1:]), fill, values.dtype)
        cells[self._cells] = values
        return self._shaped(cells)

    def per_segment(self, values: NDArray[Any]) -> torch.Tensor:
        return self._shaped(np.repeat(values, self.lengths))

    def segment_numbers(self) -> torch.Tensor:
        return self.per_segment(np.arange(len(self.lengths), dtype=np.int32))

    def sequence_ids(self) -> torch.Tensor:
        return self.per_segment(self.numbers)

    def positions(self) -> torch.Tensor:
        """Each cell's position in its segment."""
        return self._shaped(ranges(np.zeros_like(self.lengths), self.lengths))

    def _shaped(self, cells: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(cells.reshape(*self.shape, *cells.shape[1:]))


def add_kept(batch: dict[str, Any], name: str, values: Any, per_token: bool, place: Place) -> None:
    if name in batch or name == "attention_mask":
        raise InvalidValueError(f"keep names {name!r}, which the collator makes itself.")
    if isinstance(values, np.ndarray):
        values = place(values, 0) if per_token else torch.from_numpy(values)
    batch[name] = values
