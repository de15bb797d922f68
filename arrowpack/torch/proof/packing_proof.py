"""Proving on a model that packed calls give what ordinary calls give."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np
import torch

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import Flat
from arrowpack.torch.collate.batching.recipe import Recipe
from arrowpack.torch.engine import adapters
from arrowpack.torch.engine.adapters.images import FEATURES, GRID, PIXELS
from arrowpack.torch.engine.hooks import editing_hooks
from arrowpack.torch.engine.plan import plan_call
from arrowpack.torch.engine.rules import Counting, ImageAttention, Rules
from arrowpack.torch.engine.run import run_packed
from arrowpack.torch.engine.sequences import CantPackError
from arrowpack.torch.engine.wrapper import Call, argument_names
from arrowpack.torch.proof.changes import users_parts
from arrowpack.torch.proof.images import MediaExample, find_examples
from arrowpack.torch.proof.inputs import measure_inputs
from arrowpack.torch.proof.padded_trial import PaddedTrial, described, tree_of_prefixes
from arrowpack.torch.proof.probe import Crash, Probe, Problem
from arrowpack.torch.proof.runnable import UncheckedError, open_trial, open_twin_trial
from arrowpack.torch.proof.state import restoring
from arrowpack.torch.proof.trials import Collate, MediaTrial, Trial
from arrowpack.torch.proof.twin import classes_of


def prove_packing(model: torch.nn.Module) -> Rules | Problem:
    """The rules under which packing is right for this model. The model stays as it is."""
    if Probe(model).is_seq2seq:
        return Crash("it has an encoder and a decoder")
    if internals.backbone_of(model) is None:
        return Crash("it has no part that turns input_ids into hidden states")
    with _open(model) as text:
        probe = text.probe
        found = _find_rules(text) if probe.is_exact else None
    if found is None:
        found = _prove_with_twin(model, probe)
    if isinstance(found, Rules) and (probe.is_twin or not probe.is_float32):
        found = _without_unseen_parts(model, probe, found)
    if isinstance(found, Rules) and probe.is_widened:
        return _leak_in_own_precision(model, found) or found
    return found


def _open(model: torch.nn.Module, in_float32: bool = True) -> AbstractContextManager[Trial]:
    """A trial on the backbone. It avoids flash kernels, which are checked at their first use."""
    return open_trial(model, part=internals.backbone_of, avoids_flash=True, in_float32=in_float32)


def _prove_with_twin(model: torch.nn.Module, probe: Probe) -> Rules | Problem:
    """The twin decides in float32 how the layers mix tokens, and then the model must agree."""
    structure = None
    try:
        structure = _rules_of_twin(internals.pretrained_in(model), probe)
    except UncheckedError as error:
        if not probe.is_float32:
            return Problem(f"its own precision could hide a fault. {str(error).rstrip('.')}")
    if isinstance(structure, Problem):
        return structure
    with _open(model) as text:
        return _find_rules(text, structure)


def _rules_of_twin(model: torch.nn.Module, probe: Probe) -> Rules | Problem:
    """On the CPU if it runs there. Liger gives every model of a class kernels that need a GPU."""
    open_twin = partial(open_twin_trial, model, part=internals.backbone_of)
    if probe.device.type != "cpu" and not probe.is_float32:
        with suppress(UncheckedError), open_twin() as text:
            return _find_rules(text)
        open_twin = partial(open_twin, device=probe.device)
    with open_twin() as text:
        return _find_rules(text)


def _find_rules(text: Trial, structure: Rules | None = None) -> Rules | Problem:
    """With a `structure`, the rules allow nothing that it doesn't."""
    probe = text.probe
    inputs = measure_inputs(text)
    rows = tree_of_prefixes(probe)
    left, right = (PaddedTrial(probe, inputs.pad, rows, is_left) for is_left in (True, False))
    if structure is None:
        rules = _with_positions(Rules(inputs, inputs.causal, packs_head=True), probe, left)
    else:
        rules = replace(structure, inputs=inputs)
    found = _with_mixers(rules, right, text)
    if isinstance(found, Problem):
        return found
    in_both_modes = probe.in_both_modes
    packs_left = found.packs_left and not in_both_modes(partial(left.problem, found))
    may_cache = found.caches and inputs.causal and not found.mixers
    may_refill = found.refills and inputs.causal
    only_caches = replace(found, refills=False)
    only_refills = replace(found, caches=False)
    padded = left if packs_left else right
    return replace(
        found,
        packs_left=packs_left,
        caches=may_cache and not padded.problem(only_caches, use_cache=True),
        refills=may_refill and not padded.problem(only_refills, use_cache=True),
        packs_head=found.packs_head and not in_both_modes(partial(right.head_problem, found)),
        editing_hooks=_proved_hooks(text),
    )


