"""Finding out how a model's loss reads its labels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from arrowpack.errors import InvalidTypeError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.recipe import ModelInputs
from arrowpack.torch.engine.wrapper import argument_names
from arrowpack.torch.proof.probe import Probe
from arrowpack.torch.proof.runnable import UncheckedError, open_trial


class Head(NamedTuple):
    shifts_labels: bool | None
    """Whether each label is predicted from the token before it. None if that is unknown."""
    predicts_tokens: bool

    def added_to(self, inputs: ModelInputs) -> ModelInputs:
        if self.shifts_labels is None:
            return replace(inputs, shifts_labels=inputs.causal)
        return replace(
            inputs,
            names=inputs.names | {"labels"},  # a module around the backbone may compute the loss
            shifts_labels=self.shifts_labels,
            predicts_tokens=self.predicts_tokens,
        )


def head_of(model: torch.nn.Module) -> Head:
    """As measured on the model. It raises for a model that gives one result for a whole row."""
    try:
        with open_trial(model) as trial:
            shifts_labels = _shifts_labels(trial.probe)
            # A twin's vocabulary is smaller than the model's, so both sizes are the trial's.
            has_classes = trial.alone[0].shape[-1] < trial.probe.vocabulary_size
    except UncheckedError:
        return head_by_name(model)
    is_classifier = has_classes and shifts_labels is False
    return Head(shifts_labels, predicts_tokens=not is_classifier)


def head_by_name(model: torch.nn.Module) -> Head:
    """For a model that can't run yet."""
    inner = internals.pretrained_in(model) or model
    if internals.has_pooling_head(inner):
        raise InvalidTypeError(
            f"{type(inner).__name__} gives no output per token, so it can't tell packed sequences "
            "apart. Use its base model, and pool each sequence with split_sequences."
        )
    if internals.classifies_tokens(inner):
        return Head(shifts_labels=False, predicts_tokens=False)
    return Head(shifts_labels=None, predicts_tokens=True)


def _shifts_labels(probe: Probe) -> bool | None:
    """A loss that shifts the labels never reads the first. Without a target, it is NaN or fixed."""
    if "labels" not in {*probe.inputs, *argument_names(probe.model)} or probe.is_seq2seq:
        return None
    ids = torch.tensor([probe.tokens(2)])
    losses = []
    for labels in ([0, IGNORE_INDEX], [IGNORE_INDEX, IGNORE_INDEX]):
        inputs = probe.moved({"input_ids": ids, "labels": torch.tensor([labels])})
        try:
            with torch.no_grad():
                losses.append(float(probe.model(**inputs)["loss"]))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # it returns no loss, or takes labels of another kind
            return None
    with_first, without_any = losses
    return not math.isfinite(with_first) or with_first == without_any
