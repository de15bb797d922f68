"""Finding the sequences of a batch, from its `attention_mask` or its `position_ids`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.masks import Attention, attention_mask, layer_types
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.rules import Counting, Rules
from arrowpack.util.arrays import Ints, ranges


class CellRuns(NamedTuple):
    """Runs of cells in the flattened batch. None is empty, and positions rise by one in each."""

    starts: Ints
    lengths: Ints
    first_positions: Ints
    prefixes: Ints
    """The number of cells that each run takes from the path of the run before it, in a tree."""

    def paths(self) -> Ints:
        """The cells of each run's prefix and then its own, for all runs end to end."""
        if not self.prefixes.any():
            return ranges(self.starts, self.lengths)
        paths = [np.empty(0, np.int64)]
        for start, length, prefix in zip(self.starts, self.lengths, self.prefixes, strict=True):
            paths.append(np.append(paths[-1][:prefix], np.arange(start, start + length)))
        return np.concatenate(paths)


class CantPackError(Exception):
    """The call must take the ordinary path. Its text is the reason in the report."""

    def __init__(self, what: str, remedy: str = "", could_save_time: bool = True) -> None:
        """`could_save_time` is False if packing would have saved nothing."""
        super().__init__(f"The call has {what}. {remedy}".rstrip())
        self.what = what
        self.could_save_time = could_save_time


def is_padded(given: Mapping[str, Any]) -> bool:
    """Whether the call has a 2-D mask, which marks padding."""
    mask = given.get("attention_mask")
    return isinstance(mask, torch.Tensor) and mask.ndim == 2


def pack_lengths(given: Mapping[str, Any], host: Host) -> Ints | None:
    """If a row of the call has several sequences, the lengths of those of all rows."""
    found = given.get("position_ids")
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
    has_mask = is_padded(given)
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
    lengths = np.count_nonzero(is_real, axis=1)
    firsts = is_real.argmax(axis=1)
    if lengths.sum() != np.count_nonzero(mask):
        raise CantPackError("a mask with other values than 0 and 1")
    stops = mask.shape[1] - is_real[:, ::-1].argmax(axis=1)
    rows = np.flatnonzero(lengths)
    if not len(rows) or (stops - firsts != lengths)[rows].any():
        raise CantPackError("a mask with holes")
    if ((positions[:, 1:] != positions[:, :-1] + 1) & is_real[:, 1:] & is_real[:, :-1]).any():
        raise CantPackError("positions that jump within a masked row")
    firsts = firsts[rows]
    starts = rows * mask.shape[1] + firsts
    return CellRuns(starts, lengths[rows], positions[rows, firsts], np.zeros_like(starts))


def packed_sequences(positions: Ints) -> CellRuns:
    """A sequence starts with each row, and wherever the positions return to their lowest."""
    restarts = positions[:, 1:] != positions[:, :-1] + 1
    if (positions[:, 1:][restarts] != positions.min()).any():
        raise CantPackError("positions that jump, but don't restart")
    starts = np.flatnonzero(np.insert(restarts, 0, True, axis=1))
    lengths = np.diff(starts, append=positions.size)
    return CellRuns(starts, lengths, positions.flat[starts], np.zeros_like(starts))


def tree_sequences(positions: Ints) -> CellRuns:
    """A run starts wherever the positions don't rise. Its first position gives its prefix."""
    depths = positions - positions.min()
    steps = np.diff(depths)
    if depths[:, 0].any() or (steps > 1).any():
        raise InvalidValueError(
            "The position_ids of this batch of tree packs skip a position, so a piece has lost its "
            "prefix. Pass the batch as the collator made it."
        )
    starts = np.flatnonzero(np.insert(steps < 1, 0, True, axis=1))
    lengths = np.diff(starts, append=positions.size)
    return CellRuns(starts, lengths, positions.flat[starts], depths.flat[starts])


