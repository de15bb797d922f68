"""Choosing the cheapest form of batch that is right for a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.batch import PADDING_COST
from arrowpack.torch.collate.batching.forms import Flat, Masked, Padded
from arrowpack.torch.collate.batching.recipe import ModelInputs, Recipe
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.proof.images import find_examples, vision_of
from arrowpack.torch.proof.inputs import head_by_name, head_of, measure_inputs
from arrowpack.torch.proof.packing_proof import packing_on
from arrowpack.torch.proof.probe import Crash, Probe
from arrowpack.torch.proof.profile import ModelProfile
from arrowpack.torch.proof.runnable import open_trial
from arrowpack.torch.proof.trials import IsolationError, MediaTrial, Trial

_MASKED = Masked(), Masked(encoding="boolean"), Masked(encoding="3d")
_ONE_ROW = Flat(boundaries=True), Flat(), Flat(boundaries=True, seq_idx=True)


def choose_recipe(
    model: torch.nn.Module, profile: ModelProfile, rules: Rules | None, options: Mapping[str, Any]
) -> Recipe:
    """With `rules`, `enable_packing` keeps flat batches of text apart. `options` win."""
    head = head_of(model)
    recipe = _cheapest_recipe(model, profile, rules, options)
    assert recipe.inputs is not None
    return replace(recipe, inputs=head.added_to(recipe.inputs))


def _cheapest_recipe(
    model: torch.nn.Module, profile: ModelProfile, rules: Rules | None, options: Mapping[str, Any]
) -> Recipe:
    probe = Probe(model)
    free = None
    if rules:
        free = _without_trial(replace(rules.inputs, names=probe.inputs), probe, options)
    if free and not any(name.startswith("pixel_") for name in probe.inputs):
        return free

    with open_trial(model, options.get("seq_length"), asks_twin=True) as text:
        inputs, media = _with_vision(measure_inputs(text), text.probe)
        if free and rules:
            whole = replace(free, inputs=inputs)
            with packing_on(text.probe.model, rules, has_images=True):
                failed = [trial for trial in media if trial.problem(whole)]
            if len(failed) < len(media) or not _first_right(inputs, options, [text, *media]):
                return replace(free, inputs=_with_padded(inputs, failed))
        if options.get("packed", True):
            found = _first_right(inputs, options, [text, *media])
            if found is None and media:
                found = _first_right(_with_padded(inputs, media), options, [text])
            if found is not None:
                profile.forms[internals.backend_of(probe.inner), found.form] = None
                return found
        padded = inputs.recipe(Padded(), {**options, "packed": False, "flash_attention": False})
        problem = text.problem(padded)

    if isinstance(problem, Crash):
        raise IsolationError(f"Even with one padded row per sequence, {problem}.")
    if problem:
        warn(
            f"No collator gives {probe.name} the output of single sequences. Even with one padded "
            f"row per sequence, which is what this one makes, {problem}."
        )
    elif options.get("packed", True):
        can_pack = isinstance(profile.packing, Rules) and not rules
        remedy = "To avoid that, call enable_packing(model) first." if can_pack else ""
        warn(
            f"No packed form is right for {probe.name}, so each sequence gets a padded row of its "
            f"own. {PADDING_COST} {remedy}".rstrip()
        )
    return padded


def usual_recipe(model: torch.nn.Module, options: Mapping[str, Any]) -> Recipe:
    """The recipe that is right for most causal models. It still needs a trial."""
    probe = Probe(model)
    has_router = hasattr(probe.config, "output_router_logits")
    inputs = ModelInputs(probe.inputs, True, 0, 0, probe.dtype, probe.real_layers[True], has_router)
    inputs = head_by_name(model).added_to(inputs)
    return inputs.recipe(Flat(flatten=options.get("seq_length") is None), options)


def _without_trial(inputs: ModelInputs, probe: Probe, options: Mapping[str, Any]) -> Recipe | None:
    """The proof of `enable_packing` covers every flat form."""
    uses_flash = internals.is_flash(internals.backend_of(probe.inner))
    form = Flat(flatten=options.get("seq_length") is None, boundaries=uses_flash)
    recipe = inputs.recipe(form, options)
    if not isinstance(recipe.form, Flat):
        return None
    return replace(recipe, form=replace(recipe.form, boundaries=True))


def _first_right(
    inputs: ModelInputs, options: Mapping[str, Any], trials: Sequence[Trial]
) -> Recipe | None:
    def is_right(recipe: Recipe) -> bool:
        return not any(trial.problem(recipe) for trial in trials)

    for form in _packed_forms(trials[0].probe, inputs):
        try:
            recipe = inputs.recipe(form, options)
        except InvalidValueError:
            continue  # the caller's options rule this form out
        if not is_right(recipe):
            continue
        # With boundaries, the batch is right for a copy of the model that has flash attention too.
        if isinstance(recipe.form, Flat) and not recipe.form.boundaries:
            spare = replace(recipe, form=replace(recipe.form, boundaries=True))
            return spare if is_right(spare) else recipe
        return recipe
    return None


def _with_padded(inputs: ModelInputs, trials: Sequence[MediaTrial]) -> ModelInputs:
    names = frozenset(trial.name for trial in trials)
    return replace(inputs, vision=inputs.vision and replace(inputs.vision, padded=names))


def _with_vision(inputs: ModelInputs, probe: Probe) -> tuple[ModelInputs, list[MediaTrial]]:
    """The modalities that are right in padded rows, and their trials. Others will be refused."""
    examples = []
    trials = []
    for example in find_examples(probe):
        trial = MediaTrial(probe, example)
        if not trial.problem(replace(inputs, vision=vision_of(probe, [example])).recipe(Padded())):
            examples.append(example)
            trials.append(trial)
    return replace(inputs, vision=vision_of(probe, examples) if examples else None), trials


def _packed_forms(probe: Probe, inputs: ModelInputs) -> Sequence[Flat | Masked]:
    """Cheapest first: sdpa and eager attention pay for the square of a row's length."""
    uses_flash = internals.is_flash(internals.backend_of(probe.config))
    if getattr(probe.config, "attention_type", None) == "block_sparse":
        return []  # BigBird uses other attention for short input, so a trial would prove nothing
    if inputs.decoder:  # without a start, the model would shift the labels across boundaries
        return [] if uses_flash or inputs.decoder.start is None else _MASKED
    if uses_flash:  # it reads positions in one row only
        return *_ONE_ROW, Flat(flatten=False, boundaries=True)
    without_padding = [Flat()] if inputs.has_router else []
    return *without_padding, Flat(flatten=False), *_ONE_ROW, *_MASKED
