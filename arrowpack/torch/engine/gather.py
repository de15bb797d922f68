"""Repeating the rows of shared tokens, whose gradients must then be summed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_VALUES_AT_ONCE = 1 << 26
"""It bounds the float32 copy of a gradient, which is large for logits."""


def repeat_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, whose backward pass sums in float32.

    torch sums in the values' precision. In bfloat16, a sum stops growing after 256 equal terms.
    """
    if values.requires_grad and values.element_size() < 4:
        repeated: Tensor = _RepeatRows.apply(values, rows)  # type: ignore[no-untyped-call, unused-ignore]
        return repeated
    return values.index_select(0, rows)


class _RepeatRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        context.shape = values.shape
        return values.index_select(0, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        [rows] = context.saved_tensors
        total = gradient.new_zeros(context.shape, dtype=torch.float32)
        step = max(_VALUES_AT_ONCE // gradient[0].numel(), 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            total.index_add_(0, rows[part], gradient[part].float())
        return total.to(gradient.dtype), None
