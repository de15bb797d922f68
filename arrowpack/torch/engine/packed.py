"""How the layout reaches the layers: as an argument, so that a checkpoint's second pass has it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.rules import ImageAttention
from arrowpack.torch.engine.sequences import CantPackError

PACKED = "arrowpack"
"""The name of our attention function, and of the keyword argument that holds a `Packed`."""
_NO_MASK = 1, 1, 0, 0
_layouts: WeakValueDictionary[int, Layout] = WeakValueDictionary()


class _LayoutArray(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    layout: Layout


class Packed:
    """What the layers of a packed call get. FSDP and accelerate would rebuild a dataclass."""

    def __init__(self, layout: Layout, causal: bool, images: ImageAttention | None) -> None:
        self.layout = layout
        self.causal = causal
        self.images = images if "ahead" in layout.arrays else None
        self.head_rows: torch.Tensor | None = None
        """The token that each row of the head reads, if a token has several targets."""
        holder = np.array([id(layout)]).view(_LayoutArray)
        holder.layout = layout
        _layouts[id(layout)] = layout
        self.handle = torch.from_numpy(holder)
        """It stands for the layout in a compiled graph. Its memory keeps the layout alive."""

    def mask(self, device: torch.device) -> torch.Tensor:
        """With a 4-D mask transformers builds none, and attention that isn't ours fails on this.

        It also carries the layout through layers that don't pass keyword arguments on.
        """
        mask = torch.empty(_NO_MASK, dtype=torch.bool, device=device)
        setattr(mask, PACKED, self)
        return mask


def layout_of(handle: torch.Tensor) -> Layout:
    return _layouts[handle.numpy().item()]


def is_our_mask(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 4 and value.shape[2] == 0


def packed_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Packed | None:
    """The `Packed` among a layer's arguments. None in an ordinary call."""
    packed: Packed | None = kwargs.get(PACKED)
    if packed is not None:
        return packed
    for value in (*args, *kwargs.values()):
        if is_our_mask(value):
            if not hasattr(value, PACKED):
                raise InvalidValueError(
                    "A layer got a copy of the attention_mask, which has lost the sequences. Pass "
                    "use_reentrant=False to checkpointing, and keep the model on one device."
                )
            packed = getattr(value, PACKED)
    return packed


class _RunningCall(threading.local):
    is_on_row = False


_thread = _RunningCall()


@internals.uncompiled
def set_on_row(is_on_row: bool) -> bool:
    """Say whether this thread's layers now run on a packed row. It returns what was said before."""
    before = _thread.is_on_row
    _thread.is_on_row = is_on_row
    return before


@contextmanager
def off_row() -> Iterator[None]:
    """For a part of a packed call that gets whole sequences, or images."""
    before = set_on_row(False)
    try:
        yield
    finally:
        set_on_row(before)


def packed_for(layer: object, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Packed | None:
    """`packed_in` for a layer that mixes tokens. On a packed row, it must have got the layout."""
    packed = packed_in(args, kwargs)
    if packed is None and _thread.is_on_row:
        raise CantPackError(f"a layer, {type(layer).__name__}, that isn't told of the sequences")
    return packed
