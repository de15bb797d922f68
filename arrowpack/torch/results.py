"""From a model's output on a packed batch to one result per sequence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from arrowpack.columns.padding import IGNORE_INDEX
from arrowpack.errors import InvalidValueError
from arrowpack.torch.collator import SEQUENCE_IDS


def sequence_logprobs(logits: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """The log-probability of each sequence's targets, summed. It keeps gradients.

    The logits at one position predict the next token, as a causal model gives them. The result
    has the shape `(sequences,)`, in at least float32. A sequence with no target has 0.
    """
    numbers = _sequence_ids("logits", logits, batch)
    if logits.ndim != 3 or "labels" not in batch:
        raise InvalidValueError("Expected logits of three axes, and a batch with 'labels'.")
    labels = batch["labels"].to(logits.device)[:, 1:]
    is_target = labels != IGNORE_INDEX
    chosen = logits[:, :-1][is_target].to(torch.promote_types(logits.dtype, torch.float32))
    losses = torch.nn.functional.cross_entropy(chosen, labels[is_target], reduction="none")
    return losses.new_zeros(int(numbers.max()) + 1).index_add(0, numbers[:, 1:][is_target], -losses)


def split_sequences(values: torch.Tensor, batch: Mapping[str, Any]) -> list[torch.Tensor]:
    """The values of each sequence, without padding. It keeps gradients.

    The first two axes of `values` are those of the batch's `input_ids`.
    """
    numbers = _sequence_ids("values", values, batch)
    is_token = numbers >= 0
    return list(torch.split(values[is_token], torch.bincount(numbers[is_token]).tolist()))


def _sequence_ids(name: str, values: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    if SEQUENCE_IDS not in batch:
        raise InvalidValueError(
            f"The batch has no {SEQUENCE_IDS!r}. Make the collator with sequence_ids=True."
        )
    numbers: torch.Tensor = batch[SEQUENCE_IDS].to(values.device)
    if values.shape[:2] != numbers.shape:
        raise InvalidValueError(
            f"Expected {name} whose shape starts with {tuple(numbers.shape)}, as the batch's "
            f"input_ids do, but found {tuple(values.shape)}."
        )
    return numbers
