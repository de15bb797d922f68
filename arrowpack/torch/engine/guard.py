"""The guard of the ordinary path. It sees each batch as it arrives, after any wrapper or slicing.

A packed batch goes on only in a form that a trial has shown to be right for the model as it is now.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES, Flat, Form, Masked, boundaries
from arrowpack.torch.collate.batching.masks import encoding_of, with_dtype
from arrowpack.torch.collate.batching.trees import ORDINARY_PACKS
from arrowpack.torch.engine.host import Host, to_device
from arrowpack.torch.engine.sequences import is_padded, pack_lengths
from arrowpack.torch.engine.trees import is_tree, with_ancestor_mask
from arrowpack.torch.engine.wrapper import Call, argument_names
from arrowpack.torch.proof.probe import Problem
from arrowpack.torch.proof.profile import ModelProfile
from arrowpack.torch.trainers.settings import LEAK, refuse_cut_rows
from arrowpack.util.arrays import Ints

_WASTE, _WIDTH = 4, 256
"""Attention is worth a warning from this factor on, in rows of at least this many cells."""
_NEW_COLLATOR = "Use a new Collator.for_model(model), or call enable_packing(model)."


class Guard:
    def __init__(self) -> None:
        self._has_warned = False

    def checked(
        self, call: Call, host: Host, profile: ModelProfile, has_collator: bool, reason: str | None
    ) -> dict[str, Any]:
        """The arguments with which the ordinary path keeps the call's sequences apart.

        `reason` is why `enable_packing` left the call to that path, if it is on.
        """
        if is_tree(call.given):
            _require_proved_mask(call, profile, reason)
            return with_ancestor_mask(call.module, call.given, host)
        given = dict(call.given)
        lengths = pack_lengths(given, host)
        has_blocks = given.get("attention_mask") is not None and not is_padded(given)
        if lengths is None and not (has_collator and has_blocks):
            _refuse_numbered_mask(call, host, profile)
            return _without_needless_boundaries(given, host)
        backend = internals.backend_of(call.module)
        if internals.sequence_parallelism():
            refuse_cut_rows(not has_blocks and "cu_seq_lens_q" not in given)
            return given

        form: Form
        if lengths is None or has_blocks:
            form = Masked(flatten=False, encoding=encoding_of(given["attention_mask"]))
            for name in given.keys() & {"attention_mask", "decoder_attention_mask"}:
                given[name] = with_dtype(given[name], getattr(call.module, "dtype", None))
        else:
            _refuse_other_direction(call, internals.is_flash(backend))
            _refuse_mask_and_cache(call, given, internals.is_flash(backend))
            form = _with_right_boundaries(given, lengths, internals.is_flash(backend))
        if problem := profile.problem_of(call.original, form):
            why = f" {reason}" if reason else ""
            raise InvalidValueError(
                f"This packed batch can't be kept apart with attn_implementation={backend!r}: "
                f"{problem}.{why} {_NEW_COLLATOR}"
            )
        if lengths is not None and not reason and backend in ("sdpa", "eager"):
            self._warn_of_cost(lengths, given["position_ids"].shape[-1])
        return given

    def _warn_of_cost(self, lengths: Ints, width: int) -> None:
        factor = lengths.sum() * width / np.square(lengths).sum()
        if factor >= _WASTE and width >= _WIDTH and not self._has_warned:
            self._has_warned = True
            warn(
                f"Attention on this batch costs {factor:.0f} times what its sequences need, "
                "because the model computes it over whole rows. To avoid that, call "
                "arrowpack.torch.enable_packing(model)."
            )


def _require_proved_mask(call: Call, profile: ModelProfile, reason: str | None) -> None:
    problem = profile.problem_of_trees(call.original, None)
    if problem is None:
        return
    if reason:
        remedy = f"The call can't be packed either. {reason} For such calls, {ORDINARY_PACKS}."
    elif isinstance(profile.packing, Problem):
        remedy = f"For this model, {ORDINARY_PACKS}."
    else:
        remedy = "Call enable_packing(model), which needs no mask."
    name = type(call.module).__name__
    raise InvalidValueError(f"{name} can't take tree packs under a mask: {problem}. {remedy}")


def _refuse_numbered_mask(call: Call, host: Host, profile: ModelProfile) -> None:
    if not is_padded(call.given) or call.given["attention_mask"].is_meta:
        return
    mask = host[call.given["attention_mask"]]
    has_packs = ((mask > 0) & (mask < mask.max(axis=1, keepdims=True, initial=0))).any()
    if has_packs and not profile.reads_numbered_masks(call.original):
        raise InvalidValueError(
            "The attention_mask numbers the sequences of a row, but this model reads only whether "
            f"it is 0, {LEAK}. Remove the mask, and restart the position_ids at each sequence. "
            "Collator.for_model(model) does that."
        )


def _without_needless_boundaries(given: dict[str, Any], host: Host) -> dict[str, Any]:
    """Drop the boundaries of rows of one sequence: a layer with no kernel for them would raise."""
    edges = given.get(BOUNDARIES[0])
    ids = given.get("input_ids")
    if edges is None or ids is None or ids.is_meta or internals.sequence_parallelism():
        return given
    if not np.array_equal(host[edges], np.arange(len(ids) + 1) * ids.shape[-1]):
        return given
    return {name: value for name, value in given.items() if name not in BOUNDARIES}


def _refuse_other_direction(call: Call, uses_flash: bool) -> None:
    """transformers looks for packs only in a causal mask. Flash attention needs no mask."""
    is_causal = call.given.get("is_causal")
    if is_causal is None:
        is_causal = getattr(internals.text_config(call.module), "is_causal", None)
    if is_causal is False and not uses_flash:
        raise InvalidValueError(
            f"This call has packs and is_causal=False, {LEAK}. Set is_causal=False in the model's "
            "config, and then make the batches with Collator.for_model(model)."
        )


def _refuse_mask_and_cache(call: Call, given: dict[str, Any], uses_flash: bool) -> None:
    """With a 2-D mask or a cache, transformers ignores the packs. Flash does so with padding."""
    if is_padded(given) and not (uses_flash and given["attention_mask"].all()):
        raise InvalidValueError(
            f"This batch has packs in its position_ids, and also an attention_mask, {LEAK}. Make "
            "the batches with Collator.for_model(model), or remove the mask."
        )
    has_cache = any(given.get(name) is not None for name in internals.CACHES)
    if has_cache or (given.get("use_cache") and not uses_flash):
        raise InvalidValueError(f"This call has packs and a cache, {LEAK}. Pass use_cache=False.")
    if "use_cache" in argument_names(call.module) and given.get("use_cache") is None:
        given["use_cache"] = False


def _with_right_boundaries(given: dict[str, Any], lengths: Ints, uses_flash: bool) -> Form:
    """Slicing a batch spoils its boundaries, and flash attention needs them for several rows."""
    positions = given["position_ids"]
    is_one_row = positions.shape[-2] == 1
    has_boundaries = given.get(BOUNDARIES[0]) is not None or (uses_flash and not is_one_row)
    if has_boundaries:
        given |= boundaries(lengths)
        offsets = {name: given[name].numpy() for name in BOUNDARIES[:2]}
        given |= {name: sent.int() for name, sent in to_device(offsets, positions.device).items()}
    return Flat(is_one_row, boundaries=has_boundaries, seq_idx=given.get("seq_idx") is not None)
