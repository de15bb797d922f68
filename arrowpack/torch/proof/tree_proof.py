"""Proving that a model is right on tree packs. It waits for the first call that has some."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from arrowpack.core.columns.names import PREFIX_LENGTHS
from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.batch import make_batch
from arrowpack.torch.collate.batching.forms import Flat
from arrowpack.torch.collate.batching.recipe import ModelInputs
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.batching.trees import IS_TREE, TREE_INPUT_IDS
from arrowpack.torch.collate.results import SEQUENCE_IDS
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.trees import with_ancestor_mask
from arrowpack.torch.proof.backends import can_switch
from arrowpack.torch.proof.inputs import measure_inputs
from arrowpack.torch.proof.packing_proof import packing_on
from arrowpack.torch.proof.probe import Probe, Problem, crash, errors
from arrowpack.torch.proof.runnable import open_trial

_PACKS = (((0, 17), (11, 8), (15, 3), (4, 5)), ((0, 9), (8, 2)))
"""The prefix and the stored length of each piece. A prefix lies further back in its row than the
shortened windows reach, and the third piece's comes from two others."""
_WATCHED = 3
_UNSEEN = 1, 2
"""The watched piece takes no token from these."""


def prove_trees(model: torch.nn.Module, rules: Rules | None) -> Problem | None:
    """What is wrong with packed calls on trees. Without `rules`, with a mask of ancestors."""
    if rules is None and internals.is_flash(internals.backend_of(model)):
        return Problem("flash attention takes no mask")
    if rules is None and not can_switch(model):
        # Such a layer may count its window in cells, which no short trial would show.
        return Problem("its attention is not transformers' common one")
    with open_trial(model, avoids_flash=rules is not None, asks_twin=True) as text:
        for trial in filter(None, (text.twin, text)):
            probe = trial.probe
            inputs = measure_inputs(trial)
            if not inputs.causal:
                return Problem("it isn't causal")
            with packing_on(probe.model, rules) if rules else nullcontext():
                check = partial(_problem, probe, inputs, needs_mask=rules is None)
                if problem := probe.in_both_modes(check):
                    return problem
    return None


def _problem(probe: Probe, inputs: ModelInputs, needs_mask: bool) -> Problem | None:
    """Each piece must have the output that it has in its whole sequence, and see no other."""
    packs = [_random_sequences(probe, pieces) for pieces in _PACKS]
    rows = [_row(sequences, pieces) for sequences, pieces in zip(packs, _PACKS, strict=True)]
    recipe = inputs.recipe(Flat(flatten=False), {"sequence_ids": True})
    batch, _ = make_batch(PackedRows(rows), recipe)
    del batch[IS_TREE]  # the model's own patch is inactive, and would pass it on
    if needs_mask:
        batch = with_ancestor_mask(probe.inner, batch, Host(batch))
    numbers = batch[SEQUENCE_IDS]
    is_unseen = torch.isin(numbers, numbers.new_tensor(_UNSEEN))
    try:
        output = probe.run(batch)
        leaks = probe.depends(batch, numbers == _WATCHED, is_unseen, "input_ids")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return crash(probe.name, error)
    if leaks:
        return Problem("a piece sees tokens that are not in its prefix")
    for number, sequence in enumerate(sequence for pack in packs for sequence in pack):
        found = output[numbers == number]
        alone = probe.run({"input_ids": np.array([sequence])})[0, -len(found) :]
        if probe.typical(errors(found, alone)) > probe.tolerance:
            return Problem("a piece gets another output than in its whole sequence")
    return None


def _random_sequences(probe: Probe, pieces: Sequence[tuple[int, int]]) -> list[list[int]]:
    sequences: list[list[int]] = [[]]
    for prefix, length in pieces:
        sequences.append(sequences[-1][:prefix] + probe.tokens(length))
    return sequences[1:]


def _row(sequences: Sequence[list[int]], pieces: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """The tree pack of these sequences. It has no target."""
    prefixes, lengths = zip(*pieces, strict=True)
    stored = [sequence[prefix:] for sequence, prefix in zip(sequences, prefixes, strict=True)]
    return {
        TREE_INPUT_IDS: np.concatenate(stored),
        "loss_mask": [0] * sum(lengths),
        SEQ_LENGTHS: list(lengths),
        PREFIX_LENGTHS: list(prefixes),
    }
