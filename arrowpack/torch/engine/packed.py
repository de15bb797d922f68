"""How the layout reaches the layers: as an argument, so that a checkpoint's second pass has it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.rules import ImageAttention

PACKED = "arrowpack"
"""The name of our attention function, and of the keyword argument that holds a `Packed`."""
_NO_MASK = 1, 1, 0, 0
_layouts: WeakValueDictionary[int, Layout] = WeakValueDictionary()


class _Holder(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    layout: Layout


class Packed:
    """What the layers of a packed call get. FSDP and accelerate would rebuild a dataclass."""

    def __init__(self, layout: Layout, causal: bool, images: ImageAttention | None) -> None:
        self.layout = layout
        self.causal = causal
        self.images = images if "ahead" in layout.arrays else None
        holder = np.array([id(layout)]).view(_Holder)
        holder.layout = _layouts[id(layout)] = layout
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
    """None in an ordinary call."""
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
