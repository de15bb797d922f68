"""Running a model of any precision in float32, without a copy of its weights.

In bfloat16, rounding explains an error of 6%. That hides real faults, and a router's near ties look
like faults. So each operation of a trial gets its arguments in float32.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from arrowpack.torch import internals

_FLOAT32_TOLERANCE = 3e-5
_HALF = (torch.bfloat16, torch.float16)
_aten = torch.ops.aten
_LOOKUPS = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)
"""They only copy a small part of their first argument."""
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class InFloat32(internals.DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.has_widened = False
        """Whether any operation would have used a lower precision."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.is_view:
            return operation(*args, **kwargs)
        is_in_place = internals.is_in_place(operation)
        kept = 1 if is_in_place or operation in _LOOKUPS else 0
        args = (*args[:kept], *map(self._widened, args[kept:]))
        result = operation(*args, **{name: self._widened(value) for name, value in kwargs.items()})
        return result if is_in_place else self._widened(result)

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.Tensor) and value.dtype in _HALF:
            self.has_widened = True
            return value.float()
        if isinstance(value, torch.dtype) and value in _HALF:
            self.has_widened = True
            return torch.float32
        return value


@contextmanager
def wide_convolutions(model: torch.nn.Module) -> Iterator[None]:
    """A convolution compares the dtypes of its input and its bias before `InFloat32` sees them."""
    with ExitStack() as stack:
        for layer in model.modules():
            bias = layer.bias if isinstance(layer, _CONVOLUTIONS) else None
            if isinstance(bias, torch.nn.Parameter) and bias.dtype in _HALF:
                stack.callback(layer.register_parameter, "bias", bias)
                layer.register_parameter("bias", torch.nn.Parameter(bias.detach().float(), False))
                stack.enter_context(layer.register_forward_pre_hook(_wide_inputs))
        yield


def _wide_inputs(_layer: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        value.float() if getattr(value, "dtype", None) in _HALF else value for value in inputs
    )


def float32_tolerance(device: torch.device) -> float:
    """The relative error of a token's output that rounding explains. A GPU may use TF32."""
    return _FLOAT32_TOLERANCE if device.type == "cpu" else _tolerance_of(torch.float16)


def lowest_tolerance(model: torch.nn.Module, device: torch.device) -> float:
    """The same, for the lowest precision in which the model may compute."""
    dtypes = {weight.dtype for weight in model.parameters()} & {*_HALF}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    # Quantised layers compute in a precision of their own, which their weights don't show.
    if internals.has_mixed_precision(model) or internals.is_quantised(model):
        dtypes.add(torch.bfloat16)
    return max([float32_tolerance(device), *map(_tolerance_of, dtypes)])


def _tolerance_of(dtype: torch.dtype) -> float:
    return 8 * torch.finfo(dtype).eps
