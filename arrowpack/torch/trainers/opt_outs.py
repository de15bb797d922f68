"""The models and trainers on which `disable_packing` was the last word. `run` leaves them alone."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch

from arrowpack.torch import internals

_opted_out: WeakSet[Any] = WeakSet()


def opt_out(target: Any) -> None:
    _opted_out.update(_parts_of(target))


def opt_in(target: Any) -> None:
    _opted_out.difference_update(_parts_of(target))


def has_opted_out(target: Any) -> bool:
    return any(part in _opted_out for part in _parts_of(target))


def _parts_of(target: Any) -> list[Any]:
    """A trainer may get the model inside another wrapper, or with a head around it."""
    if not isinstance(target, torch.nn.Module):
        return [target]
    models = internals.outermost_models(target)
    return [internals.backbone_of(model) or model for model in models]
