"""The copies between a device and the host. A call makes at most one each way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.trees import TreeIds
from arrowpack.util.arrays import Ints, offsets_of

_READ = ("_ids", "attention_mask", "labels", "_thw", *BOUNDARIES[:2])
"""The ends of the names of the inputs whose values decide a layout."""


class Hint(int):
    """A batch's `max_length_q`, from a collator that found no prefix to share.

    It brings the positions to the model on the host, because nothing moves a number to a device.
    """

    positions: Ints


def hinted_positions(given: Mapping[str, Any]) -> Ints | None:
    """The positions that a `Hint` brings. None if the batch was since sliced, or given a mask."""
    hint = given.get(BOUNDARIES[2])
    positions = given.get("position_ids")
    if not isinstance(hint, Hint) or positions is None or given.get("attention_mask") is not None:
        return None
    return hint.positions if hint.positions.shape == positions.shape else None


class Host:
    """The values of one call's inputs. The first that is asked for brings all others."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._waiting = [
            value
            for name, value in given.items()
            if name.endswith(_READ) and isinstance(value, torch.Tensor) and value.ndim <= 3
        ]
        self._known: list[tuple[torch.Tensor, Ints]] = []

    def __getitem__(self, tensor: torch.Tensor) -> Ints:
        """The tensor as integers. A fraction becomes -1."""
        for known, values in self._known:
            if _is_same(known, tensor):
                return values
        tensors = {id(value): value for value in (tensor, *self._waiting)}.values()
        self._waiting = []
        flat = [_as_integers(value).to(tensor.device).flatten() for value in tensors]
        parts = np.split(torch.cat(flat).cpu().numpy(), offsets_of(_sizes(flat))[1:-1])
        for value, part in zip(tensors, parts, strict=True):
            self._known.append((value, part.reshape(value.shape)))
        return self[tensor]


def _is_same(known: torch.Tensor, tensor: torch.Tensor) -> bool:
    """The ids of tree packs are asked for under two types."""
    return known is tensor or (
        isinstance(known, TreeIds) and known.device == tensor.device and known.is_set_to(tensor)
    )


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    integers = tensor.detach().long()
    return integers.where(integers == tensor, -1) if tensor.is_floating_point() else integers


def to_device(arrays: Mapping[str, Ints], device: torch.device) -> dict[str, torch.Tensor]:
    if device.type == "cpu":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    return in_one_copy(arrays, device)


def in_one_copy(arrays: Mapping[str, Ints], device: torch.device) -> dict[str, torch.Tensor]:
    """Send all arrays together. They leave from pinned memory, so the host doesn't wait."""
    sizes = _sizes(list(arrays.values()))
    is_pinned = device.type == "cuda"
    joined = torch.empty(sizes.sum(), dtype=torch.int64, device="cpu", pin_memory=is_pinned)
    np.concatenate(list(arrays.values()), out=joined.numpy())
    parts = torch.split(joined.to(device, non_blocking=is_pinned), sizes.tolist())
    return dict(zip(arrays, parts, strict=True))


def _sizes(vectors: list[Any]) -> Ints:
    return np.array([len(vector) for vector in vectors])
