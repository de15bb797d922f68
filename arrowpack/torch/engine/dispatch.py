"""The way of one call through a model: decide, plan, run, restore.

A model's call comes here twice: for the module with the head, and then for its backbone.

    the head's call ---> PackedRun        the whole model runs on the packed row
          |
          +-----------> HeadRun           the head runs on the caller's shape, and
                           |
    the backbone's call <--+--> PackedRun
                           +--> OrdinaryRun, after the guard
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace
from typing import Any

import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.engine.adapters import head
from arrowpack.torch.engine.adapters.images import PIXELS
from arrowpack.torch.engine.hooks import Hook
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.noise import has_neftune, neftune_for_each_sequence
from arrowpack.torch.engine.packed import PACKED, is_our_mask
from arrowpack.torch.engine.plan import PackedCall, plan_call
from arrowpack.torch.engine.reads import OuterCall
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.run import run_ordinary, run_packed
from arrowpack.torch.engine.sequences import CantPackError, pack_lengths
from arrowpack.torch.engine.state import ModelState
from arrowpack.torch.engine.trees import checked_tree_call, is_tree
from arrowpack.torch.engine.wrapper import Call
from arrowpack.torch.proof.probe import Problem
from arrowpack.torch.trainers.callers import refuse_callers

_SKIPS_BACKBONE = "The model doesn't call the forward that its backbone had at enable_packing."


@dataclass
class UntouchedRun:
    """The call is not ours to change, or the call around it has been guarded."""


@dataclass
class HeadRun:
    """The module around the backbone runs as it is."""

    arguments: dict[str, Any]
    state: ModelState
    reader: OuterCall
    is_guarded: bool = False
    """Whether the guard has passed the call. Otherwise the backbone's call is still to decide."""
    refusal: CantPackError | None = None
    """Why the backbone's call can't be packed, if that is already known."""
    has_reached_backbone: bool = False


@dataclass
class OrdinaryRun:
    """The backbone runs without packing, with the arguments that the guard has passed."""

    arguments: dict[str, Any]


@dataclass
class PackedRun:
    plan: PackedCall
    reader: OuterCall
    hooks: list[Hook]
    """The hooks that may watch the call, but not edit it."""


Decision = UntouchedRun | HeadRun | OrdinaryRun | PackedRun


class _RunningHead(threading.local):
    head: HeadRun | None = None


_thread = _RunningHead()


def handle(state: ModelState, call: Call) -> Any:
    # Neither the backbone of a packed call nor a step of `generate` breaks a compiled graph.
    has_cache = any(call.given.get(name) is not None for name in internals.CACHES)
    is_packed = PACKED in call.given or is_our_mask(call.given.get("attention_mask"))
    if is_packed or (has_cache and torch.compiler.is_compiling()):
        return call.ordinary(**call.given)
    call, decision = _decided(state, call)
    if state.columns and has_neftune(call.module) and not isinstance(decision, UntouchedRun):
        with neftune_for_each_sequence(call):
            return _run(state, call, decision)
    return _run(state, call, decision)


@internals.uncompiled
def _decided(state: ModelState, call: Call) -> tuple[Call, Decision]:
    """The call with all that marks its packs, and the way in which it runs."""
    outer = _thread.head
    if outer is not None and outer.state is state:
        outer.has_reached_backbone = True
        if outer.is_guarded:
            return call, UntouchedRun()
        call = _with_lost_packs(call, outer.reader)
        return call, _decide_for_backbone(state, call, outer)
    if is_tree(call.given):
        call = checked_tree_call(call)
    return call, _decide(state, call)


def _decide(state: ModelState, call: Call) -> Decision:
    if internals.is_generating():
        return UntouchedRun()
    if internals.is_in_function_transform():
        return _decide_in_transform(state, call)

    refuse_callers(call.given, has_collator=bool(state.columns))
    state.confirm(call.original)
    reader = OuterCall(call.module, call.given, Host(call.given))
    if state.rules is None:
        return _guarded_head(state, call, reader, state.why_not_packed)
    if state.skips_backbone and call.original is not state.backbone:
        return _guarded_head(state, call, reader, _SKIPS_BACKBONE)
    return _plan(state, call, reader)


def _decide_for_backbone(state: ModelState, call: Call, outer: HeadRun) -> Decision:
    if outer.refusal is not None:
        return _without_packing(state, call, outer.reader, outer.refusal)
    return _plan(state, call, outer.reader)


def _decide_in_transform(state: ModelState, call: Call) -> Decision:
    """Under `vmap` and the like, no value of a tensor can be read, so no pack can be found."""
    if state.columns and call.given.get("position_ids") is not None:
        raise InvalidValueError(
            "Under torch.func, the sequences of a packed batch can't be kept apart. Make the "
            "batches with Collator.for_model(model, packed=False)."
        )
    return UntouchedRun()


