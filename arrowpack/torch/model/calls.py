"""Turning a call of the backbone into a packed call, if that gives the same result."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.torch.batching.forms import BOUNDARIES
from arrowpack.torch.batching.link import sequence_parallelism
from arrowpack.torch.model.dispatch import PACKED, Packed
from arrowpack.torch.model.layout import Layout, Sequences
from arrowpack.torch.model.outputs import UnpackingCache
from arrowpack.torch.model.sequences import (
    CantPackError,
    Counting,
    default_positions,
    packed_sequences,
    padded_sequences,
)

CACHES = ("cache", "past_key_values")
OUTPUTS = ("output_hidden_states", "output_router_logits")
"""The optional outputs that a packed call can give."""
_KNOWN = {"input_ids", "attention_mask", "position_ids", "labels", *OUTPUTS, *BOUNDARIES}


@dataclass(frozen=True)
class Rules:
    """What the proof found out about a model."""

    causal: bool
    shares: bool
    counting: Counting = "cells"
    pad: int = 0
    relative_up_to: int = 0
    """In rows up to this width, only the distances between positions matter."""
    scales_with_width: bool = False
    """In wider rows, the highest position of the batch changes all rotary frequencies."""
    reads_first_cell: bool = False
    """The head reads that cell of each row, even if it is padding."""
    caches: bool = True
    """A packed call can fill its cache."""
    is_needed: bool = False
    """On the ordinary path, the sequences of a pack would see each other."""


def pack_call(
    backbone: Any, rules: Rules, named: Set[str], given: Mapping[str, Any]
) -> tuple[dict[str, Any], Layout] | None:
    """The packed call's arguments, or None if nothing is saved. `named` are the backbone's own."""
    input_ids = given["input_ids"]
    if input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_meta:
        return None
    per_token = _per_token_inputs(rules, named, given)
    _require_plain_call(backbone, rules, given)
    uses_cache = rules.causal and _uses_cache(backbone, named, given)
    if uses_cache and not rules.caches:
        raise CantPackError("a cache")
    ids = _array(input_ids.long())
    sequences = _sequences(rules, ids, given, uses_cache)
    layout = Layout(ids, sequences, rules.shares, input_ids.device)
    if layout.size == ids.size and len(sequences.starts) == len(ids):
        return None

    packed = {name: value for name, value in given.items() if name not in (*BOUNDARIES, *CACHES)}
    packed |= {name: layout.pack(given[name]) for name in ("input_ids", *per_token)}
    packed[PACKED] = Packed(layout, rules.causal)
    axes = () if given.get("position_ids") is None else given["position_ids"].shape[:-2]
    packed["position_ids"] = layout.positions.expand(*axes, -1, -1)
    # With a 4-D mask transformers builds none, and attention that isn't ours fails on this one.
    packed["attention_mask"] = input_ids.new_empty((1, 1, 0, 0), dtype=torch.bool)
    if "use_cache" in named:
        packed["use_cache"] = uses_cache
    if uses_cache:
        name = next(name for name in CACHES if name in named)
        packed[name] = UnpackingCache(backbone.config, layout)
    return packed, layout


def has_packs(given: Mapping[str, Any]) -> bool:
    """Whether only the positions say that a row has several sequences."""
    positions = given.get("position_ids")
    if positions is None or given.get("attention_mask") is not None:
        return False
    return bool((positions.diff() < 1).any())


def _per_token_inputs(rules: Rules, named: Set[str], given: Mapping[str, Any]) -> list[str]:
    """The inputs to pack beside the ids. Those that the backbone doesn't name are passed on."""
    found = []
    for name, value in given.items():
        is_tensor = isinstance(value, torch.Tensor)
        if name in _KNOWN or not (is_tensor or (value and isinstance(value, list | tuple | dict))):
            continue
        if name in named and name.endswith("token_type_ids") and is_tensor and value.ndim == 2:
            if rules.causal and value.any():  # they may switch on attention in both directions
                raise CantPackError(f"{name} other than 0")
            found.append(name)
        elif name in named or (is_tensor and value.ndim > 2):
            raise CantPackError(name)
    return found


def _require_plain_call(backbone: Any, rules: Rules, given: Mapping[str, Any]) -> None:
    config = backbone.config
    defaults = {name: getattr(config, name, None) for name in ("output_attentions", "is_causal")}
    settings = defaults | {name: value for name, value in given.items() if value is not None}
    for name, value in settings.items():
        is_output = name.startswith(("output_", "return_")) and value is True
        if is_output and name not in (*OUTPUTS, "return_dict"):
            raise CantPackError(f"{name}=True")
    if settings["is_causal"] not in (None, rules.causal):
        raise CantPackError("another is_causal than at the proof")
    if setting := sequence_parallelism():
        raise CantPackError(f"{setting} above 1")
    if "peft" in sys.modules and any(map(_has_peft_hook, backbone.modules())):
        raise CantPackError("adapters that differ by row or by token")


def _has_peft_hook(module: torch.nn.Module) -> bool:
    """PEFT's hooks give a layer `adapter_names` or aLoRA's offsets, for the caller's rows."""
    hooks = vars(module)["_forward_pre_hooks"].values()
    return any(getattr(one, "func", one).__module__.startswith("peft.") for one in hooks)


def _uses_cache(backbone: Any, named: Set[str], given: Mapping[str, Any]) -> bool:
    """Many configs default to a cache, which a training step has no use for."""
    wanted = given.get("use_cache")
    if wanted is None:
        config = backbone.config.get_text_config()
        wanted = not backbone.training and getattr(config, "use_cache", False)
    return bool(wanted and named & {*CACHES})


def _sequences(
    rules: Rules, ids: NDArray[Any], given: Mapping[str, Any], uses_cache: bool
) -> Sequences:
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if mask is not None:
        if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
            raise CantPackError("a mask that isn't shaped like input_ids")
        mask = _array(mask.float() if mask.is_floating_point() else mask)
        if rules.reads_first_cell and not mask[:, 0].all():
            raise CantPackError("padding in the cell that the head reads")
    if positions is None:
        # Counted from each first token, rows with unequal left padding can share a prefix.
        is_relative = ids.shape[1] <= rules.relative_up_to and not uses_cache
        counting = "mask" if is_relative else rules.counting
        positions = default_positions(counting, ids, mask, rules.pad)
        if mask is None:
            mask = np.ones(ids.shape, np.bool_)
    else:
        positions = _given_positions(positions, ids.shape)
    found = packed_sequences(positions) if mask is None else padded_sequences(mask, positions)

    end = (found.first_positions + found.lengths).max()
    if rules.scales_with_width and positions.max() >= max(rules.relative_up_to, end):
        raise CantPackError("padding that changes the rotary frequencies")
    for name in BOUNDARIES[:2]:
        edges = given.get(name)
        if edges is not None and not np.array_equal(_array(edges), [*found.starts, ids.size]):
            raise CantPackError(f"{name} that differ from the positions")
    return found


def _given_positions(positions: torch.Tensor, shape: tuple[int, ...]) -> NDArray[Any]:
    if positions.ndim == 3 and (positions == positions[0]).all():  # Qwen-VL's axes, on text
        positions = positions[0]
    if positions.is_floating_point() or positions.shape not in (shape, (1, shape[1])):
        raise CantPackError("position_ids that aren't shaped like input_ids")
    return np.broadcast_to(_array(positions.long()), shape)


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.detach().cpu().contiguous().numpy()
