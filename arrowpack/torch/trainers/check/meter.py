"""The time and the memory of one pass, on any device."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from arrowpack.torch import internals


class Meter:
    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.seconds = 0.0
        self.peak_bytes: int | None = None
        """Above the memory that was in use before the pass. None if the device keeps no peak."""
        self._backend = torch.get_device_module(device)
        self.has_peak = hasattr(self._backend, "max_memory_allocated")
        used = {weight.device for weight in model.parameters()}
        self._devices = [other for other in used if other.type == device.type] or [device]

    @contextmanager
    def running(self) -> Iterator[None]:
        self._wait()
        self._reset_peaks()
        before = self._peak()
        start = time.perf_counter()
        yield
        self._wait()
        self.seconds = time.perf_counter() - start
        if self.has_peak:
            self.peak_bytes = self._peak() - before

    def release(self) -> None:
        """Give back the memory of the passes, and keep their peak out of the run's own figures."""
        if self.has_peak:
            self._backend.empty_cache()
        self._reset_peaks()

    def _wait(self) -> None:
        for device in self._devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

    def _reset_peaks(self) -> None:
        if self.has_peak:
            for device in self._devices:
                self._backend.reset_peak_memory_stats(device)

    def _peak(self) -> int:
        if not self.has_peak:
            return 0
        return sum(map(self._backend.max_memory_allocated, self._devices))


class TensorCounter(internals.DispatchMode):  # type: ignore[misc]
    """The peak size of the tensors that operations make, for a CPU. It slows the pass down."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._bytes = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        given = _storages_in([*args, *(kwargs or {}).values()])
        for key, storage in _storages_in([result]).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _storages_in(values: Sequence[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for value in values:
        if isinstance(value, list | tuple):
            found |= _storages_in(value)
        elif type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            storage = value.untyped_storage()
            found[id(storage)] = storage
    return found
