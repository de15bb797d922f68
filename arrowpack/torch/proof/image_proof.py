"""Proving that calls with images can be packed. It waits for the first, since towers are slow."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import torch

from arrowpack.torch import internals
from arrowpack.torch.engine import adapters
from arrowpack.torch.engine.adapters.images import FEATURES, GRID, PIXELS
from arrowpack.torch.engine.rules import ImageAttention, Rules
from arrowpack.torch.engine.wrapper import argument_names
from arrowpack.torch.proof.images import MediaExample, find_examples
from arrowpack.torch.proof.padded_trial import PaddedTrial
from arrowpack.torch.proof.probe import Probe
from arrowpack.torch.proof.problems import Problem
from arrowpack.torch.proof.runnable import open_trial


def prove_images(model: torch.nn.Module, rules: Rules) -> Rules | Problem:
    """`rules` are those for text."""
    if FEATURES not in argument_names(internals.backbone_of(model)):
        return Problem(f"the model takes no {FEATURES}")
    with open_trial(model, part=internals.backbone_of, avoids_flash=True) as text:
        probe = text.probe
        example = next(iter(find_examples(probe, ["image"])), None)
        if example is None or example.inputs.keys() - {PIXELS, GRID}:
            return Problem("only the model can count the tokens of an image")
        adapters.attach(probe.model, rules)
        trial = _trial(probe, example, rules)
        # Below float32 a wrong choice may pass too, so the nearest one is taken.
        choices = [replace(rules, images=choice) for choice in get_args(ImageAttention)]
        has_types = any(name.endswith("token_type_ids") for name in probe.inputs)
        found = min(choices, key=trial.gap_under) if has_types else choices[0]
        if problem := probe.in_both_modes(partial(trial.problem, found)):
            return problem
        return replace(found, packs_head=rules.packs_head and not trial.head_problem(found))


def _trial(probe: Probe, example: MediaExample, rules: Rules) -> PaddedTrial:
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
