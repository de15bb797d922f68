"""`Patch`: all that arrowpack adds to one model, and the way of each call through it."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.recipe import Recipe
from arrowpack.torch.engine import adapters, run, wrapper
from arrowpack.torch.engine.adapters import head
from arrowpack.torch.engine.adapters.images import PIXELS
from arrowpack.torch.engine.guard import Guard, refuse_callers
from arrowpack.torch.engine.hooks import Hook, LaterHooks
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.packed import PACKED, is_our_mask
from arrowpack.torch.engine.plan import PackedCall, plan_call
from arrowpack.torch.engine.reads import OuterCall
from arrowpack.torch.engine.report import Totals
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.sequences import CantPackError, pack_lengths
from arrowpack.torch.engine.wrapper import Call
from arrowpack.torch.pickles import PACKING_3, restore
from arrowpack.torch.proof.packing_proof import problem_with
from arrowpack.torch.proof.problems import Problem
from arrowpack.torch.proof.profile import ModelProfile
from arrowpack.torch.proof.runnable import NotRunnableError, UncheckedError
from arrowpack.torch.proof.state import is_on_trial

_PATCH = "arrowpack_patch"


class _RunningCall(threading.local):
    outer: _Outer | None = None
    """Set while the module around the backbone runs."""


class _Outer(NamedTuple):
    patch: Patch
    reader: OuterCall
    refusal: CantPackError | None = None
    """Why the call can't be packed, if that is already known."""


_thread = _RunningCall()


def patch_of(model: torch.nn.Module) -> Patch | None:
    for module in model.modules():
        if packing := vars(module).get(PACKING_3):
            packing.remove(module)
            patch = patched(model)
            patch.is_enabled = True
            patch.share_prefixes = packing.rules.shares
    return next((vars(own)[_PATCH] for own in model.modules() if _PATCH in vars(own)), None)


def patched(model: torch.nn.Module) -> Patch:
    """The model's patch, which is installed on its outermost model and on its backbone."""
    patch = patch_of(model) or Patch()
    outer = internals.pretrained_in(model) or internals.unwrapped(model)
    for module in (outer, internals.backbone_of(model)):
        if module is not None and _PATCH not in vars(module):
            vars(module)[_PATCH] = patch
            wrapper.install(module, patch)
    return patch


