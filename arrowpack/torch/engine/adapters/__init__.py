"""The parts of a model that need more than the packed row, one module each.

Layers that mix tokens are listed here. `head.py` and `images.py` adapt the two ends of a call. All
other layers treat each token alone, and run on the packed row as they are.
"""

from __future__ import annotations

from typing import Protocol

import torch

from arrowpack.torch.engine.adapters.attention import AttentionAdapter
from arrowpack.torch.engine.adapters.recurrent import RecurrentAdapter
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.wrapper import is_installed


class Adapter(Protocol):
    def matches(self, module: torch.nn.Module, rules: Rules) -> bool: ...

    def attach(self, module: torch.nn.Module) -> None:
        """Make the layer get whole sequences in a packed call."""

    def detach(self, module: torch.nn.Module) -> None:
        """It does nothing to a module that doesn't have this adapter."""


ADAPTERS: tuple[Adapter, ...] = RecurrentAdapter(), AttentionAdapter()
"""The first that matches a layer gets it."""


def attach(backbone: torch.nn.Module, rules: Rules) -> None:
    detach(backbone)
    for module in backbone.modules():
        for adapter in ADAPTERS:
            if adapter.matches(module, rules):
                adapter.attach(module)
                break


def attach_lost(backbone: torch.nn.Module, rules: Rules) -> None:
    """transformers installs its kernels again at each change of mode, which removes a `forward`."""
    mixers = (module for module in backbone.modules() if isinstance(module, rules.mixers))
    if rules.mixers and not all(map(is_installed, mixers)):
        attach(backbone, rules)


def detach(model: torch.nn.Module) -> None:
    for module in model.modules():
        for adapter in ADAPTERS:
            adapter.detach(module)
