"""The cache that a packed call returns. Importing this imports transformers.

Most callers never read it, so it is filled at its first use. There are two ways to fill it:

    `UnpackingCache`   has the keys and values of the packed row, and copies them to each cell
    `Refill`           runs the call again without packing, where those keys would not do
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from transformers import DynamicCache

from arrowpack.errors import InvalidTypeError
from arrowpack.torch import internals
from arrowpack.torch.engine.layout import Layout

_FIELDS = frozenset(vars(DynamicCache()))
_FILL = "arrowpack_fill"
_filling = threading.RLock()


class DeferredCache(DynamicCache):
    """It has no fields. The first read of one fills it, and makes it a plain `DynamicCache`."""

    @classmethod
    def of(cls, fill: Callable[[], DynamicCache]) -> DeferredCache:
        """`fill` will run with the modes of autograd that are on now."""
        is_inference = torch.is_inference_mode_enabled()
        has_grad = torch.is_grad_enabled()

        def fill_as_now() -> DynamicCache:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                return fill()

        cache = cls.__new__(cls)
        setattr(cache, _FILL, fill_as_now)
        return cache

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:  # accelerate asks each output for `dtype` and `to`
            raise AttributeError(f"'DynamicCache' object has no attribute {name!r}")
        _fill(self)
        return getattr(self, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        _fill(self)
        return self.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return "DynamicCache(filled at its first use)"


@internals.uncompiled
def _fill(cache: DynamicCache) -> None:
    with _filling:
        fields = vars(cache)
        if _FILL in fields:  # otherwise another thread came first, or DataParallel has built it
            filled = fields[_FILL]()
            if type(filled) is not DynamicCache:  # the proof finds that, and rules a `Refill` out
                raise InvalidTypeError(f"A {type(filled).__name__} can't be filled later.")
            fields |= vars(filled) | fields  # what the caller has set since stays
            del fields[_FILL]
        cache.__class__ = DynamicCache


class UnpackingCache(DynamicCache):
    """The layers of a packed call write to it. It stays empty, and gives them their keys back."""

    def __init__(self, config: Any, layout: Layout, is_deferred: bool) -> None:
        super().__init__(config=config)
        self._config = config
        self._layout = layout
        self._updates: list[tuple[Any, ...]] = []
        self._filled = None if is_deferred else DynamicCache(config=config)

    def update(  # type: ignore[override]
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._filled is None:
            self._updates.append((keys, values, args, kwargs))
        else:
            self._filled.update(self._cells(keys), self._cells(values), *args, **kwargs)
        return keys, values

    @property
    def unpacked(self) -> DynamicCache:
        """The cache that the ordinary call would return."""
        return DeferredCache.of(self._unpack) if self._filled is None else self._filled

    def _unpack(self) -> DynamicCache:
        cache = DynamicCache(config=self._config)
        for keys, values, args, kwargs in self._updates:
            cache.update(self._cells(keys), self._cells(values), *args, **kwargs)
        return cache

    def _cells(self, row: torch.Tensor) -> torch.Tensor:
        return self._layout.unpack(row[0].transpose(0, 1)).transpose(1, 2)
