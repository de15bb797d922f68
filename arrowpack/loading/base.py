"""What `PackedDataset` and `Mix` share, and what a loader needs of them."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from arrowpack.errors import InvalidTypeError
from arrowpack.loading.epoch import Epoch
from arrowpack.loading.groups import Pack


class Epochs(ABC):
    """The packs of every epoch. A copy in another process starts with empty caches."""

    def __init__(self, length: int) -> None:
        self.length, self.current = length, Epoch()

    @abstractmethod
    def __getitem__(self, key: tuple[int, int]) -> Pack:
        """The pack of an epoch and an index."""

    @abstractmethod
    def identity(self, epoch: int, packs: int) -> dict[str, Any]:
        """The keys of a loader's state that say which packs came before that place."""

    @abstractmethod
    def require_same(self, state: Mapping[str, Any]) -> None:
        """Raise unless the packs before the state's place are the same here."""

    def warn_of_ranks(self, ranks: int) -> None:  # noqa: B027
        """Warn if the user can make this many ranks read less."""


class Dataset:
    """A map-style dataset of packs."""

    _epochs: Epochs

    def set_epoch(self, epoch: int) -> None:
        """Choose the packs of that epoch, for its loaders and their workers too."""
        self._epochs.current.set(epoch)

    def __len__(self) -> int:
        return self._epochs.length

    def __getitem__(self, index: int) -> Pack:
        return self._epochs[key_of(self._epochs, index)]


def epochs_of(dataset: Dataset) -> Epochs:
    return dataset._epochs


def key_of(epochs: Epochs, index: int) -> tuple[int, int]:
    try:
        number = operator.index(index)
    except TypeError:
        raise InvalidTypeError(f"An index must be an integer, not {index!r}.") from None
    if not -epochs.length <= number < epochs.length:
        raise IndexError(f"There is no pack {number:,} among {epochs.length:,}.")
    return epochs.current.get(), number % epochs.length
