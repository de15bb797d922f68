"""Settings of trainers that would silently spoil a packed batch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from arrowpack.core.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.pairs import CHOSEN_ONLY
from arrowpack.torch.trainers import samples

LEAK = "so packed sequences would see each other"
_WHEN_ROWS_ARE_CUT = {
    "cp_size": "pass packed=False to the collator",
    "sp_size": "use flash attention with Collator(flatten=True)",
}
_compared_loaders: WeakSet[Any] = WeakSet()
_loader_numbers = itertools.count()
"""All ranks train on their loaders in the same order."""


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


def refuse_data_of_one_rank(has_collator: bool) -> None:
    """For a call in training. accelerate takes each rank's dataset for the whole one."""
    loader = internals.dividing_loader()
    if loader is None or loader in _compared_loaders:
        return
    _compared_loaders.add(loader)
    number = next(_loader_numbers)
    dataset = loader.dataset
    if not samples.is_safe_to_read(dataset):
        return
    if not has_collator and SEQ_LENGTHS not in samples.columns_of(dataset):
        return
    digest = samples.digest_of(dataset)
    if digest != internals.first_value_of_any_rank(f"dataset {number}", digest):
        raise InvalidValueError(
            "The ranks have different datasets. accelerate gives each rank only a share of the "
            "dataset that it has, so packs would be lost. Give all ranks the whole dataset, in the "
            "same order: don't split it by rank, and shuffle it with one seed."
        )


def rejected_answers_error() -> InvalidValueError:
    return InvalidValueError(
        "The rows are preference pairs, and this loss would train their rejected answers as "
        "ordinary targets. For DPO on packs, call the model without 'labels', and compute the loss "
        f"from sequence_logprobs. TRL's DPOTrainer takes the pairs as text. {CHOSEN_ONLY}"
    )
