"""Settings of trainers that would silently spoil a packed batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arrowpack.columns.names import LOSS_MASKS
from arrowpack.columns.schema import POSITION_IDS
from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.pairs import CHOSEN_ONLY, PairLabels

LEAK = "so packed sequences would see each other"
_WHEN_ROWS_ARE_CUT = {
    "cp_size": "pass packed=False to the collator",
    "sp_size": "use flash attention with Collator(flatten=True)",
}


def refuse_cut_rows(has_only_positions: bool) -> None:
    """Under flash attention, Ulysses reads the positions of one flat row."""
    setting = internals.sequence_parallelism()
    if setting == "sp_size" and has_only_positions and internals.ulysses_uses_flash():
        return
    if setting:
        raise InvalidValueError(
            f"accelerate's {setting} above 1 cuts each row into parts and drops its boundaries, "
            f"{LEAK}. Set {setting}=1, or {_WHEN_ROWS_ARE_CUT[setting]}."
        )


def refuse_slicing(batch: Mapping[str, Any]) -> None:
    """`dispatch_batches` slices every tensor as if its first axis were the rows."""
    processes = internals.dispatched_to()
    rows = len(batch["input_ids"])
    has_only_rows = np.ndim(batch.get(POSITION_IDS, 0)) < 3 and all(
        isinstance(value, int | dict) or (isinstance(value, torch.Tensor) and len(value) == rows)
        for name, value in batch.items()
        if name not in BOUNDARIES  # the model's forward makes those again
    )
    if processes > 1 or (processes and not has_only_rows):
        raise InvalidValueError(
            "accelerate's dispatch_batches, the default for a streamed dataset, would cut this "
            "batch apart. Pass accelerator_config={'dispatch_batches': False} to the training "
            "arguments, or DataLoaderConfiguration(dispatch_batches=False) to the Accelerator."
        )


def rejected_answers_error() -> InvalidValueError:
    return InvalidValueError(
        "The rows are preference pairs, and this loss would train their rejected answers as "
        "ordinary targets. For DPO on packs, call the model without 'labels', and compute the loss "
        f"from sequence_logprobs. TRL's DPOTrainer takes the pairs as text. {CHOSEN_ONLY}"
    )


def refuse_wrong_labels(given: Mapping[str, Any]) -> None:
    """For the arguments of a model's `forward`, whose own loss reads nothing but the labels."""
    labels = given.get("labels")
    if isinstance(labels, PairLabels):
        raise rejected_answers_error()
    if labels is None or given.get(POSITION_IDS) is None:
        return
    for name in sorted(given.keys() & LOSS_MASKS.keys() - {"labels"}):
        if _excludes_a_target(given[name], labels, given[POSITION_IDS]):
            raise InvalidValueError(
                f"The model got {name!r} beside 'labels'. Its loss would ignore that mask, and "
                "train tokens that it excludes. Make the batches with Collator.for_model(model). "
                f"If a loss of your own applies the mask, call the model without {name!r}."
            )


def _excludes_a_target(mask: Any, labels: Any, positions: Any) -> bool:
    """Only in packs. It waits for the device, but only if a mask has reached the model."""
    if not all(isinstance(values, torch.Tensor) for values in (mask, labels, positions)):
        return False
    if not mask.shape == labels.shape == positions.shape:
        return False
    steps = positions.diff()
    has_packs = ((steps[..., :-1] < 0) & (steps[..., 1:] == 1)).any()
    is_excluded = (mask == 0) & (labels != IGNORE_INDEX)
    return bool(has_packs & is_excluded[..., 1:].any())


def refuse_row_adapter() -> None:
    """For a packed batch. PEFT changes its arguments before the model gets them."""
    if adapter := internals.row_adapter():
        raise InvalidValueError(
            f"PEFT's {adapter} takes each row for one sequence, {LEAK}. Pass packed=False to the "
            "collator, or use plain LoRA as the peft_config."
        )
