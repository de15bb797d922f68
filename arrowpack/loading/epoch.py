"""The current epoch of a dataset, which reaches `DataLoader` workers that already run."""

from __future__ import annotations

import os
import sys
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

from arrowpack.util.checks import integer


class Epoch:
    """Only workers follow the process that set it. Any other copy is independent."""

    def __init__(self, number: int = 0) -> None:
        self._number, self._owner, self._shared = number, os.getpid(), RawValue("q", number)

    def get(self) -> int:
        data = sys.modules.get("torch.utils.data")
        return int(self._shared.value) if data and data.get_worker_info() else self._number

    def set(self, epoch: int) -> None:
        if self._owner != os.getpid():
            self._owner, self._shared = os.getpid(), RawValue("q")
        self._number = self._shared.value = integer("epoch", epoch, 0, sys.maxsize)

    def __reduce__(self) -> tuple[Any, ...]:
        """Shared memory can be passed only to a process that is being started."""
        return Epoch, (self.get(),), vars(self) if get_spawning_popen() else None
