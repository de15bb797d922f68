"""Finding the sequences of a batch, from its `attention_mask` or its `position_ids`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.torch.engine.host import Host
from arrowpack.util.arrays import Ints

Counting = Literal["cells", "mask", "ids"]
"""What a model counts when it gets no `position_ids`: all cells of a row (Llama, BERT), those in
the mask (OPT), or those that don't hold the pad id (RoBERTa)."""


class CellRuns(NamedTuple):
    """Runs of cells in the flattened batch. None is empty, and positions rise by one in each."""

    starts: Ints
    lengths: Ints
    first_positions: Ints


class CantPackError(Exception):
    """The call must take the ordinary path. Its text is the reason in the report."""

    def __init__(self, what: str, remedy: str = "", could_save_time: bool = True) -> None:
        """Without `could_save_time`, packing would have saved nothing."""
        super().__init__(f"The call has {what}. {remedy}".rstrip())
        self.what = what
        self.could_save_time = could_save_time


def pack_lengths(given: Mapping[str, Any], host: Host) -> Ints | None:
    """If a row of the call has several sequences, the lengths of those of all rows."""
    found, mask = given.get("position_ids"), given.get("attention_mask")
    if not isinstance(found, torch.Tensor) or found.is_meta or found.ndim not in (2, 3):
        return None
    if found.is_floating_point():
        return None
    positions = host[found]
    if positions.ndim == 3:  # of four axes, the first counts tokens; of three, images repeat
        if len(positions) != 4 and (positions != positions[0]).any():
            return None
        positions = positions[0]
    is_real = np.ones(positions.shape, np.bool_)
    has_mask = isinstance(mask, torch.Tensor) and mask.ndim == 2
    if has_mask and host[given["attention_mask"]].max(initial=0) > 1:
        return None  # LLaMA-Factory and axolotl number the sequences there, for their own attention
    if has_mask:
        is_real = host[given["attention_mask"]][:, -positions.shape[1] :] != 0
        positions = np.broadcast_to(positions, is_real.shape)
    is_first = positions == positions[is_real].min(initial=positions.max(initial=0))
    if not (is_first & is_real)[:, 1:][is_real[:, :-1]].any():
        return None
    firsts = is_first[np.arange(len(is_real)), is_real.argmax(axis=1)]
    if has_mask and (not firsts.all() or is_first[is_real].all()):
        return None  # positions of the caller's own design
    is_first[:, 0] = True
    return np.diff(np.flatnonzero(is_first), append=is_first.size)


def default_positions(counting: Counting, ids: Ints, mask: NDArray[Any] | None, pad: int) -> Ints:
    if counting == "ids":
        return np.where(ids == pad, pad, np.cumsum(ids != pad, axis=1) + pad)
    cells = np.arange(ids.shape[1])
    if counting == "mask" and mask is not None:
        counted: Ints = np.maximum(cells - mask.argmax(axis=1)[:, None], 0)
        return counted
    return np.broadcast_to(cells, ids.shape)


def padded_sequences(mask: NDArray[Any], positions: Ints) -> CellRuns:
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
    return CellRuns(rows * mask.shape[1] + firsts, lengths[rows], positions[rows, firsts])


def packed_sequences(positions: Ints) -> CellRuns:
    """A sequence starts with each row, and wherever the positions return to their lowest."""
    restarts = positions[:, 1:] != positions[:, :-1] + 1
    if (positions[:, 1:][restarts] != positions.min()).any():
        raise CantPackError("positions that jump, but don't restart")
    starts = np.flatnonzero(np.insert(restarts, 0, True, axis=1))
    return CellRuns(starts, np.diff(starts, append=positions.size), positions.flat[starts])