def _proved_hooks(text: Trial) -> frozenset[int]:
    """The hooks that edited values in a trial that would have shown a fault in them."""
    probe = text.probe
    if probe.is_twin or not probe.is_float32:
        return frozenset()

    def run() -> None:
        probe.run(text.sequences[0])

    return editing_hooks(probe.model, partial(probe.in_both_modes, run))


def _without_unseen_parts(model: torch.nn.Module, probe: Probe, rules: Rules) -> Rules | Problem:
    """A twin lacks the user's own layers, and low precision would hide a fault in them."""
    outer = internals.pretrained_in(model)
    backbone = internals.backbone_of(model)
    stock = classes_of(outer)
    for name in users_parts(backbone, stock):
        why = "is sharded or has no weights" if probe.is_twin else "can't run in float32"
        return Problem(f"{described(backbone, name)} has code of its own, and the model {why}")
    has_own_head = any(True for _ in users_parts(outer, stock))
    return replace(rules, packs_head=rules.packs_head and not has_own_head)


def _leak_in_own_precision(model: torch.nn.Module, rules: Rules) -> Problem | None:
    """Other kernels may run then. Only the exact test counts: no gradient crosses a boundary."""
    with _open(model, in_float32=False) as text, packing_on(text.probe.model, rules):
        text.probe.tolerance = math.inf
        return text.problem(rules.inputs.recipe(Flat()))


def _with_positions(rules: Rules, probe: Probe, trial: PaddedTrial) -> Rules:
    """Find the positions that the model makes when it gets none."""
    gaps = {counting: trial.gap_of_positions(counting) for counting in get_args(Counting)}
    rules = replace(rules, counting=min(gaps, key=gaps.__getitem__))
    if gaps["mask"] > probe.tolerance:
        return rules
    if not any(gaps.values()) and not _has_position_table(probe.model):  # as in many hybrids
        return replace(rules, relative_up_to=sys.maxsize)
    limit, scales = internals.rotary_limits(probe.model)
    return replace(rules, relative_up_to=limit, scales_with_width=scales)


def _has_position_table(backbone: torch.nn.Module) -> bool:
    """Whether it may have one. A table that is all 0 has no effect until it is trained."""
    return sum(isinstance(module, torch.nn.Embedding) for module in backbone.modules()) > 1


def _with_mixers(rules: Rules, padded: PaddedTrial, text: Trial) -> Rules | Problem:
    """Give whole sequences to each kind of layer that is wrong without them, until none is.

    If that doesn't mend a layer, the module around it gets them.
    """
    backbone = text.probe.model
    tried = set()
    first: Problem | None = None
    while True:
        adapters.attach(backbone, rules)
        problem = text.probe.in_both_modes(partial(padded.problem, rules))
        if problem is None:
            with packing_on(backbone, rules):
                problem = text.problem(rules.inputs.recipe(Flat()))
        if problem is None:
            return rules
        first = first or problem
        name = padded.wrong_layer(rules) if rules.inputs.causal else ""
        mixers = set(rules.mixers)
        while name and (kind := type(backbone.get_submodule(name))) in tried:
            mixers.discard(kind)
            name = name.rpartition(".")[0]
        if not name or not internals.is_layer(backbone.get_submodule(name)):
            return first
        tried.add(kind)
        rules = replace(rules, mixers=(*mixers, kind))


