"""Building a second model of the same class, on a CPU, beside the user's."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, cast

from arrowpack.torch.internals.attention import BACKEND, plain_backend

KEEPS_KEYS = "store_full_length_kv"
"""Gemma 4 sets it on its last layers, even if no later layer reads their keys."""


def use_plain_kernels(config: Any, model: Any) -> None:
    """Choose attention and experts that need no GPU."""
    setattr(config, BACKEND, plain_backend(model))
    config._experts_implementation = None


def without_zero3() -> AbstractContextManager[None]:
    """Under ZeRO-3, a model with several parts would otherwise shard them as it builds them."""
    from transformers.modeling_utils import set_zero3_state

    return cast(AbstractContextManager[None], set_zero3_state())  # type: ignore[no-untyped-call, unused-ignore]