class Patch:
    def __init__(
        self, is_enabled: bool = False, share_prefixes: bool = True, columns: Sequence[str] = ()
    ) -> None:
        self.is_enabled = is_enabled
        """Whether `enable_packing` was called."""
        self.share_prefixes = share_prefixes
        self.columns: Sequence[str] = columns
        """Those that the model's collators read. Empty if it has none."""
        self.profile: ModelProfile | None = None
        """None until the proof has run."""
        self.unproved: list[Recipe] = []
        """Of the collators that were made before the model could run."""
        self.totals = Totals()
        self._hooks = LaterHooks()
        self._guard = Guard()

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("patch", self.is_enabled, self.share_prefixes, tuple(self.columns))

    def __deepcopy__(self, _memo: Any) -> Patch:
        twin = Patch(self.is_enabled, self.share_prefixes, self.columns)
        twin.profile = copy.copy(self.profile)
        twin.unproved = [*self.unproved]
        twin._hooks = self._hooks
        return twin

    @property
    def is_active(self) -> bool:
        return (self.is_enabled or bool(self.columns)) and not is_on_trial()

    @property
    def rules(self) -> Rules | None:
        """None unless the model computes only its distinct real tokens."""
        packing = self.profile.packing if self.profile and self.is_enabled else None
        return packing if isinstance(packing, Rules) else None

    def prove(self, model: torch.nn.Module) -> ModelProfile:
        """The model's profile. The proof runs again only if the model has changed."""
        if self.profile is None or not self.profile.describes(model):
            self.profile = ModelProfile.of(model)
            self._hooks = LaterHooks()
        return self.profile

    def start(self, model: torch.nn.Module, share_prefixes: bool) -> None:
        """`enable`, as the user asks for it: with this setting, and with a new report."""
        self.share_prefixes = share_prefixes
        self.totals = Totals()
        self.enable(model)

    def enable(self, model: torch.nn.Module, warns: bool = True) -> None:
        self.is_enabled = True
        try:
            packing = self.prove(model).packing
        except NotRunnableError:  # such as Liger's layers on a CPU; the first call tries again
            self.profile = None
            return
        if self.rules:
            adapters.attach(internals.backbone_of(model), self.rules)
            return
        adapters.detach(model)
        if warns:
            name = type(internals.pretrained_in(model)).__name__
            warn(
                f"enable_packing leaves {name} as it was, because {packing}. Its results stay "
                "right, but training is no faster."
            )

    def disable(self, model: torch.nn.Module) -> None:
        """The guard stays if the model has a collator."""
        self.is_enabled = False
        adapters.detach(model)
        for module in () if self.columns else model.modules():
            if vars(module).get(_PATCH) is self:
                del vars(module)[_PATCH]
                wrapper.uninstall(module)

    def handle(self, call: Call) -> Any:
        # Neither the backbone of a packed call nor a step of `generate` breaks a compiled graph.
        has_cache = any(call.given.get(name) is not None for name in internals.CACHES)
        is_packed = PACKED in call.given or is_our_mask(call.given.get("attention_mask"))
        if is_packed or (has_cache and torch.compiler.is_compiling()):
            return call.ordinary(**call.given)
        action, *arguments = self._decide(call)
        return action(call, *arguments)

    @internals.uncompiled
    def _decide(self, call: Call) -> tuple[Any, ...]:
        """The function that runs the call, and its other arguments."""
        outer = _thread.outer if _thread.outer and _thread.outer.patch is self else None
        if (outer and not self.rules) or internals.is_generating():
            return _run_ordinary, call.given
        if outer is None:
            refuse_callers(call.given, has_collator=bool(self.columns))
            self._finish_proof(call.original)
        reader = outer.reader if outer else OuterCall(call.module, call.given, Host(call.given))
        if self.rules is None:
            reason = f"The proof failed: {self.profile and self.profile.packing}."
            return _run_outer, self._fall_back(call, reader, reason), _Outer(self, reader)

        if outer and call.given.get("position_ids") is None:
            call = _with_lost_packs(call, reader)
        backbone = call.module if outer else internals.backbone_of(call.module)
        is_whole = call.module is not backbone
        if outer and outer.refusal:
            return self._refused(call, reader, outer.refusal, is_whole)
        try:
            rules = self._rules_for(call, self.rules)
            if is_whole and not (rules.packs_head and head.is_plain_call(call, backbone)):
                return _run_outer, call.given, _Outer(self, reader)
            adapters.attach_lost(backbone, rules)
            hooks = self._hooks.found_in(backbone)
            return self._run_packed, reader, plan_call(call, backbone, rules, reader), hooks
        except CantPackError as error:
            return self._refused(call, reader, error.with_traceback(None), is_whole)

    def _rules_for(self, call: Call, rules: Rules) -> Rules:
        if self.profile and call.given.get(PIXELS) is not None:
            found = self.profile.for_images(call.original, rules)
            if isinstance(found, Problem):
                raise CantPackError(f"images, whose proof failed: {found}")
            rules = found
        return replace(rules, shares=rules.shares and self.share_prefixes)

    def _refused(
        self, call: Call, reader: OuterCall, error: CantPackError, is_whole: bool
    ) -> tuple[Any, ...]:
        if is_whole:  # the backbone's call is guarded and counted
            return _run_outer, call.given, _Outer(self, reader, error)
        return run.run_ordinary, self._fall_back(call, reader, str(error), error.is_loss)

    def _finish_proof(self, model: torch.nn.Module) -> None:
        if self.profile is None:
            try:
                self.prove(model)
            except UncheckedError as error:  # the call itself may still run
                self.profile = ModelProfile.of(model, Problem(str(error).rstrip(".")))
            if self.is_enabled:
                self.enable(model)
        while self.unproved:
            if problem := problem_with(model, self.unproved[-1], self.rules):
                raise InvalidValueError(
                    f"The collator was made before the model could run, and with it {problem}. "
                    "Call Collator.for_model(model) after you move the model to its device."
                )
            self.unproved.pop()

    def _fall_back(
        self, call: Call, reader: OuterCall, reason: str, is_loss: bool = False
    ) -> dict[str, Any]:
        """The arguments for the ordinary path, if that keeps the call's sequences apart."""
        assert self.profile is not None
        told = reason if self.is_enabled else None
        given = self._guard.checked(call, reader.host, self.profile, bool(self.columns), told)
        if self.is_enabled:
            self.totals.add_ordinary(call.given, reader.host, reason, is_loss)
        return given

    def _run_packed(
        self, call: Call, reader: OuterCall, plan: PackedCall, hooks: list[Hook]
    ) -> Any:
        try:
            output = run.run_packed(call, plan, hooks)
        except CantPackError as error:  # a hook or a layer has shown it on the way
            if internals.is_sharded(call.module):
                raise InvalidValueError(f"A sharded model can't go on. {error}") from None
            is_whole = call.module is not internals.backbone_of(call.module)
            action, *arguments = self._refused(call, reader, error.with_traceback(None), is_whole)
        else:
            self.totals.add_packed(plan.layout)
            return output
        return action(call, *arguments)


def _with_lost_packs(call: Call, reader: OuterCall) -> Call:
    """A head such as Mamba's doesn't pass the positions on, which are all that marks packs."""
    if pack_lengths(reader.given, reader.host) is None:
        return call
    return call._replace(given=call.given | {"position_ids": reader.given["position_ids"]})


def _run_ordinary(call: Call, given: dict[str, Any]) -> Any:
    return call.ordinary(**given)


def _run_outer(call: Call, given: dict[str, Any], outer: _Outer) -> Any:
    before = _set_outer(outer)
    try:
        return call.ordinary(**given)
    finally:
        _set_outer(before)


@internals.uncompiled
def _set_outer(outer: _Outer | None) -> _Outer | None:
    before = _thread.outer
    _thread.outer = outer
    return before
