"""What a model's guard checks of whoever calls it: a trainer, a loss, or PEFT's wrapper."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from arrowpack.core.columns.names import LOSS_MASKS
from arrowpack.core.columns.schema import POSITION_IDS
from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.pairs import PairLabels
from arrowpack.torch.trainers.packs import check_running_trainer, has_rejected_labels
from arrowpack.torch.trainers.settings import (
    LEAK,
    refuse_data_of_one_rank,
    refuse_second_split,
    rejected_answers_error,
)

_MASKS = LOSS_MASKS.keys() - {"labels"}


def refuse_callers(given: Mapping[str, Any], has_collator: bool) -> None:
    """Raise if the caller has spoiled the batch that the model gets as `given`."""
    has_packs = has_collator or given.get(POSITION_IDS) is not None
    trainer = check_running_trainer(None, has_packs)
    _refuse_wrong_labels(given, trainer)
    if has_collator:  # a collator in a spawned worker can't see the loader
        refuse_second_split()
    if has_packs and torch.is_grad_enabled():
        refuse_data_of_one_rank(has_collator)
    is_padded = getattr(given.get("attention_mask"), "ndim", None) == 2
    if not is_padded and (has_collator or BOUNDARIES[0] in given):
        _refuse_row_adapter()


def _refuse_wrong_labels(given: Mapping[str, Any], trainer: Any) -> None:
    """Raise if the model's own loss, which reads only the labels, would train too much."""
    labels = given.get("labels")
    if labels is None:
        return
    if isinstance(labels, PairLabels) or has_rejected_labels(trainer):
        raise rejected_answers_error()
    if given.get(POSITION_IDS) is None:
        return
    for name in sorted(given.keys() & _MASKS):
        if _excludes_a_target(given[name], labels, given[POSITION_IDS]):
            raise InvalidValueError(
                f"The model got {name!r} beside 'labels'. Its loss would ignore that mask, and "
                "train tokens that it excludes. Make the batches with Collator.for_model(model). "
                f"If a loss of your own applies the mask, call the model without {name!r}."
            )


def _excludes_a_target(mask: Any, labels: Any, positions: Any) -> bool:
    """Whether a batch of packs has a label where the mask is 0. This waits for the device."""
    if not all(isinstance(values, torch.Tensor) for values in (mask, labels, positions)):
        return False
    if not mask.shape == labels.shape == positions.shape:
        return False
    steps = positions.diff()
    has_packs = ((steps[..., :-1] < 0) & (steps[..., 1:] == 1)).any()
    is_excluded = (mask == 0) & (labels != IGNORE_INDEX)
    return bool(has_packs & is_excluded[..., 1:].any())


def _refuse_row_adapter() -> None:
    """Raise if PEFT has changed a packed batch as if each row were one sequence."""
    if adapter := internals.row_adapter():
        raise InvalidValueError(
            f"PEFT's {adapter} takes each row for one sequence, {LEAK}. Pass packed=False to the "
            "collator, or use plain LoRA as the peft_config."
        )
