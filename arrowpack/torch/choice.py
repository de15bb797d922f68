"""`Collator.for_model`: trying collators on a model, cheapest first."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch.batch import PADDING_COST
from arrowpack.torch.collator import Collator
from arrowpack.torch.probe import Probe, errors
from arrowpack.torch.samples import find_samples, vision_of
from arrowpack.torch.seq2seq import Decoder
from arrowpack.torch.trials import IsolationError, MediaTrial, Trial, text_trial
from arrowpack.torch.vision import Vision
from arrowpack.util.declare import require_known

_KERNELS = {
    "Mamba|Mixer": "mamba-ssm and causal-conv1d",
    "DeltaNet|DeltaAttention|LinearAttention": "flash-linear-attention and causal-conv1d",
    "ShortConv": "causal-conv1d",
}
_LONGEST = 1
"""The trial's sequence on which settings are tried."""


def choose_collator(model: Any, options: Mapping[str, Any], cls: type[Collator]) -> Collator:
    require_known(options, [one.name for one in fields(Collator) if not one.name.startswith("_")])
    probe = Probe(model)
    with text_trial(probe, options.get("seq_length")) as text:
        settings = {**_settings(text), **options}
        padded = cls(**{**settings, "packed": False, "flash_attention": False})
        vision, media = _vision(probe, padded)
        padded = replace(padded, _vision=vision)
        if options.get("packed", True):
            found = _first_right(cls, {**settings, "_vision": vision}, [text, *media])
            if vision and not found:
                for_text = replace(vision, positions=None, packs=False)
                found = _first_right(cls, {**settings, "_vision": for_text}, [text])
            if found:
                return found
        problem = text.problem(padded)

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
            f"own. {PADDING_COST} {_remedy(probe)}"
        )
    return padded


def _first_right(
    cls: type[Collator], settings: Mapping[str, Any], trials: Sequence[Trial]
) -> Collator | None:
    for form in _packed_forms(trials[0].probe, settings["_decoder"]):
        try:
            collator = cls(**{**form, **settings})
        except InvalidValueError:
            continue  # the caller's options rule this form out
        if not any(trial.problem(collator) for trial in trials):
            return collator
    return None


def _settings(trial: Trial) -> dict[str, Any]:
    """What the model needs in any form of batch."""
    probe, ids = trial.probe, torch.tensor(trial.sequences[_LONGEST]["input_ids"])
    later = (torch.arange(ids.shape[1]) > 3)[None]
    causal = not (probe.is_seq2seq or probe.depends({"input_ids": ids}, ~later, later, "input_ids"))
    pad = getattr(probe.config, "pad_token_id", None)
    pad = pad if isinstance(pad, int) and pad >= 0 else 0
    return {
        "causal": causal,
        "position_start": 0 if probe.is_seq2seq else _position_start(trial, pad),
        "pad_token_id": pad if pad < probe.vocabulary_size else 0,
        "mask_dtype": probe.dtype,
        "_layers": probe.real_layers[causal],
        "_model_inputs": probe.inputs | ({"use_cache"} if "kwargs" in probe.inputs else set()),
        "_decoder": _decoder(trial, pad) if probe.is_seq2seq else None,
    }


def _gap(trial: Trial, **more: Any) -> float:
    """How much more inputs change the output of the longest sequence."""
    found = trial.probe.run({**trial.sequences[_LONGEST], **more})[0]
    return float(errors(found, trial.alone[_LONGEST]).mean())


def _position_start(trial: Trial, pad: int) -> int:
    """The first position that gives the model's own output. RoBERTa counts from 2."""
    positions = np.arange(trial.sequences[_LONGEST]["input_ids"].size)[None]
    gaps: dict[int, float] = {}
    with suppress(Exception):  # then the model takes no positions
        for start in dict.fromkeys([0, 2, 1, pad + 1 if pad < 8 else 0]):
            gaps[start] = _gap(trial, position_ids=start + positions)
            if not gaps[start]:
                break
    return min(gaps, key=gaps.__getitem__, default=0) if gaps.get(0, 0) > 1e-6 else 0


def _decoder(trial: Trial, pad: int) -> Decoder:
    """The shift that gives the output which the model gives on `labels` alone."""
    probe, [labels] = trial.probe, trial.sequences[_LONGEST]["labels"]
    if isinstance(own := getattr(probe.root_config, "pad_token_id", None), int):
        pad = own
    given = [
        getattr(config, name, None)
        for name in ("decoder_start_token_id", "bos_token_id")
        for config in (probe.root_config, probe.config)
    ]
    starts: list[Any] = ["last", *dict.fromkeys(one for one in given if isinstance(one, int))]
    for start in starts:
        decoder = Decoder(start, pad, probe.real_layers[True])
        inputs = decoder.shifted(labels, np.array([len(labels)]))[None]
        with suppress(IndexError):  # the id is not in the vocabulary
            if _gap(trial, decoder_input_ids=inputs) < 1e-6:
                return decoder
    return Decoder(None, pad, ())


def _vision(probe: Probe, padded: Collator) -> tuple[Vision | None, list[Trial]]:
    """For the modalities that are right in padded rows. The collator refuses the others."""
    samples, trials = [], []
    for sample in find_samples(probe):
        trial = MediaTrial(probe, sample)
        if not trial.problem(replace(padded, _vision=vision_of(probe, [sample]))):
            samples.append(sample)
            trials.append(trial)
    return vision_of(probe, samples) if samples else None, [*trials]


def _packed_forms(probe: Probe, decoder: Decoder | None) -> Iterator[dict[str, Any]]:
    """sdpa and eager pay for the square of a row's length, so only flash attention gets one row."""
    boundaries = {"flatten": True, "mask": False, "flash_attention": True}
    is_flash = "flash" in str(getattr(probe.config, "_attn_implementation", ""))
    if getattr(probe.config, "attention_type", None) == "block_sparse":
        return  # BigBird uses other attention for short input, so the probe would prove nothing
    if decoder and decoder.start is None:
        return  # the model would shift the labels across boundaries
    if not decoder:  # cross-attention needs a mask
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
