"""`Collator` and `check_isolation`: batches of packed rows, proved on the user's model."""

from __future__ import annotations

from typing import Any

import torch

from arrowpack.torch.batching.collator import BaseCollator
from arrowpack.torch.checking.choice import choose_collator
from arrowpack.torch.checking.runnable import first_problem
from arrowpack.torch.checking.trials import Collate, IsolationError


class Collator(BaseCollator):
    """Make a batch for which `model(**batch).loss` is the loss of the unpacked sequences.

    Use `Collator.for_model(model)`, which chooses the settings and proves them on the model. Called
    with a list of packed rows, or with the result of `arrowpack.pack`, it returns the batch.

    Labels are -100 on each sequence's first token, on padding, and where `completion_mask` or
    `assistant_masks` is 0. A packed batch has `use_cache=False` and no 2-D `attention_mask`, since
    either would make transformers ignore the boundaries in `position_ids`.

    Only a collator from `for_model` takes images, videos, or the targets of an encoder-decoder.

    Args:
        keep: Columns to pass on. One value per token gives the shape of `input_ids`; one value per
            sequence gives one entry per sequence.
        sequence_ids: Add `sequence_ids`, which numbers the batch's sequences, with -1 on padding.
        seq_length: The width of an unflattened batch; the longest row's by default.
        pad_token_id: Fills shorter rows of an unflattened batch. Nothing attends to it.
        packed: False gives each sequence a padded row of its own, with a 2-D `attention_mask`.
        flatten: Join the rows into one. Otherwise the batch is `(batch, seq_length)`.
        causal: False lets a token see its whole sequence, for encoders.
        mask: Add a block-diagonal `attention_mask`. By default, unless it is flat and causal.
        flash_attention: Add `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        seq_idx: Add `seq_idx`, for state-space models.
        position_start: The position of each first token. By default, the first that is stored.
        mask_dtype: Of the additive mask. It should be the model's.
    """

    @classmethod
    def for_model(cls, model: torch.nn.Module, **options: Any) -> Collator:
        """The cheapest collator that `check_isolation` proves right on this model.

        If no packed form is right, each sequence gets a padded row, with a warning. A model that
        can't run yet, or is sharded, is proved on a small model of the same architecture. `options`
        are those of `Collator`, such as `keep` and `sequence_ids`.
        """
        return choose_collator(model, options, cls(packed=False))


def check_isolation(model: torch.nn.Module, collator: Collate) -> None:
    """Raise an `ArrowpackError` if a packed sequence sees another, or differs from itself alone.

    It runs a few batches of some dozens of tokens, on the model's device and in its precision.
    They have targets in `labels` for an encoder-decoder model, and made-up images and videos for a
    vision-language model. The model and the random state stay as they were. A model without weights
    is refused.
    """
    if problem := first_problem(model, collator):
        raise IsolationError(
            f"With this collator, {problem}. Use Collator.for_model(model), which finds settings "
            "that are right."
        )
