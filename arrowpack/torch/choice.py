"""`Collator.for_model`: trying collators on a model, cheapest first."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

import torch

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch.collator import Collator
from arrowpack.torch.isolation import IsolationError, Trial
from arrowpack.torch.probe import Probe, errors
from arrowpack.util.declare import require_known

_KERNELS = {
    "Mamba|Mixer": "mamba-ssm and causal-conv1d",
    "DeltaNet|DeltaAttention|LinearAttention": "flash-linear-attention and causal-conv1d",
    "ShortConv": "causal-conv1d",
}


def choose_collator(model: Any, options: Mapping[str, Any], cls: type[Collator]) -> Collator:
    require_known(options, [one.name for one in fields(Collator) if not one.name.startswith("_")])
    probe = Probe(model)
    with probe.running(), Trial.of(probe, options.get("seq_length")) as trial:
        settings = {**_settings(trial), **options}
        padded = cls(**{**settings, "packed": False, "flash_attention": False})
        for form in _packed_forms(probe) if options.get("packed", True) else ():
            try:
                collator = cls(**{**form, **settings})
            except InvalidValueError:
                continue  # the caller's options rule this form out
            if trial.problem(collator) is None:
                return collator
        problem = trial.problem(padded)

    if problem and " fails: " in problem:
        raise IsolationError(f"Even with one padded row per sequence, {problem}.")
    if problem:
        warn(
            f"No collator gives {probe.name} the output of single sequences. Even with one padded "
            f"row per sequence, which is what this one makes, {problem}."
        )
    elif options.get("packed", True):
        warn(
            f"No packed form is right for {probe.name}, so each sequence gets a padded row of its "
            "own. The loss is right, but a batch takes the time and memory of its number of "
            f"sequences times the longest one. {_remedy(probe)}"
        )
    return padded


def _settings(trial: Trial) -> dict[str, Any]:
    """What the model needs in any form of batch."""
    probe, ids = trial.probe, max(trial.sequences, key=len)
    later = (torch.arange(len(ids)) > 3)[None]
    causal = not probe.depends({"input_ids": torch.tensor([ids])}, ~later, later)
    pad = getattr(probe.config, "pad_token_id", None)
    return {
        "causal": causal,
        "position_start": _position_start(trial, ids),
        "pad_token_id": pad if isinstance(pad, int) and 0 <= pad < probe.vocabulary_size else 0,
        "mask_dtype": probe.dtype,
        "_layers": trial.real_layers[causal],
        "_model_inputs": probe.inputs | ({"use_cache"} if "kwargs" in probe.inputs else set()),
    }


def _position_start(trial: Trial, ids: list[int]) -> int:
    """The first position that gives the model's own output. RoBERTa counts from 2."""
    probe, expected = trial.probe, trial.alone[trial.sequences.index(ids)]
    pad = getattr(probe.config, "pad_token_id", None)
    gaps: dict[int, float] = {}
    with suppress(Exception):  # then the model takes no positions
        for start in dict.fromkeys(
            [0, 2, 1, pad + 1 if isinstance(pad, int) and 0 <= pad < 8 else 0]
        ):
            found = probe.alone(ids, position_ids=start + torch.arange(len(ids))[None])
            gaps[start] = float(errors(found, expected).mean())
            if not gaps[start]:
                break
    return min(gaps, key=gaps.__getitem__, default=0) if gaps.get(0, 0) > 1e-6 else 0


def _packed_forms(probe: Probe) -> Iterator[dict[str, Any]]:
    """sdpa and eager pay for the square of a row's length, so only flash attention gets one row."""
    boundaries = {"flatten": True, "mask": False, "flash_attention": True}
    is_flash = "flash" in str(getattr(probe.config, "_attn_implementation", ""))
    if getattr(probe.config, "attention_type", None) == "block_sparse":
        return  # BigBird uses other attention for short input, so the probe would prove nothing
    if not is_flash:
        yield {"flatten": False, "mask": False}
    yield boundaries
    yield {"flatten": True, "mask": False}
    yield {**boundaries, "seq_idx": True}
    for form in () if is_flash else ("additive", "boolean", "3d"):
        yield {"flatten": False, "mask": True, "_mask_form": form}


def _remedy(probe: Probe) -> str:
    layers = " ".join({type(module).__name__ for module in probe.model.modules()})
    for pattern, kernels in _KERNELS.items():
        if re.search(pattern, layers):
            return f"To pack for its recurrent layers, use a GPU with {kernels}."
    return "No kernel is known to fix this: the model ignores boundaries or positions in a row."
