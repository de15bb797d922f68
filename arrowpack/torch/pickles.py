"""What a pickled model refers to. See docs/reference/format.md.

A pickle names only `restore`, and the proof runs again at the model's first call. Release 0.3
pickled its private classes instead. The names that end in 3 stand in for those classes.
"""

from __future__ import annotations

import pkgutil
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from arrowpack.torch.internals import REPLICATE

_KINDS = {
    "patch": "arrowpack.torch.engine.patch:Patch",
    "forward": "arrowpack.torch.engine.wrapper:Forward",
    "replicator": "arrowpack.torch.engine.wrapper:Replicator",
    "config view": "arrowpack.torch.engine.adapters.attention:ConfigView",
    "recurrent": "arrowpack.torch.engine.adapters.recurrent:RecurrentAdapter",
    "call note": "arrowpack.torch.engine.adapters.attention:CallNote",
    "adapter check": "arrowpack.torch.engine.adapters.recurrent:AdapterCheck",
    "head rows": "arrowpack.torch.engine.adapters.head:HeadRows",
}
PACKING_3 = "arrowpack_packing"
"""The attribute that release 0.3 gave a backbone."""


def restore(kind: str, *arguments: Any) -> Any:
    """Make the object that a pickle describes. Never rename or move this function."""
    return pkgutil.resolve_name(_KINDS[kind])(*arguments)


class _Route3(NamedTuple):
    module: Any
    hook: Any


class Packing3:
    """It stands in for a backbone's `forward` until the first call, which replaces it."""

    rules: Any
    is_on: bool
    _previous: Any
    _routes: list[_Route3]

    def __call__(self, backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_on:
            pkgutil.resolve_name("arrowpack.torch.engine.patch:patch_of")(backbone)
            return backbone.forward(*args, **kwargs)
        if self._previous:  # a later wrapper holds this object
            return self._previous(*args, **kwargs)
        return type(backbone).forward(backbone, *args, **kwargs)

    def _replicate(self, backbone: Any) -> Any:
        pkgutil.resolve_name("arrowpack.torch.engine.patch:patch_of")(backbone)
        return getattr(backbone, REPLICATE)()

    def remove(self, backbone: torch.nn.Module) -> None:
        self.is_on = False
        attributes = vars(backbone)
        del attributes[PACKING_3], attributes[REPLICATE]
        if getattr(attributes.get("forward"), "__func__", None) is self:
            del attributes["forward"]
            if self._previous:
                attributes["forward"] = self._previous
        for route in self._routes:
            route.hook.remove()


def _ignore_call(*_: Any) -> None:
    pass


def add_modules_of_release_3() -> None:
    modules: Any = sys.modules
    modules["arrowpack.torch.model"] = SimpleNamespace(__path__=[])
    modules["arrowpack.torch.model.packing"] = SimpleNamespace(Packing=Packing3)
    modules["arrowpack.torch.model.calls"] = SimpleNamespace(Rules=SimpleNamespace)
    modules["arrowpack.torch.model.dispatch"] = SimpleNamespace(
        Route=_Route3,
        _ConfigView=lambda config: restore("config view", config),
        _note_call=_ignore_call,
    )
