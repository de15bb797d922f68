"""Settings of trainers that would silently spoil a packed batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arrowpack.core.columns.schema import POSITION_IDS
from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.pairs import CHOSEN_ONLY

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


def refuse_second_split() -> None:
    if internals.is_stream_split_twice():
        raise InvalidValueError(
            "split_dataset_by_node has given this rank its share of the stream, and accelerate "
            "would divide that share again and lose packs. Remove split_dataset_by_node."
        )


def rejected_answers_error() -> InvalidValueError:
    return InvalidValueError(
        "The rows are preference pairs, and this loss would train their rejected answers as "
        "ordinary targets. For DPO on packs, call the model without 'labels', and compute the loss "
        f"from sequence_logprobs. TRL's DPOTrainer takes the pairs as text. {CHOSEN_ONLY}"
    )
