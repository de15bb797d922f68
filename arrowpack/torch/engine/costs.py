"""What packing costs and saves, in floating-point operations of one layer's training step.

Choices come from these counts and never from a clock, so a run repeats.
"""

from __future__ import annotations

import torch

_CPU_CALL = 1e7
_GPU_CALL = 2e10
"""`python -m benchmarks.gpu costs` measures this and `_GATHERING`."""
_GATHERING = 1 / 16
"""A bound on the part of a layer's time that it takes to gather its sequences."""
_LEAST_SHARED = 1 / 32


def cost_of_call(device: torch.device) -> float:
    """What the device could compute while the host makes one more call of a kernel."""
    return _CPU_CALL if device.type == "cpu" else _GPU_CALL


def is_worth_sharing(shared: int, tokens: int) -> bool:
    """Sharing only each first token would change the row's size at each step, for nothing."""
    return shared >= _LEAST_SHARED * tokens


def is_worth_packing(saved: int, cells: int, width: int, device: torch.device) -> bool:
    """`width` is the model's hidden size."""
    per_token = 72 * width**2 + 5000 * width  # the matrices, and the operations between them
    return saved > _GATHERING * cells and saved * per_token >= 2 * cost_of_call(device)
