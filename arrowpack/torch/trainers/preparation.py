"""What a trainer's constructor does to packs. Only `arrowpack run` sees a constructor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.pairs import CHOSEN
from arrowpack.torch.collate.batching.trees import TREE_INPUT_IDS
from arrowpack.torch.trainers import samples
from arrowpack.torch.trainers.other_collators import USE_OUR_COLLATOR
from arrowpack.torch.trainers.settings import LEAK


@contextmanager
def checked_preparation(trainer: Any, arguments: Iterable[Any]) -> Iterator[None]:
    """Around the constructor of a trainer that gets these arguments."""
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