def problem_with(
    model: torch.nn.Module, collator: Recipe | Collate, rules: Rules | None
) -> Problem | None:
    """What is wrong with a collator's batches, if the model packs them under these rules."""
    recipe = collator if isinstance(collator, Recipe) else None
    longest = recipe.settings.seq_length if recipe else None
    opened = open_trial(model, longest, needs_weights=True, asks_twin=rules is None)
    with opened as text, ExitStack() as stack:
        trials = [text]
        for example in find_examples(text.probe):
            if recipe is None or recipe.passed & example.inputs.keys():  # it refuses other pixels
                trials.append(MediaTrial(text.probe, example))
        if rules:
            stack.enter_context(packing_on(text.probe.model, rules, len(trials) > 1))
        return next(filter(None, (trial.problem(collator) for trial in trials)), None)


@contextmanager
def packing_on(model: Any, rules: Rules, has_images: bool = False) -> Iterator[None]:
    """Pack the model's calls during a trial, in which its own patch is inactive."""
    backbone = internals.backbone_of(model)
    ordinary = backbone.forward
    if has_images and isinstance(found := prove_images(backbone, rules), Rules):
        rules = found

    positions: dict[str, Any] = {}

    def note_positions(_model: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        positions.clear()
        positions.update({name: kwargs[name] for name in kwargs.keys() & {"position_ids"}})

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(argument_names(backbone), args, strict=False)) | kwargs
        if given.get("position_ids") is None:  # as a patch does for a head that drops them
            given |= positions
        call = Call(backbone, given, ordinary, backbone)
        try:
            plan = plan_call(call, backbone, rules, None)
        except CantPackError:
            return ordinary(**given)
        return run_packed(call, plan)

    with restoring(model):
        model.register_forward_pre_hook(note_positions, with_kwargs=True)
        adapters.attach(backbone, rules)
        backbone.forward = forward
        yield


def prove_images(model: torch.nn.Module, rules: Rules) -> Rules | Problem:
    """The rules for calls with images, from those for text.

    This proof waits for the first call with images, because towers are slow.
    """
    if FEATURES not in argument_names(internals.backbone_of(model)):
        return Problem(f"the model takes no {FEATURES}")
    with open_trial(model, part=internals.backbone_of, avoids_flash=True) as text:
        probe = text.probe
        example = next(iter(find_examples(probe, ["image"])), None)
        if example is None or example.inputs.keys() - {PIXELS, GRID}:
            return Problem("only the model can count the tokens of an image")
        adapters.attach(probe.model, rules)
        trial = _image_trial(probe, example, rules)
        # Below float32 a wrong choice may pass too, so the nearest one is taken.
        choices = [replace(rules, images=choice) for choice in get_args(ImageAttention)]
        has_types = any(name.endswith("token_type_ids") for name in probe.inputs)
        found = min(choices, key=trial.gap_under) if has_types else choices[0]
        if problem := probe.in_both_modes(partial(trial.problem, found)):
            return problem
        return replace(found, packs_head=rules.packs_head and not trial.head_problem(found))


def _image_trial(probe: Probe, example: MediaExample, rules: Rules) -> PaddedTrial:
    """One image in a shared prefix, another after the same text, a row of text, and both images."""
    first, second = (example.sequence(probe, 2, 1) for _ in range(2))
    second["input_ids"] = first["input_ids"]
    columns = [name for name in first if name.endswith("_ids")]

    def text(length: int) -> dict[str, np.ndarray]:
        zeros = {name: np.zeros((1, length), np.int64) for name in columns}
        return zeros | {"input_ids": np.array([probe.tokens(length)])}

    rows = [[first, text(4)], [first, text(2)], [text(7)], [text(1), first, second], [second]]
    tokens = [
        {name: np.concatenate([part[name][0] for part in row]).tolist() for name in columns}
        for row in rows
    ]
    images = [part for row in rows for part in row if PIXELS in part]
    pixels = {name: np.concatenate([image[name] for image in images]) for name in example.inputs}
    return PaddedTrial(probe, rules.inputs.pad, tokens, rules.packs_left, **pixels)
