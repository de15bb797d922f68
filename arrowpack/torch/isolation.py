"""`check_isolation`: proving on a model that packed sequences don't affect each other."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from arrowpack.torch.collator import Collator
from arrowpack.torch.probe import Probe
from arrowpack.torch.samples import find_samples
from arrowpack.torch.trials import Collate, IsolationError, MediaTrial, Trial, text_trial


def check_isolation(model: torch.nn.Module, collator: Collate) -> None:
    """Raise an `ArrowpackError` if a packed sequence sees another, or differs from itself alone.

    It runs a few batches of some dozens of tokens, on the model's device and in its precision.
    They have targets in `labels` for an encoder-decoder model, and made-up images and videos for a
    vision-language model. The model's mode, weights and gradients, and the random state, stay as
    they were.
    """
    probe = Probe(model)
    longest = collator.seq_length if isinstance(collator, Collator) else None
    with text_trial(probe, longest) as text:
        for trial in (text, *_media_trials(probe, collator)):
            if problem := trial.problem(collator):
                raise IsolationError(
                    f"With this collator, {problem}. Use Collator.for_model(model), which finds "
                    "settings that are right."
                )


def _media_trials(probe: Probe, collator: Collate) -> Iterator[Trial]:
    """A `Collator` refuses the pixels that it doesn't pass on, so those need no trial."""
    for sample in find_samples(probe):
        if isinstance(collator, Collator):
            passed = {*collator.keep, *(collator._vision.columns if collator._vision else ())}
            if passed.isdisjoint(sample.inputs):
                continue
        yield MediaTrial(probe, sample)
