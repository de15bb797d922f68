"""What a kernel gets and gives. Tensors are `(tokens, heads, dim)`.

A sequence's queries are its own tokens, and its keys are those of its path. So a causal sequence is
aligned at the bottom right.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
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
    def kind(self) -> Hashable:
        """All that the choice of a kernel may depend on, beside the tensors."""
        mask = self.causal, self.reach, self.chunk, self.has_blocks
        return self.backend, mask, self.dropout, *self.softmax_options

    @property
    def softmax_options(self) -> list[str]:
        """The `SOFTMAX_OPTIONS` that it uses."""
        return [name for name in SOFTMAX_OPTIONS if self.options.get(name) is not None]

    @property
    def uses_sdpa(self) -> bool:
        """Whether sdpa gives what its back end gives."""
        return self.backend == "sdpa" or (self.backend != "eager" and not self.softmax_options)

    @property
    def eager(self) -> Any:
        return internals.eager_attention_in(self.home)

    @property
    def dropout(self) -> float:
        return float(self.options.get("dropout") or 0)


class Kernel(NamedTuple):
    name: str
    supports: Callable[[Layer, Tensor, Tensor], bool]
    """It gets the queries and the values. A call asks once for each `Layer.kind` and shape."""
    call: Callable[[Layer, Layout, Tensor, Tensor, Tensor], Tensor]
