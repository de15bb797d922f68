"""What a kernel gets and gives. Tensors are `(tokens, heads, dim)`.

A sequence's queries are its own tokens, and its keys are those of its path. So a causal sequence is
aligned at the bottom right.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.engine.layout import Layout

SOFTMAX_OPTIONS = ("softcap", "s_aux")
"""What sdpa lacks: a cap on the scores, and attention sinks."""


@dataclass(frozen=True)
class Layer:
    """How one call of an attention module attends."""

    module: Any
    home: str
    """The Python module that has its eager attention."""
    backend: str
    causal: bool
    reach: int | None
    """The greatest distance at which a token sees another."""
    options: dict[str, Any]
    """What the module passes to its attention function."""
    chunk: int | None = None
    """A token sees only its own part of this length."""
    has_blocks: bool = False
    """A token sees as many later ones as the layout's array `ahead` says."""

    @property
    def uses_sdpa(self) -> bool:
        """Whether sdpa gives what its back end gives."""
        is_plain = all(self.options.get(name) is None for name in SOFTMAX_OPTIONS)
        return self.backend == "sdpa" or (self.backend != "eager" and is_plain)

    @property
    def eager(self) -> Any:
        return internals.eager_attention_in(self.home)

    @property
    def dropout(self) -> float:
        return float(self.options.get("dropout") or 0)


class Kernel(NamedTuple):
    name: str
    supports: Callable[[Layer, Tensor, Tensor], bool]
    """It gets the queries and the values."""
    call: Callable[[Layer, Layout, Tensor, Tensor, Tensor], Tensor]