def _plan(state: ModelState, call: Call, reader: OuterCall) -> Decision:
    is_backbone = call.original is state.backbone
    backbone = call.module if is_backbone else state.backbone_of(call.module)
    try:
        rules = _rules_for(state, call)
        if not is_backbone and not _packs_head(state, call, rules):
            return HeadRun(call.given, state, reader)
        hooks = state.unproved_hooks()
        judge = state.padding_judge
        plan = plan_call(call, backbone, rules, reader, is_trial=bool(judge and judge.is_on_trial))
        if judge and "padding" in plan.layout.arrays:
            plan.layout.on_padding = judge.permit(state, reader)
            plan.layout.recording = judge.recording_of(call)
        return PackedRun(plan, reader, hooks)
    except CantPackError as error:
        return _without_packing(state, call, reader, error.with_traceback(None))


def _rules_for(state: ModelState, call: Call) -> Rules:
    rules = state.rules
    assert rules is not None
    assert state.profile is not None
    if call.given.get(PIXELS) is not None:
        found = state.profile.for_images(call.original, rules)
        if isinstance(found, Problem):
            raise CantPackError(f"images, whose proof failed: {found}")
        rules = found
    if is_tree(call.given) and (problem := state.profile.problem_of_trees(call.original, rules)):
        raise CantPackError(f"tree packs, whose proof failed: {problem}")
    if state.columns and call.given.get("position_ids") is not None and has_neftune(call.module):
        return replace(rules, shares=False)  # a token's noise depends on its sequence's length
    return replace(rules, shares=rules.shares and state.share_prefixes)


def _packs_head(state: ModelState, call: Call, rules: Rules) -> bool:
    return rules.packs_head and not state.is_head_watched and head.is_plain_call(call)


def _without_packing(
    state: ModelState, call: Call, reader: OuterCall, refusal: CantPackError
) -> Decision:
    if call.original is not state.backbone:  # the backbone's call is guarded and counted
        return HeadRun(call.given, state, reader, refusal=refusal)
    return OrdinaryRun(_guarded(state, call, reader, str(refusal), refusal.could_save_time))


def _guarded_head(state: ModelState, call: Call, reader: OuterCall, reason: str) -> HeadRun:
    return HeadRun(_guarded(state, call, reader, reason), state, reader, is_guarded=True)


def _guarded(
    state: ModelState, call: Call, reader: OuterCall, reason: str, could_save_time: bool = False
) -> dict[str, Any]:
    """The arguments for the ordinary path, if that keeps the call's sequences apart."""
    assert state.profile is not None
    told = reason if state.is_enabled else None
    given = state.guard.checked(call, reader.host, state.profile, bool(state.columns), told)
    if state.is_enabled:
        state.totals.add_ordinary(call.given, reader.host, reason, could_save_time)
    return given


def _with_lost_packs(call: Call, reader: OuterCall) -> Call:
    """A head such as Mamba's doesn't pass the positions on, which are all that marks packs."""
    has_tree = is_tree(reader.given)
    is_lost = call.given.get("position_ids") is None
    if is_lost and (has_tree or pack_lengths(reader.given, reader.host) is not None):
        call = call._replace(given=call.given | {"position_ids": reader.given["position_ids"]})
    return checked_tree_call(call) if has_tree else call


def _run(state: ModelState, call: Call, decision: Decision) -> Any:
    # `isinstance`, because torch.compile can't trace the class patterns of `match`.
    if isinstance(decision, PackedRun):
        return _run_packed(state, call, decision)
    if isinstance(decision, HeadRun):
        return _run_head(state, call, decision)
    if isinstance(decision, OrdinaryRun):
        return run_ordinary(call, decision.arguments)
    return call.ordinary(**call.given)


def _run_packed(state: ModelState, call: Call, decision: PackedRun) -> Any:
    try:
        output = run_packed(call, decision.plan, decision.hooks)
    except CantPackError as error:  # a hook or a layer has shown it on the way
        refusal = error.with_traceback(None)
    else:
        state.totals.add_packed(decision.plan.layout)
        return output
    if internals.is_sharded(call.module):  # the other ranks are in the middle of the call
        raise InvalidValueError(f"A sharded model can't go on. {refusal}")
    return _run(state, call, _without_packing(state, call, decision.reader, refusal))


def _run_head(state: ModelState, call: Call, decision: HeadRun) -> Any:
    before = _set_running_head(decision)
    try:
        output = call.ordinary(**decision.arguments)
    finally:
        _set_running_head(before)
    again = _after_head(state, call, decision)
    return output if again is None else _run_head(state, call, again)


@internals.uncompiled
def _after_head(state: ModelState, call: Call, done: HeadRun) -> HeadRun | None:
    """If nothing has guarded the call, the guard sees it now. A call with packs must run again."""
    if done.is_guarded or done.has_reached_backbone:
        return None
    state.skips_backbone = True
    guarded = _guarded_head(state, call, done.reader, _SKIPS_BACKBONE)
    has_packs = is_tree(call.given) or pack_lengths(call.given, done.reader.host) is not None
    return guarded if has_packs else None


@internals.uncompiled
def _set_running_head(head: HeadRun | None) -> HeadRun | None:
    before = _thread.head
    _thread.head = head
    return before
