"""Settings of trainers that would silently spoil a packed batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from arrowpack.core.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.pairs import CHOSEN, CHOSEN_ONLY
from arrowpack.torch.collate.batching.trees import TREE_INPUT_IDS
from arrowpack.torch.trainers import samples

LEAK = "so packed sequences would see each other"
USE_OUR_COLLATOR = (
    "Give the trainer data_collator=Collator.for_model(model). SFTConfig then also needs "
    "remove_unused_columns=False and dataset_kwargs={'skip_prepare_dataset': True}."
)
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


@contextmanager
def checked_preparation(trainer: Any, arguments: Iterable[Any]) -> Iterator[None]:
    """Around the constructor of a trainer that gets these arguments. Only `run` sees that call."""
    datasets = [(value, samples.stated_columns(value) or set()) for value in arguments]
    try:
        yield
    except KeyError as error:
        has_trees = any(TREE_INPUT_IDS in names for _, names in datasets)
        if has_trees and error.args == ("text",):
            raise InvalidValueError(
                f"{type(trainer).__name__} takes the dataset's tree packs for text that it must "
                f"tokenise. {USE_OUR_COLLATOR}"
            ) from error
        lacks_text = error.args in (("rejected",), ("prompt",))
        if lacks_text and any(names >= {"input_ids", CHOSEN} for _, names in datasets):
            raise InvalidValueError(
                f"{type(trainer).__name__} takes pairs as text, but the dataset has pairs that are "
                "already tokenised. Give it the rows with 'prompt', 'chosen' and 'rejected'. "
                "arrowpack then computes each prompt once, and no padding."
            ) from error
        raise
    for dataset, names in datasets:
        if SEQ_LENGTHS in names and _is_packed_again(trainer, dataset):
            raise InvalidValueError(
                f"The trainer's packing=True takes each of the dataset's packs for one sequence, "
                f"{LEAK}. Set packing=False and max_length=None."
            )


def _is_packed_again(trainer: Any, dataset: Any) -> bool:
    """TRL then drops the boundaries and the masks, so no later check could see it."""
    if not internals.packs_its_data(trainer):
        return False
    if any(dataset is kept for kept in samples.datasets_of(trainer)):
        return False
    return any(np.size(row[SEQ_LENGTHS]) > 1 for row in samples.sample_of(dataset))
