"""Reading a call's sequences from its mask and its positions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.masks import Attention, attention_mask, layer_types
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.sequences import (
    CantPackError,
    CellRuns,
    default_positions,
    packed_sequences,
    padded_sequences,
)
from arrowpack.util.arrays import Ints


def padding_mask(
    backbone: Any, causal: bool, given: Mapping[str, Any], host: Host
) -> NDArray[Any] | None:
    """None without a mask, or with one that only repeats what the positions say."""
    mask, shape = given.get("attention_mask"), given["input_ids"].shape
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
    rules: Rules,
    ids: NDArray[Any],
    mask: NDArray[Any] | None,
    given: Mapping[str, Any],
    host: Host,
    uses_cache: bool,
) -> CellRuns:
    if mask is not None and not rules.packs_left and (mask.argmax(axis=1) > 0).any():
        raise CantPackError("padding on the left, which this model reads", "Pad on the right.")
    positions = _text_positions(given, host, ids.shape, has_images=rules.images is not None)
    if positions is None:
        # Counted from each first token, rows with unequal left padding can share a prefix.
        is_relative = ids.shape[1] <= rules.relative_up_to and not uses_cache
        counting = "mask" if is_relative else rules.counting
        positions = default_positions(counting, ids, mask, rules.inputs.pad)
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


def _text_positions(
    given: Mapping[str, Any], host: Host, shape: tuple[int, ...], has_images: bool
) -> Ints | None:
    """Qwen-VL has three axes, which are equal on text. A fourth, before them, counts tokens."""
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
