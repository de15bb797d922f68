"""The current epoch of a dataset or a sampler, and the packs that a dataset has in each epoch."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

from arrowpack.errors import InvalidValueError
from arrowpack.loading.internals import is_in_worker, is_trainer_evaluating, prepared_loader
from arrowpack.loading.row_groups import Pack
from arrowpack.util.checks import integer

_UNSET = -1


class Epoch:
    """The current epoch. A process shares it with its `DataLoader` workers, and with no other copy.

    It refuses a change that would undo a loaded state or the user's choice.
    """

    def __init__(self, number: int = _UNSET) -> None:
        self._number = number
        self._owner = os.getpid()
        self._shared = RawValue("q", number)
        self._is_chosen = False
        """Whether the user set or loaded the epoch since accelerate last started a pass."""
        self._earliest = 0
        """The epoch of a state that was loaded, until reading starts."""

    def get(self) -> int:
        return max(self._stored(), 0)

    def set(self, epoch: int) -> None:
        epoch = integer("epoch", epoch, 0, sys.maxsize)
        is_automatic = prepared_loader() is not None
        if is_automatic and is_trainer_evaluating():
            return  # every evaluation must read the same packs
        if is_automatic and self._is_chosen and epoch != self.get():
            raise InvalidValueError(
                f"Epoch {self.get()} was set or loaded, but the loader from accelerator.prepare "
                f"would start epoch {epoch}. Call set_epoch({self.get()}) on that loader."
            )
        if epoch < self._earliest:
            raise _before_the_state(self._earliest, epoch)
        self._store(epoch)
        self._is_chosen = not is_automatic

    def load(self, epoch: int) -> None:
        """Go to the epoch of a state that the user loads."""
        self._earliest = integer("epoch", epoch, 0, sys.maxsize)
        self._store(self._earliest)
        self._is_chosen = True

    def load_late(self, epoch: int) -> None:
        """`load` for `StatefulDataLoader`, which loads its state only when the loop starts a pass.

        The loop may have set an epoch by then. A later epoch is kept, because the state may be of a
        finished epoch.
        """
        epoch = integer("epoch", epoch, 0, sys.maxsize)
        if self._stored() == _UNSET:
            self._store(epoch)
            self._is_chosen = True
        elif self.get() < epoch:
            raise _before_the_state(epoch, self.get())

    def start_reading(self) -> None:
        """From now on, an epoch before that of the loaded state may be set again."""
        self._earliest = 0

    def _stored(self) -> int:
        is_shared = self._owner == os.getpid() or is_in_worker()
        return int(self._shared.value) if is_shared else self._number

    def _store(self, epoch: int) -> None:
        if self._owner != os.getpid() and not is_in_worker():
            self._owner = os.getpid()
            self._shared = RawValue("q")
        self._number = self._shared.value = epoch

    def __reduce__(self) -> tuple[Any, ...]:
        """Shared memory can be passed only to a process that is being started."""
        shared_state = vars(self) if get_spawning_popen() else None
        return Epoch, (self._stored(),), shared_state


def _before_the_state(saved: int, epoch: int) -> InvalidValueError:
    return InvalidValueError(
        f"The loaded state is in epoch {saved}, but the loop starts epoch {epoch}, so packs would "
        f"be repeated. Start the loop with set_epoch({saved}). After accelerator.prepare, call "
        "that on the loader."
    )


def unfinished_epoch(saved: int, epoch: int) -> InvalidValueError:
    return InvalidValueError(
        f"The loader resumes in the middle of epoch {saved}, but epoch {epoch} is set, so packs "
        f"would be lost and repeated. Call set_epoch({saved}) first."
    )


class Epochs(ABC):
    """The packs of every epoch. A copy in another process starts with empty caches."""

    has_stages = False
    """Whether the order is a schedule, which must be read as it is."""
    has_default_seed = False
    """Whether no seed was given, which meant the stored order until release 0.3."""

    def __init__(self, length: int, seed: int | None) -> None:
        self.length = length
        self.seed = seed
        self.current = Epoch()

    def state(self, epoch: int, packs: int) -> dict[str, Any]:
        """A loader's state: the place, and what identifies the packs before that place.

        Its keys must be the same at every place: `torch.distributed.checkpoint` loads into the
        state of a new object, key by key.
        """
        return {"epoch": epoch, "packs": packs, **self.identity(epoch, packs)}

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
        """Warn if other options would let this number of ranks read fewer bytes."""
