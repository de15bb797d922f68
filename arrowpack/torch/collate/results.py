"""From a model's output on a packed batch to one result per sequence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX

SEQUENCE_IDS, DECODER_SEQUENCE_IDS = "sequence_ids", "decoder_sequence_ids"


def sequence_logprobs(logits: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """Return the total log-probability of the targets of each sequence, with gradients.

    Args:
        logits: The logits, as a causal or an encoder-decoder model gives them.
        batch: The batch that the collator made.

    Returns:
        A tensor of shape `(sequences,)`, in at least float32. A sequence with no target has 0.
    """
    numbers = _sequence_ids("logits", logits, batch).to(logits.device)
    if logits.ndim != 3 or "labels" not in batch:
        raise InvalidValueError("Expected logits of three axes, and a batch with 'labels'.")
    labels = batch["labels"].to(logits.device)
    if DECODER_SEQUENCE_IDS not in batch:  # the logits at one position predict the next label
        logits, labels, numbers = logits[:, :-1], labels[:, 1:], numbers[:, 1:]
    is_target = labels != IGNORE_INDEX
    chosen = logits[is_target].to(torch.promote_types(logits.dtype, torch.float32))
    losses = torch.nn.functional.cross_entropy(chosen, labels[is_target], reduction="none")
    return losses.new_zeros(_count(batch)).index_add(0, numbers[is_target], -losses)


def split_sequences(values: torch.Tensor, batch: Mapping[str, Any]) -> list[torch.Tensor]:
    """Split a model's output for a batch into one tensor for each sequence, without padding.

    In a tree pack, a sequence gets the values of the tokens that it stores. Those tokens start at
    or before the token that predicts the sequence's first target.

    Args:
        values: A tensor whose first two axes are those of the batch's `labels`. In an
            encoder-decoder model, that is the decoder's side.
        batch: The batch that the collator made.

    Returns:
        A list of views of `values`, as `torch.split` gives.
    """
    numbers = _sequence_ids("values", values, batch)
    tokens = values.flatten(0, 1)
    # A sequence is one run of equal numbers, and so is the padding between two.
    run_numbers, run_lengths = torch.unique_consecutive(numbers, return_counts=True)
    parts = torch.split(tokens, run_lengths.tolist())
    runs = dict(zip(run_numbers.tolist(), parts, strict=True))
    empty = tokens[:0]
    return [runs.get(number, empty) for number in range(_count(batch))]


def _count(batch: Mapping[str, Any]) -> int:
    """The number of sequences. A target may be empty, but a source can't."""
    return int(batch[SEQUENCE_IDS].max()) + 1


def _sequence_ids(name: str, values: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    if SEQUENCE_IDS not in batch:
        raise InvalidValueError(
            f"The batch has no {SEQUENCE_IDS!r}. Make the collator with sequence_ids=True."
        )
    numbers: torch.Tensor = batch.get(DECODER_SEQUENCE_IDS, batch[SEQUENCE_IDS])
    if values.shape[:2] != numbers.shape:
        raise InvalidValueError(
            f"Expected {name} whose shape starts with {tuple(numbers.shape)}, as the batch's "
            f"labels do, but found {tuple(values.shape)}."
        )
    return numbers
