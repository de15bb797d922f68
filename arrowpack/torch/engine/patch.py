"""`Patch`: what arrowpack installs on one model."""

from __future__ import annotations

import copy
from typing import Any

import torch

from arrowpack.torch import internals
from arrowpack.torch.engine import adapters, dispatch, wrapper
from arrowpack.torch.engine.state import ModelState
from arrowpack.torch.pickles import PACKING_3, restore
from arrowpack.torch.proof.changes import Copies
from arrowpack.torch.proof.state import is_on_trial

_PATCH = "arrowpack_patch"


def patch_of(model: torch.nn.Module) -> Patch | None:
    for module in model.modules():
        if packing := vars(module).get(PACKING_3):
            packing.remove(module)
            patch = patched(model)
            patch.is_enabled = True
            patch.share_prefixes = packing.rules.shares
    patches = (vars(module)[_PATCH] for module in model.modules() if _PATCH in vars(module))
    return next(patches, None)


def patched(model: torch.nn.Module) -> Patch:
    """The model's patch, which is installed on its outermost model and on its backbone."""
    patch = patch_of(model) or Patch()
    outer = internals.pretrained_in(model) or internals.unwrapped(model)
    for module in (outer, internals.backbone_of(model)):
        if module is not None and _PATCH not in vars(module):
            vars(module)[_PATCH] = patch
            wrapper.install(module, patch)
    return patch


class Patch(ModelState):
    """The `Handler` of the model's calls."""

    @property
    def is_active(self) -> bool:
        return (self.is_enabled or bool(self.columns)) and not is_on_trial()

    def handle(self, call: wrapper.Call) -> Any:
        return dispatch.handle(self, call)

    def disable(self, model: torch.nn.Module) -> None:
        self.is_enabled = False
        self.forget_proofs()
        adapters.detach(model)
        if self.columns:  # the guard stays for the model's collators
            return
        for module in model.modules():
            if vars(module).get(_PATCH) is self:
                del vars(module)[_PATCH]
                wrapper.uninstall(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("patch", self.is_enabled, self.share_prefixes, tuple(self.columns))

    def __deepcopy__(self, memo: dict[int, Any]) -> Patch:
        """The copy may be changed before its first call, so that call confirms it."""
        twin = memo[id(self)] = Patch(self.is_enabled, self.share_prefixes, self.columns)
        twin.profile = copy.copy(self.profile)
        twin.unproved = [*self.unproved]
        twin.padding_judge = self.padding_judge
        if copies := self._copied_modules(memo):
            self.share_proofs(twin, copies)
        return twin

    def _copied_modules(self, memo: dict[int, Any]) -> Copies:
        """For each module of the model, its copy. Empty if only a part is being copied."""
        model = self.model
        if model is None or id(model) not in memo:
            return {}
        # The backbone holds the patch too, so `deepcopy` may not have reached the head yet.
        for child in model.children():
            copy.deepcopy(child, memo)
        return {module: memo.get(id(module), module) for module in model.modules()}
