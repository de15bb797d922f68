"""Measuring what a model needs in any form of batch."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from arrowpack.torch.collate.batching.recipe import Decoder, ModelInputs
from arrowpack.torch.proof.probe import errors
from arrowpack.torch.proof.trials import LONGEST, Trial


def measure_inputs(trial: Trial) -> ModelInputs:
    probe = trial.probe
    ids = torch.tensor(trial.sequences[LONGEST]["input_ids"])
    later = (torch.arange(ids.shape[1]) > 3)[None]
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
    return min(gaps, key=gaps.__getitem__, default=0) if gaps.get(0, 0) > 1e-6 else 0


def _decoder(trial: Trial, pad: int) -> Decoder:
    """The shift that gives the output which the model gives on `labels` alone."""
    probe, [labels] = trial.probe, trial.sequences[LONGEST]["labels"]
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
