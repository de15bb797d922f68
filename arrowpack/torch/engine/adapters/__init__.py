"""The parts of a model that need more than the packed row, one module each.

Layers that mix tokens are listed here. `head.py` and `images.py` adapt the two ends of a call. All
other layers treat each token alone, and run on the packed row as they are.
"""

from __future__ import annotations

from typing import Protocol

import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.adapters.attention import AttentionAdapter
from arrowpack.torch.engine.adapters.head import HeadRows
from arrowpack.torch.engine.adapters.recurrent import RecurrentAdapter
from arrowpack.torch.engine.rules import Rules


class Adapter(Protocol):
    def matches(self, module: torch.nn.Module, rules: Rules) -> bool: ...

    def attach(self, module: torch.nn.Module) -> None:
        """Make the layer get whole sequences in a packed call. It may be called again."""

    def detach(self, module: torch.nn.Module) -> None:
        """It does nothing to a module that doesn't have this adapter."""


ADAPTERS: tuple[Adapter, ...] = RecurrentAdapter(), AttentionAdapter()
"""The first that matches a layer gets it."""


def attach(backbone: torch.nn.Module, rules: Rules) -> None:
    """Give each layer its adapter, unless it still has it. Other threads may be calling it."""
    for module in backbone.modules():
        chosen = next((adapter for adapter in ADAPTERS if adapter.matches(module, rules)), None)
        for adapter in ADAPTERS:
            if adapter is chosen:
                adapter.attach(module)
            else:
                adapter.detach(module)
    if not internals.has_hook(backbone, HeadRows):
        backbone.register_forward_hook(HeadRows(), with_kwargs=True)


def detach(model: torch.nn.Module) -> None:
    for module in model.modules():
        internals.remove_hooks(module, HeadRows)
        for adapter in ADAPTERS:
            adapter.detach(module)
