"""A call on tree packs. `collate/batching/trees.py` shows its batch.

It is packed like any other call. If it can't be, the model gets a mask of ancestors.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.masks import Attention, ancestor_mask, layer_types
from arrowpack.torch.collate.batching.trees import IS_TREE, ORDINARY_PACKS, TreeIds
from arrowpack.torch.engine.host import Host, to_device
from arrowpack.torch.engine.noise import has_neftune
from arrowpack.torch.engine.sequences import CantPackError, text_positions, tree_sequences
from arrowpack.torch.engine.wrapper import Call, argument_names
from arrowpack.util.arrays import Ints

_WHOLE_BATCH = "Pass the batch as the collator made it."


def is_tree(given: Mapping[str, Any]) -> bool:
    return bool(given.get(IS_TREE)) or isinstance(given.get("input_ids"), TreeIds)


def checked_tree_call(call: Call) -> Call:
    """The call, marked only by the type of its ids. It raises if no path would be right."""
    given = {name: value for name, value in call.given.items() if name != IS_TREE}
    if fault := _fault(call.module, given):
        raise InvalidValueError(f"This call has tree packs, {fault}")
    given["input_ids"] = given["input_ids"].as_subclass(TreeIds)
    if {"use_cache", "kwargs"} & {*argument_names(call.module)}:
        given["use_cache"] = False
    return call._replace(given=given)


def _fault(model: Any, given: Mapping[str, Any]) -> str | None:
    for name in ("input_ids", "position_ids"):
        if given.get(name) is None:
            return f"but no {name}. {_WHOLE_BATCH}"
    if given.get("attention_mask") is not None:
        return f"and an attention_mask, which would hide their trees. {_WHOLE_BATCH}"
    if any(name.startswith("pixel_") and given[name] is not None for name in given):
        return f"and images. For those, {ORDINARY_PACKS}."
    if given.get("use_cache") or any(given.get(name) is not None for name in internals.CACHES):
        return "and a cache, which can't hold a tree. Pass use_cache=False."
    if given.get("is_causal") is False:
        return "and is_causal=False, under which no two sequences have a prefix in common."
    if setting := internals.sequence_parallelism():
        return f"which {setting} above 1 would cut apart. Set {setting}=1, or {ORDINARY_PACKS}."
    if has_neftune(model):
        return (
            "whose shared tokens can't get the NEFTune noise of each sequence. Leave out "
            f"neftune_noise_alpha, or {ORDINARY_PACKS}."
        )
    if internals.adds_router_loss(model, given):
        return (
            "on which the router's loss would count a shared token only once. Set "
            "output_router_logits=False in the model's config, and router_aux_loss_coef=0 in "
            f"TRL's. Or {ORDINARY_PACKS}."
        )
    return None


def tree_positions(given: Mapping[str, Any], host: Host) -> Ints:
    try:
        positions = text_positions(given, host, given["input_ids"].shape, has_images=False)
    except CantPackError as error:
        raise InvalidValueError(f"This call has tree packs. {error} {_WHOLE_BATCH}") from None
    assert positions is not None
    return positions


def with_plain_ids(given: Mapping[str, Any]) -> dict[str, Any]:
    """Only for code that gives the model the tree in another way."""
    return {**given, "input_ids": given["input_ids"].as_subclass(torch.Tensor)}


def with_ancestor_mask(model: Any, given: Mapping[str, Any], host: Host) -> dict[str, Any]:
    """The arguments with which each token sees only its path, on the ordinary path."""
    positions = tree_positions(given, host)
    runs = tree_sequences(positions)
    # The runs that share a cell are adjacent, so it is seen up to the end of the last one.
    ends = np.zeros(positions.size, np.int64)
    stops = np.repeat(runs.starts + runs.lengths, runs.prefixes + runs.lengths)
    np.maximum.at(ends, runs.paths(), stops)
    arrays = {
        "lasts": (ends - 1) % positions.shape[1],
        "depths": positions.ravel() - positions.min(),
    }
    sent = to_device(arrays, given["input_ids"].device)
    lasts, depths = (sent[name].view(positions.shape) for name in arrays)

    layers = layer_types(internals.text_config(model), causal=True)
    attention = Attention(True, layers, model.dtype)
    mask = ancestor_mask(lasts, depths, attention)
    return with_plain_ids(given) | {"attention_mask": mask}
