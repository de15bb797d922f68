"""Repeating the rows of shared tokens, whose gradients must then be summed.

The paths of a tree can be many times longer than its row. So the backward pass doesn't keep their
values: it gathers them again, or runs the whole layer again.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.utils.checkpoint import checkpoint

from arrowpack.torch import internals

Result = TypeVar("Result")
_SORTED = "arrowpack_sorted"
_SOURCE = "arrowpack_source"
"""The attribute in which gathered paths have their row and their places."""


def repeat_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, whose backward pass sums in float32.

    torch sums in the values' precision. In bfloat16, a sum stops growing after 256 equal terms.
    """
    if not values.requires_grad or values.element_size() >= 4:
        return values.index_select(0, rows)
    if values.is_mps:  # where old versions of torch have no `embedding_bag`
        return values.float().index_select(0, rows).to(values.dtype)
    repeated: Tensor = _RepeatRows.apply(values, rows)  # type: ignore[no-untyped-call, unused-ignore]
    return repeated


class _RepeatRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, rows: Tensor) -> Tensor:
        context.save_for_backward(*_sorted(rows))
        context.shape = values.shape
        return values.index_select(0, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Each row's copies are one bag. `embedding_bag` sums in float32 without a wide copy."""
        rows, copies = context.saved_tensors
        starts = torch.searchsorted(rows, torch.arange(context.shape[0], device=rows.device))
        total = embedding_bag(copies, gradient.reshape(len(rows), -1), starts, mode="sum")
        return total.view(context.shape), None


def _sorted(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in order, and where each one stood. All layers of a call share one sort."""
    if torch.compiler.is_compiling():
        return rows.sort(stable=True)
    if not hasattr(rows, _SORTED):
        setattr(rows, _SORTED, rows.sort(stable=True))
    found: tuple[Tensor, Tensor] = getattr(rows, _SORTED)
    return found


def widened(row: Tensor) -> Tensor:
    """The row in at least float32, so that the gradients of several gathers are summed in that."""
    return row.float() if row.requires_grad and row.element_size() < 4 else row


def gather_paths(row: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """`row[places]` in this dtype. Under `keeping_places`, no graph keeps the result."""
    paths = repeat_rows(row, places.flatten()).to(dtype).contiguous()
    setattr(paths, _SOURCE, (row, places))
    return paths if places.ndim == 1 else torch.unflatten(paths, 0, places.shape)


class _KeptPaths(NamedTuple):
    """How to make a view of gathered paths again."""

    row: Any
    places: Tensor
    dtype: torch.dtype
    view: tuple[Any, ...]
    """The arguments of `as_strided`."""


def keeping_places() -> AbstractContextManager[Any]:
    """Inside, an operation that saves gathered paths for its backward pass saves their places.

    Only the innermost hooks run, so these pass all tensors on to those of a checkpoint.
    """
    outer_pack, outer_unpack = internals.saved_tensors_hooks() or (Tensor.detach, lambda kept: kept)

    def pack(tensor: Tensor) -> Any:
        source = getattr(internals.unchanged_base(tensor), _SOURCE, None)
        if source is None:
            return outer_pack(tensor)
        row, places = source
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return _KeptPaths(outer_pack(row), places, tensor.dtype, view)

    def unpack(kept: Any) -> Any:
        if not isinstance(kept, _KeptPaths):
            return outer_unpack(kept)
        paths = gather_paths(outer_unpack(kept.row), kept.places, kept.dtype)
        return paths.as_strided(*kept.view)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def recomputed(function: Callable[..., Result], *tensors: Tensor) -> Result:
    """Call a function whose backward pass keeps only these arguments, and runs it again."""
    if not torch.is_grad_enabled():
        return function(*tensors)
    result: Result = checkpoint(function, *tensors, use_reentrant=False)
    return result
