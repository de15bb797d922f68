"""Turning a call of the backbone into a packed call, if that gives the same result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.engine import costs, noise, trees
from arrowpack.torch.engine.adapters import head
from arrowpack.torch.engine.adapters.images import IMAGE_INPUTS, PIXELS, Images
from arrowpack.torch.engine.host import Host, hinted_positions
from arrowpack.torch.engine.layout import Layout, Places, separate_places, shared_places
from arrowpack.torch.engine.packed import PACKED, Packed
from arrowpack.torch.engine.reads import LABELS, OuterCall, require_unread_padding
from arrowpack.torch.engine.refill import is_cache_requested, obstacle_to_refill
from arrowpack.torch.engine.report import totals_of
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.sequences import (
    CantPackError,
    CellRuns,
    obstacle_to_moving,
    packed_sequences,
    padding_mask,
    sequences_of,
    tree_sequences,
    with_axes,
)
from arrowpack.torch.engine.wrapper import Call, argument_names
from arrowpack.util.arrays import Ints

OUTPUTS = ("output_hidden_states", "output_router_logits")
"""The optional outputs that a packed call can give."""
_REPLACED = {*BOUNDARIES, "seq_idx", *internals.CACHES}
_KNOWN = {"input_ids", "attention_mask", "position_ids", *LABELS, *OUTPUTS, *_REPLACED}
_BACKENDS = "sdpa", "eager", "flex_attention"
_NOT_SHARED = "Rows that start alike, but at other positions, were not shared."


class PackedCall(NamedTuple):
    arguments: dict[str, Any]
    layout: Layout
    images: Images | None
    refills: bool
    """Whether the call runs without a cache, and leaves that to a `Refill`."""


def plan_call(
    call: Call, backbone: Any, rules: Rules, reader: OuterCall | None, is_trial: bool = False
) -> PackedCall:
    """Plan a call of the backbone, or of the whole model. A call of the proof has no `reader`.

    A trial of a trainer's loss is packed even if that saves too little.
    """
    is_tree = trees.is_tree(call.given)
    given = trees.with_plain_ids(call.given) if is_tree else call.given
    causal = rules.inputs.causal
    named = {*argument_names(call.module), *argument_names(backbone)}
    host = reader.host if reader else Host(given)
    _require_plain_call(backbone, causal, given)
    has_images = rules.images is not None and given.get(PIXELS) is not None
    images = Images(backbone, given, host) if has_images else None
    per_token = _per_token_inputs(causal, named, given, host, images)
    uses_cache = causal and _uses_cache(backbone, given)

    has_noise = cache(partial(noise.has_noise, backbone))
    why_no_refill = cache(partial(obstacle_to_refill, call, rules, reader, has_noise))

    device = given["input_ids"].device
    shape = given["input_ids"].shape
    positions = None if images or is_tree else hinted_positions(given)
    is_hinted = positions is not None
    is_moved = False
    if is_tree:
        sequences = tree_sequences(trees.tree_positions(given, host))
        places = _places(host[given["input_ids"]], sequences, rules.shares, has_noise)
    elif positions is not None:
        sequences = packed_sequences(positions)
        places = separate_places(positions.size, sequences)
    else:
        ids = host[given["input_ids"]]
        mask = padding_mask(backbone, causal, given, host)
        if mask is not None and reader and not mask.all():
            require_unread_padding(reader, backbone, causal, ids, mask == 0)
        sequences = sequences_of(rules, ids, mask, given, host)
        keys = with_axes(images.keys(ids), given, host) if images else ids
        places = _places(keys, sequences, rules.shares, has_noise)
        can_move = rules.shares and mask is not None
        moved = _moved_to_start(keys, sequences, places, has_noise) if can_move else None
        if moved and _may_move(call, rules, sequences, why_no_refill if uses_cache else None):
            sequences, places = moved
            is_moved = True
    layout = Layout(shape, sequences, places)
    has_packs = is_tree or len(sequences.starts) > shape[0]
    is_needed = is_trial or has_packs or (images and images.has_copies)
    saved = shape.numel() - layout.size
    width = internals.hidden_size(backbone)
    if reader and not is_needed and not costs.is_worth_packing(saved, shape.numel(), width, device):
        raise CantPackError("too little padding and sharing to gain from", could_save_time=False)
    if has_packs and not rules.caches and not is_cache_requested(reader):
        uses_cache = False  # as on the ordinary path, where a cache would hide the packs
    refills = uses_cache and (is_moved or not rules.caches)
    if refills and (obstacle := why_no_refill()):
        raise obstacle
    uses_cache = uses_cache and not refills

    arguments = {name: given[name] for name in given.keys() - _REPLACED - {*IMAGE_INPUTS}}
    if images:
        images.add_features(layout, has_noise)
        if rules.images != "causal" and per_token:
            _require_masks(backbone)
            images.add_blocks(layout, sequences)
    if call.module is not backbone:
        head.add_rows(layout, given, host)
        arguments |= head.packed_labels(layout, given, causal)
    arguments |= {name: layout.pack(given[name]) for name in ("input_ids", *per_token)}
    arguments["position_ids"] = _packed_positions(layout, backbone, given, has_images, is_moved)
    if is_hinted:
        _require_true_hint(layout, arguments["position_ids"])
    packed = Packed(layout, causal, rules.images)
    packed.head_rows = layout.on(device).get("head_rows")
    arguments[PACKED] = packed
    arguments["attention_mask"] = packed.mask(device)
    if causal or "use_cache" in named:
        arguments["use_cache"] = uses_cache
    if uses_cache:
        from arrowpack.torch.engine.cache import UnpackingCache

        name = next(name for name in internals.CACHES if name in named)
        is_deferred = not is_cache_requested(reader)
        arguments[name] = UnpackingCache(backbone.config, layout, is_deferred)
    return PackedCall(arguments, layout, images, refills)


def _places(keys: Ints, sequences: CellRuns, shares: bool, has_noise: Callable[[], bool]) -> Places:
    tokens = int(sequences.lengths.sum())
    places = shared_places(keys, sequences, has_noise) if shares else None
    if places and costs.is_worth_sharing(tokens - int(places.own.sum()), tokens):
        return places
    return separate_places(keys.size, sequences)


def _moved_to_start(
    keys: Ints, sequences: CellRuns, places: Places, has_noise: Callable[[], bool]
) -> tuple[CellRuns, Places] | None:
    """The sequences and their places if each starts at position 0. None unless they share more.

    Left padding gives one prompt other positions in each row.
    """
    firsts = sequences.first_positions
    if firsts.min() == firsts.max():
        return None
    moved = sequences._replace(first_positions=np.zeros_like(firsts))
    new_places = _places(keys, moved, True, has_noise)
    gain = int(places.own.sum() - new_places.own.sum())
    return (moved, new_places) if costs.is_worth_sharing(gain, int(moved.lengths.sum())) else None


def _may_move(
    call: Call,
    rules: Rules,
    sequences: CellRuns,
    why_no_refill: Callable[[], CantPackError | None] | None,
) -> bool:
    """If not, the report gets the reason. `why_no_refill` is None for a call without a cache."""
    obstacle = obstacle_to_moving(rules, sequences, call.given["input_ids"].shape[1])
    if obstacle is None and why_no_refill:  # the keys of moved rows are of no use in a cache
        obstacle = why_no_refill()
    if obstacle and (totals := totals_of(call.original)):
        totals.notes.add(f"{_NOT_SHARED} {obstacle}")
    return obstacle is None


def _packed_positions(
    layout: Layout, backbone: Any, given: Mapping[str, Any], has_images: bool, is_moved: bool
) -> torch.Tensor:
    positions = given.get("position_ids")
    if positions is None and has_images:
        positions = internals.multi_axis_positions(backbone, given)
    # On the axes of images, tokens are shared only where their positions are equal.
    if positions is None or (is_moved and not (has_images and positions.ndim == 3)):
        return layout.on(given["input_ids"].device)["positions"][None]
    return layout.pack(positions)


def _require_true_hint(layout: Layout, positions: torch.Tensor) -> None:
    """The device checks this by itself, so the host doesn't wait."""
    hinted = layout.on(positions.device)["positions"]
    internals.assert_on_device(
        ((hinted.diff() == 1) == (positions[0].diff() == 1)).all(),
        "The position_ids of a packed batch have other boundaries than the collator gave them. If "
        "you change them, remove max_length_q and cu_seq_lens_q and _k from the batch.",
    )


