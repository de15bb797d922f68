"""Every private name of `datasets` that arrowpack uses. Check this module on each new release."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetInfo, IterableDataset
from datasets.iterable_dataset import _BaseExamplesIterable

from arrowpack.util.arrays import Ints


def fingerprint_of(dataset: Dataset) -> str:
    return str(dataset._fingerprint)


def set_fingerprint(dataset: Dataset, fingerprint: str) -> None:
    dataset._fingerprint = fingerprint


def cache_file(dataset: Dataset, fingerprint: str) -> Path:
    return Path(dataset._get_cache_file_path(fingerprint))


def selected_rows(dataset: Dataset) -> Ints | None:
    """`shuffle`, `select` and `filter` don't move rows. They store a table of row numbers."""
    indices = dataset._indices
    return None if indices is None else indices.column(0).to_numpy().astype(np.int64)


def rows_of_column(column: Any) -> Any:
    """All rows of a lazy `dataset[name]`. They stay in Arrow, unless a transform makes them."""
    dataset = column.source
    if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom":
        return column[:]
    stored = dataset.data.column(column.column_name)
    rows = selected_rows(dataset)
    return stored if rows is None else stored.take(rows)


class Step(_BaseExamplesIterable):  # type: ignore[misc]
    """One more step in the chain of iterables behind an `IterableDataset`."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.ex_iterable = source  # datasets follows the chain by this name

    def over(self, source: Any) -> Step:
        """The same step with another source."""
        raise NotImplementedError

    def first_state(self) -> dict[str, Any]:
        """It needs the key `type`. Loading a state replaces only the keys that the state has."""
        raise NotImplementedError

    @property
    def state(self) -> dict[str, Any]:
        """What `state_dict` saves. Change it in place."""
        return self._state_dict or self._init_state_dict()

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict: dict[str, Any] = self.first_state()
        return self._state_dict

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> Step:
        return self.over(self.ex_iterable.shuffle_data_sources(*args, **kwargs))

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> Step:
        return self.over(self.ex_iterable.shard_data_sources(*args, **kwargs))

    def reshard_data_sources(self) -> Step:
        return self.over(self.ex_iterable.reshard_data_sources())

    @property
    def num_shards(self) -> int:
        return int(self.ex_iterable.num_shards)


def last_step(dataset: IterableDataset) -> Any:
    return dataset._ex_iterable


def with_step(dataset: IterableDataset, step: Step, info: DatasetInfo) -> IterableDataset:
    return IterableDataset(
        step,
        info=info,
        split=dataset.split,
        formatting=dataset._formatting,
        distributed=dataset._distributed,
        token_per_repo_id=dataset._token_per_repo_id,
    )
