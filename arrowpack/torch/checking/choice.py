"""`Collator.for_model`: trying collators on a model, cheapest first."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch.batching.batch import PADDING_COST
from arrowpack.torch.batching.collator import AnyCollator, BaseCollator, traits_of, with_traits
from arrowpack.torch.batching.forms import PACKED_FORMS, Form, Positions
from arrowpack.torch.batching.link import ModelLink, packing_of
from arrowpack.torch.batching.settings import Decoder, Settings, Traits
from arrowpack.torch.batching.vision import Vision
from arrowpack.torch.checking.images import find_examples, vision_of
from arrowpack.torch.checking.probe import Probe, errors
from arrowpack.torch.checking.trials import Crash, IsolationError, MediaTrial, Trial, text_trial
from arrowpack.util.declare import require_known

_KERNELS = {
    "Mamba|Mixer": "mamba-ssm and causal-conv1d",
    "DeltaNet|DeltaAttention|LinearAttention": "flash-linear-attention and causal-conv1d",
    "ShortConv": "causal-conv1d",
}
_LONGEST = 1
"""The trial's sequence on which settings are tried."""


def choose_collator(model: Any, options: Mapping[str, Any], blank: AnyCollator) -> AnyCollator:
    require_known(options, [one.name for one in fields(Settings)])
    probe = Probe(model)
    with text_trial(probe, options.get("seq_length")) as text:
        settings, traits = needs(text)
        settings.update(options)
        padded = with_traits(
            blank, traits, **settings | {"packed": False, "flash_attention": False}
        )
        vision, media = _vision(probe, padded)
        padded = with_traits(padded, replace(traits, vision=vision))
        if options.get("packed", True):
            found = _first_right(padded, settings, [text, *media])
            if vision and not found:
                for_text = replace(traits, vision=replace(vision, positions=None, packs=False))
                found = _first_right(with_traits(padded, for_text), settings, [text])
            if found:
                packing = packing_of(model)
                link = ModelLink(probe.inner, bool(packing and packing.rules.is_needed))
                return with_traits(found, replace(traits_of(found), link=link))
        problem = text.problem(padded)

    if isinstance(problem, Crash):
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
    padded: AnyCollator, settings: dict[str, Any], trials: Sequence[Trial]
) -> AnyCollator | None:
    traits = traits_of(padded)
    for form in _packed_forms(trials[0].probe, traits):
        try:
            collator = with_traits(padded, replace(traits, form=form), **form.settings() | settings)
        except InvalidValueError:
            continue  # the caller's options rule this form out
        if not any(trial.problem(collator) for trial in trials):
            return collator
    return None


def needs(trial: Trial) -> tuple[dict[str, Any], Traits]:
    """What the model needs in any form of batch."""
    probe, ids = trial.probe, torch.tensor(trial.sequences[_LONGEST]["input_ids"])
    later = (torch.arange(ids.shape[1]) > 3)[None]
    causal = not (probe.is_seq2seq or probe.depends({"input_ids": ids}, ~later, later, "input_ids"))
    pad = getattr(probe.config, "pad_token_id", None)
    pad = pad if isinstance(pad, int) and pad >= 0 else 0
    settings = {
        "causal": causal,
        "position_start": 0 if probe.is_seq2seq else _position_start(trial, pad),
        "pad_token_id": pad if pad < probe.vocabulary_size else 0,
        "mask_dtype": probe.dtype,
    }
    inputs = probe.inputs | ({"use_cache"} if "kwargs" in probe.inputs else set())
    decoder = _decoder(trial, pad) if probe.is_seq2seq else None
    return settings, Traits(inputs, probe.real_layers[causal], decoder)


def _gap(trial: Trial, **more: Any) -> float:
    """Mean change in the output of the longest sequence when `more` is also passed."""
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


def _vision(probe: Probe, padded: BaseCollator) -> tuple[Vision | None, list[Trial]]:
    """The modalities that are right in padded rows, and their trials. Others will be refused."""
    examples, trials = [], []
    for example in find_examples(probe):
        trial = MediaTrial(probe, example)
        traits = replace(traits_of(padded), vision=vision_of(probe, [example]))
        if not trial.problem(with_traits(padded, traits)):
            examples.append(example)
            trials.append(trial)
    return vision_of(probe, examples) if examples else None, [*trials]


def _packed_forms(probe: Probe, traits: Traits) -> list[Form]:
    decoder = traits.decoder
    uses_flash = "flash" in str(getattr(probe.config, "_attn_implementation", ""))
    if getattr(probe.config, "attention_type", None) == "block_sparse":
        return []  # BigBird uses other attention for short input, so a trial would prove nothing
    if decoder and decoder.start is None:
        return []  # the model would shift the labels across boundaries
    forms: list[Form] = [
        form for form in PACKED_FORMS if form.suits(uses_flash, decoder is not None)
    ]
    # With enable_packing a long row costs nothing, and has no padding. Images don't take that path.
    return [Positions(), *forms] if packing_of(probe.model) and not traits.vision else forms


def _remedy(probe: Probe) -> str:
    layers = " ".join({type(module).__name__ for module in probe.model.modules()})
    for pattern, kernels in _KERNELS.items():
        if re.search(pattern, layers):
            return f"To pack for its recurrent layers, use a GPU with {kernels}."
    return "No kernel is known to fix this: the model ignores boundaries or positions in a row."
