"""Finding the sequences of a batch, from its `attention_mask` or its `position_ids`."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from arrowpack.torch.model.layout import Sequences
from arrowpack.util.arrays import Ints

Counting = Literal["cells", "mask", "ids"]
"""What a model counts when it gets no `position_ids`: all cells of a row (Llama, BERT), those in
the mask (OPT), or those that don't hold the pad id (RoBERTa)."""


class CantPackError(Exception):
    """The call must take the ordinary path. The text names what it has."""


def default_positions(counting: Counting, ids: Ints, mask: NDArray[Any] | None, pad: int) -> Ints:
    if counting == "ids":
        return np.where(ids == pad, pad, np.cumsum(ids != pad, axis=1) + pad)
    cells = np.arange(ids.shape[1])
    if counting == "mask" and mask is not None:
        counted: Ints = np.maximum(cells - mask.argmax(axis=1)[:, None], 0)
        return counted
    return np.broadcast_to(cells, ids.shape)


def padded_sequences(mask: NDArray[Any], positions: Ints) -> Sequences:
    """One sequence for each row that isn't all padding."""
    is_real = mask == 1
    lengths, firsts = np.count_nonzero(is_real, axis=1), is_real.argmax(axis=1)
    if lengths.sum() != np.count_nonzero(mask):
        raise CantPackError("a mask with other values than 0 and 1")
    stops = mask.shape[1] - is_real[:, ::-1].argmax(axis=1)
    rows = np.flatnonzero(lengths)
    if not len(rows) or (stops - firsts != lengths)[rows].any():
        raise CantPackError("a mask with holes")
    if ((positions[:, 1:] != positions[:, :-1] + 1) & is_real[:, 1:] & is_real[:, :-1]).any():
        raise CantPackError("positions that jump within a masked row")
    firsts = firsts[rows]
    return Sequences(rows * mask.shape[1] + firsts, lengths[rows], positions[rows, firsts])


def packed_sequences(positions: Ints) -> Sequences:
    """A sequence starts with each row, and wherever the positions return to their lowest."""
    restarts = positions[:, 1:] != positions[:, :-1] + 1
    if (positions[:, 1:][restarts] != positions.min()).any():
        raise CantPackError("positions that jump, but don't restart")
    starts = np.flatnonzero(np.insert(restarts, 0, True, axis=1))
    return Sequences(starts, np.diff(starts, append=positions.size), positions.flat[starts])
