"""`Collator.for_model`: trying collators on a model, cheapest first."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch.batching.batch import PADDING_COST
from arrowpack.torch.batching.collator import (
    AnyCollator,
    BaseCollator,
    traits_of,
    with_link,
    with_traits,
)
from arrowpack.torch.batching.forms import PACKED_FORMS, Form, Masks, Positions
from arrowpack.torch.batching.link import Link, backend_of, is_flash, packing_of, text_config
from arrowpack.torch.batching.settings import Decoder, Settings, Traits, form_of
from arrowpack.torch.batching.vision import Vision
from arrowpack.torch.checking.backends import (
    LIKE_FLASH,
    attention_modules,
    plain_backend,
    using_backend,
)
from arrowpack.torch.checking.images import find_examples, vision_of
from arrowpack.torch.checking.probe import Probe, errors, pretrained_in
from arrowpack.torch.checking.runnable import open_trial
from arrowpack.torch.checking.trials import LONGEST, Crash, IsolationError, MediaTrial, Trial
from arrowpack.util.declare import require_known

_KERNELS = {
    "Mamba|Mixer": "mamba-ssm and causal-conv1d",
    "DeltaNet|DeltaAttention|LinearAttention": "flash-linear-attention and causal-conv1d",
    "ShortConv": "causal-conv1d",
}
_PLAIN = frozenset(["sdpa", "eager"])
"""transformers builds the masks of both in one way."""


def choose_collator(model: Any, options: Mapping[str, Any], blank: AnyCollator) -> AnyCollator:
    require_known(options, [one.name for one in fields(Settings)])
    with open_trial(model, options.get("seq_length")) as text:
        probe, inner = text.probe, pretrained_in(model) or model
        settings, traits = needs(text)
        traits = replace(traits, follows_dtype="mask_dtype" not in options)
        settings.update(options)
        padded = with_traits(
            blank, traits, **settings | {"packed": False, "flash_attention": False}
        )
        vision, media = _vision(probe, padded)
        padded = with_traits(padded, replace(traits, vision=vision))
        if options.get("packed", True):
            found = _first_right(padded, settings, trials := [text, *media])
            if vision and not found:
                for_text = replace(traits, vision=replace(vision, positions=None, packs=False))
                found = _first_right(with_traits(padded, for_text), settings, trials := [text])
            if found:
                backend = backend_of(text_config(getattr(inner, "config", None)))
                return with_link(_for_other_backends(found, trials, backend), Link(inner))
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
    return with_link(padded, Link(inner))


def _first_right(
    padded: AnyCollator, settings: dict[str, Any], trials: Sequence[Trial]
) -> AnyCollator | None:
    probe, packing = trials[0].probe, packing_of(trials[0].probe.model)
    traits = replace(
        traits_of(padded),
        needs_packing=bool(packing and packing.rules.is_needed),
        drops_padding=_has_router(probe),
    )
    for form in _packed_forms(probe, traits):
        try:
            collator = with_traits(padded, replace(traits, form=form), **form.settings() | settings)
        except InvalidValueError:
            continue  # the caller's options rule this form out
        if not any(trial.problem(collator) for trial in trials):
            return collator
    return None


def _for_other_backends(found: AnyCollator, trials: Sequence[Trial], backend: str) -> AnyCollator:
    """Note the back ends under which the batches are right. Flash attention may need boundaries."""
    probe, traits = trials[0].probe, traits_of(found)
    form, backends = form_of(found, traits), {"flash" if is_flash(backend) else backend}
    if backend in _PLAIN and (not isinstance(form, Masks) or form.encoding == "additive"):
        backends |= _PLAIN

    def passes(collator: BaseCollator, name: str | None) -> bool:
        with suppress(Exception), using_backend(probe.model, name) if name else nullcontext():
            return not any((one.again() if name else one).problem(collator) for one in trials)
        return False

    if not form.mask and attention_modules(probe.model):
        spare = with_traits(found, replace(traits, spare_boundaries=not form.flash_attention))
        if is_flash(backend):
            backends |= _PLAIN if passes(found, plain_backend(probe.inner)) else set()
        elif passes(spare, None) and passes(spare, LIKE_FLASH):
            found, backends = spare, backends | {"flash"}
    return with_traits(found, replace(traits_of(found), backends=frozenset(backends)))


def _has_router(probe: Probe) -> bool:
    """Its loss would count padding, since a packed batch has no 2-D mask."""
    return hasattr(probe.config, "output_router_logits")


def needs(trial: Trial) -> tuple[dict[str, Any], Traits]:
    """What the model needs in any form of batch."""
    probe, ids = trial.probe, torch.tensor(trial.sequences[LONGEST]["input_ids"])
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
    found = trial.probe.run({**trial.sequences[LONGEST], **more})[0]
    return float(errors(found, trial.alone[LONGEST]).mean())


def _position_start(trial: Trial, pad: int) -> int:
    """The first position that gives the model's own output. RoBERTa counts from 2."""
    positions = np.arange(trial.sequences[LONGEST]["input_ids"].size)[None]
    gaps: dict[int, float] = {}
    with suppress(Exception):  # then the model takes no positions
        for start in dict.fromkeys([0, 2, 1, pad + 1 if pad < 8 else 0]):
            gaps[start] = _gap(trial, position_ids=start + positions)
            if not gaps[start]:
                break
    return min(gaps, key=gaps.__getitem__, default=0) if gaps.get(0, 0) > 1e-6 else 0


def _decoder(trial: Trial, pad: int) -> Decoder:
    """The shift that gives the output which the model gives on `labels` alone."""
    probe, [labels] = trial.probe, trial.sequences[LONGEST]["labels"]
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
    uses_flash = is_flash(backend_of(probe.config))
    if getattr(probe.config, "attention_type", None) == "block_sparse":
        return []  # BigBird uses other attention for short input, so a trial would prove nothing
    if decoder and decoder.start is None:
        return []  # the model would shift the labels across boundaries
    forms: list[Form] = [
        form for form in PACKED_FORMS if form.suits(uses_flash, decoder is not None)
    ]
    # One row has no padding, and under enable_packing no cost. Images don't take that path.
    is_free = packing_of(probe.model) and not traits.vision
    is_flat = (is_free or _has_router(probe)) and not (uses_flash or decoder)
    return [Positions(), *forms] if is_flat else forms


def _remedy(probe: Probe) -> str:
    layers = " ".join({type(module).__name__ for module in probe.model.modules()})
    for pattern, kernels in _KERNELS.items():
        if re.search(pattern, layers):
            return f"To pack for its recurrent layers, use a GPU with {kernels}."
    return "No kernel is known to fix this: the model ignores boundaries or positions in a row."
