"""Measuring what a model needs in any form of batch, and how its loss reads the labels."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from arrowpack.errors import InvalidTypeError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.recipe import Decoder, ModelInputs
from arrowpack.torch.engine.wrapper import argument_names
from arrowpack.torch.proof.probe import Probe, errors
from arrowpack.torch.proof.runnable import UncheckedError, open_trial
from arrowpack.torch.proof.trials import LONGEST, Trial
from arrowpack.torch.proof.twin import with_sizes_of_head


def measure_inputs(trial: Trial) -> ModelInputs:
    probe = trial.probe
    ids = torch.tensor(trial.sequences[LONGEST]["input_ids"], device="cpu")
    later = (torch.arange(ids.shape[1], device="cpu") > 3)[None]
    causal = not (probe.is_seq2seq or probe.depends({"input_ids": ids}, ~later, later, "input_ids"))
    pad = getattr(probe.config, "pad_token_id", None)
    pad = pad if isinstance(pad, int) and pad >= 0 else 0
    return ModelInputs(
        names=probe.inputs,
        causal=causal,
        position_start=0 if probe.is_seq2seq else _position_start(trial, pad),
        pad=pad if pad < probe.vocabulary_size else 0,
        dtype=probe.dtype,
        layers=probe.real_layers[causal],
        has_router=hasattr(probe.config, "output_router_logits"),
        decoder=_decoder(trial, pad) if probe.is_seq2seq else None,
    )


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
    if gaps.get(0, 0) > 1e-6:
        return min(gaps, key=gaps.__getitem__)
    return 0


def _decoder(trial: Trial, pad: int) -> Decoder:
    """The shift that gives the output which the model gives on `labels` alone."""
    probe = trial.probe
    [labels] = trial.sequences[LONGEST]["labels"]
    if isinstance(root_pad := getattr(probe.root_config, "pad_token_id", None), int):
        pad = root_pad
    given = [
        getattr(config, name, None)
        for name in ("decoder_start_token_id", "bos_token_id")
        for config in (probe.root_config, probe.config)
    ]
    starts: list[Any] = ["last", *dict.fromkeys(start for start in given if isinstance(start, int))]
    for start in starts:
        decoder = Decoder(start, pad, probe.real_layers[True])
        inputs = decoder.shifted(labels, np.array([len(labels)]))[None]
        with suppress(IndexError):  # the id is not in the vocabulary
            if _gap(trial, decoder_input_ids=inputs) < 1e-6:
                return decoder
    return Decoder(None, pad, ())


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
    """Measure the head. It raises for a model that gives one result for a whole row."""
    try:
        with open_trial(model) as trial, with_sizes_of_head(trial.probe):
            shifts_labels = _shifts_labels(trial.probe)
            has_classes = trial.alone[0].shape[-1] < trial.probe.vocabulary_size
    except UncheckedError:
        return head_by_name(model)
    is_classifier = has_classes and shifts_labels is False
    return Head(shifts_labels, predicts_tokens=not is_classifier)


def head_by_name(model: torch.nn.Module) -> Head:
    """The head that the name of its class suggests, for a model that can't run yet."""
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
    """Whether the model's loss shifts the labels, or None if it has no such loss.

    Such a loss never reads the first label. Without a target, a loss is NaN or fixed.
    """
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
