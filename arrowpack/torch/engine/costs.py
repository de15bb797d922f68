"""What packing costs and saves, in floating-point operations of one layer's training step.

Choices come from these counts and never from a clock, so a run repeats.
"""

from __future__ import annotations

from typing import NamedTuple

import torch


class Costs(NamedTuple):
    call: float
    """What the device could compute while the host makes one more call of a kernel."""
    gathering: float
    """The part of a layer's time that it takes to gather its sequences."""


CPU = Costs(call=1e7, gathering=1 / 16)
GPU = Costs(call=2e10, gathering=1 / 8)
_LEAST_SHARED = 1 / 32


def costs_on(device: torch.device) -> Costs:
    return CPU if device.type == "cpu" else GPU


def is_worth_sharing(shared: int, tokens: int) -> bool:
    """Sharing only each first token would change the row's size at each step, for nothing."""
    return shared >= _LEAST_SHARED * tokens


def is_worth_packing(saved: int, cells: int, width: int, device: torch.device) -> bool:
    """`width` is the model's hidden size."""
    costs = costs_on(device)
    per_token = 72 * width**2 + 5000 * width  # the matrices, and the operations between them
    return saved > costs.gathering * cells and saved * per_token >= 2 * costs.call