def padding_mask(
    backbone: Any, causal: bool, given: Mapping[str, Any], host: Host
) -> NDArray[Any] | None:
    """The call's 2-D mask. None without a mask, or if it only repeats what the positions say."""
    mask = given.get("attention_mask")
    shape = given["input_ids"].shape
    if mask is None:
        return None
    if isinstance(mask, torch.Tensor) and mask.shape == shape:
        return host[mask]
    positions = given.get("position_ids")
    if positions is not None and positions.shape == shape:
        positions = positions - positions.min()
        segments = (positions == 0).cumsum(1)
        layers = layer_types(internals.text_config(backbone), causal)
        attention = Attention(causal, layers, torch.bool)
        if _sees(mask, attention_mask(segments, segments, positions, attention, "boolean")):
            return None
    raise CantPackError("a mask of its own design")


def _sees(mask: Any, expected: Any) -> bool:
    """Whether a mask of any encoding equals a boolean one."""
    if isinstance(mask, dict) and isinstance(expected, dict):
        return all(_sees(mask.get(name), layer_mask) for name, layer_mask in expected.items())
    if not (isinstance(mask, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return False
    if mask.numel() != expected.numel():
        return False
    mask = mask.reshape(expected.shape)
    if mask.is_floating_point():
        return bool(torch.where(expected, mask == 0, mask < -1e4).all())
    return torch.equal(mask != 0, expected)


def sequences_of(
    rules: Rules, ids: NDArray[Any], mask: NDArray[Any] | None, given: Mapping[str, Any], host: Host
) -> CellRuns:
    """The sequences of a call, with the positions that the model would give them."""
    if mask is not None and not rules.packs_left and (mask.argmax(axis=1) > 0).any():
        raise CantPackError("padding on the left, which this model reads", "Pad on the right.")
    positions = text_positions(given, host, ids.shape, has_images=rules.images is not None)
    if positions is None:
        positions = default_positions(rules.counting, ids, mask, rules.inputs.pad)
        if mask is None:
            mask = np.ones(ids.shape, np.bool_)
    found = packed_sequences(positions) if mask is None else padded_sequences(mask, positions)

    end = (found.first_positions + found.lengths).max()
    if rules.scales_with_width and positions.max() >= max(rules.relative_up_to, end):
        raise CantPackError("padding that changes the rotary frequencies")
    for name in BOUNDARIES[:2]:
        edges = given.get(name)
        # TRL ends them with empty sequences. Slicing a batch leaves only some.
        if edges is not None and not np.isin(host[edges], [*found.starts, ids.size]).all():
            raise CantPackError(f"{name} that differ from the positions")
    return found


def obstacle_to_moving(rules: Rules, sequences: CellRuns, width: int) -> CantPackError | None:
    """Why the sequences would give other outputs if each started at position 0."""
    end = (sequences.first_positions + sequences.lengths).max()
    if max(width, end) <= rules.relative_up_to:
        return None
    what = "a model that may read absolute positions"
    if rules.relative_up_to:
        what = f"positions above {rules.relative_up_to:,}, where they may not be relative"
    remedy = "Pad on the right, or pass position_ids that are 0 at each row's first real token."
    return CantPackError(what, remedy)


def text_positions(
    given: Mapping[str, Any], host: Host, shape: tuple[int, ...], has_images: bool
) -> Ints | None:
    """The call's positions on one axis, if it has such.

    Qwen-VL has three axes, which are equal on text. A fourth, before them, counts tokens.
    """
    if given.get("position_ids") is None:
        return None
    positions = host[given["position_ids"]]
    if positions.ndim == 3 and has_images and len(positions) == 3:
        return None
    if positions.ndim == 3 and (has_images or (positions == positions[0]).all()):
        positions = positions[0]
    if positions.shape not in (shape, (1, shape[1])):
        raise CantPackError("position_ids that aren't shaped like input_ids")
    return np.broadcast_to(positions, shape)


def with_axes(keys: Ints, given: Mapping[str, Any], host: Host) -> Ints:
    """Keys that are equal only where the caller's positions are, on each further axis."""
    positions = given.get("position_ids")
    for axis in host[positions][-3:] if positions is not None and positions.ndim == 3 else ():
        numbers = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)
        keys = numbers + keys.size * axis
    return keys