def _require_masks(backbone: Any) -> None:
    if internals.is_flash(internals.backend_of(backbone)):
        raise CantPackError(
            "images whose tokens see each other, under flash attention", "Use sdpa."
        )


def _per_token_inputs(
    causal: bool, named: Set[str], given: Mapping[str, Any], host: Host, images: Images | None
) -> list[str]:
    """The inputs to pack beside the ids. Those that the backbone doesn't name are passed on."""
    found = []
    for name, value in given.items():
        is_tensor = isinstance(value, torch.Tensor)
        may_hold_tensors = isinstance(value, list | tuple | dict) and len(value) > 0
        if name in _KNOWN or not (is_tensor or may_hold_tensors):
            continue
        if images and name in IMAGE_INPUTS:
            continue
        if name in named and name.endswith("token_type_ids") and is_tensor and value.ndim == 2:
            found.append(name)
        elif name in named or (is_tensor and value.ndim > 2):
            raise CantPackError(f"the input {name}")
    if not causal:
        return found
    for name in found:  # they may switch on attention in both directions
        if (host[given[name]] != (images.is_placeholder if images else 0)).any():
            raise CantPackError(f"{name} that mark other tokens than those of images")
    return found


def _require_plain_call(backbone: Any, causal: bool, given: Mapping[str, Any]) -> None:
    input_ids = given.get("input_ids")
    if input_ids is None:
        raise CantPackError("inputs_embeds")
    if input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_meta:
        raise CantPackError("input_ids that aren't rows of tokens")
    config = backbone.config
    defaults = {name: getattr(config, name, None) for name in ("output_attentions", "is_causal")}
    settings = defaults | {name: value for name, value in given.items() if value is not None}
    for name, value in settings.items():
        is_output = name.startswith(("output_", "return_")) and value is True
        if is_output and name not in (*OUTPUTS, "return_dict"):
            raise CantPackError(f"{name}=True")
    if settings["is_causal"] not in (None, causal):
        raise CantPackError("another is_causal than at the proof")
    if setting := internals.sequence_parallelism():
        raise CantPackError(f"{setting} above 1")
    if any(given.get(name) is not None for name in internals.CACHES):
        raise CantPackError("a cache that was given")
    backend = internals.backend_of(backbone)
    if backend not in _BACKENDS and not internals.is_flash(backend):
        raise CantPackError(f"the attention function {backend}")


def _uses_cache(backbone: Any, given: Mapping[str, Any]) -> bool:
    """Whether to fill a cache. Many configs default to one, which a training step doesn't use."""
    wanted = given.get("use_cache")
    if wanted is None:
        config = backbone.config.get_text_config()
        wanted = not backbone.training and getattr(config, "use_cache", False)
    return bool(wanted)
