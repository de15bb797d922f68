"""Reading a few rows of a trainer's datasets, without changing what the trainer will read."""

from __future__ import annotations

import copy
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.loading.base import Dataset
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.collate.batching.segments import Row, integers_of

_SAMPLE = 16
_ROWS_PER_SCAN = 256


def datasets_of(trainer: Any) -> Iterator[Any]:
    for given in (trainer.train_dataset, trainer.eval_dataset):
        if isinstance(given, Mapping):
            yield from given.values()
        elif given is not None:
            yield given


def stated_columns(dataset: Any) -> set[str] | None:
    """The columns of its rows, if the dataset names them. A transform may make others."""
    if _is_from_datasets(dataset, "Dataset") and not is_table(dataset):
        return None
    names = getattr(dataset, "column_names", None)
    return set(names) if isinstance(names, list) else None


def columns_of(dataset: Any) -> set[str]:
    """The columns of a dataset that is safe to read."""
    if names := stated_columns(dataset):
        return names
    first = next(sample_of(dataset), None)
    return set(first) if isinstance(first, Mapping) else set()


def digest_of(dataset: Any) -> str:
    """A digest of a dataset's length, and of the tokens in its sample."""
    digest = hashlib.sha256(str(len(dataset)).encode())
    for row in sample_of(dataset):
        names = (
            [name for name in row if name.endswith("input_ids")] if isinstance(row, Mapping) else []
        )
        for name in names:
            digest.update(integers_of(row, name).tobytes())
    return digest.hexdigest()


def is_safe_to_read(dataset: Any) -> bool:
    """A dataset of the user's own class may give other rows once it has been read."""
    if isinstance(dataset, Subset):
        return is_safe_to_read(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return all(map(is_safe_to_read, dataset.datasets))
    if is_table(dataset) or _is_from_datasets(dataset, "IterableDataset"):
        return True
    return isinstance(dataset, list | tuple | Dataset)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def is_table(dataset: Any) -> bool:
    """Whether its rows are those of an Arrow table."""
    return _is_from_datasets(dataset, "Dataset") and dataset.format["type"] != "custom"


def _is_from_datasets(dataset: Any, class_name: str) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(dataset, getattr(datasets, class_name))


def sample_of(dataset: Any) -> Iterator[Row]:
    """Rows from all over a dataset. Where a jump is slow or impossible, the first rows."""
    if _is_from_datasets(dataset, "IterableDataset"):
        with suppress(TypeError):  # some part of it can't be copied
            dataset = copy.deepcopy(dataset)  # its iterators share their place in the data
        return islice(dataset, _SAMPLE)
    if is_stream(dataset):
        return islice(dataset, 1)
    length = len(dataset)
    count = min(length, _SAMPLE)
    last = count - 1 if isinstance(dataset, Dataset) else length - 1
    return (dataset[index] for index in np.linspace(0, last, count).astype(int).tolist())


def has_pack_of_several(dataset: Any) -> bool:
    """Whether a row of this table of packs has more than one sequence."""
    tables = dataset.with_format("arrow", columns=[SEQ_LENGTHS]).iter(_ROWS_PER_SCAN)
    counts = (pc.list_value_length(table[SEQ_LENGTHS]).to_numpy() for table in tables)
    return any(count.max() > 1 for count in counts)


def row_that_needs(dataset: Any, mask: str) -> Row | None:
    """The first row of a table in which a loss mask excludes a token that `labels` don't."""
    names = [name for name in (mask, "labels") if name in dataset.column_names]
    tables = dataset.with_format("arrow", columns=names).iter(_ROWS_PER_SCAN)
    for number, table in enumerate(tables):
        is_needed = pc.list_flatten(table[mask]).to_numpy() == 0
        if "labels" in names:
            is_needed &= pc.list_flatten(table["labels"]).to_numpy() != IGNORE_INDEX
        if is_needed.any():
            ends = np.cumsum(pc.list_value_length(table[mask]).to_numpy())
            index = int(np.searchsorted(ends, is_needed.argmax(), side="right"))
            row: Row = dataset[number * _ROWS_PER_SCAN + index]
            return row
    return None
