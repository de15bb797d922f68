"""Running a planned call, and giving its outputs the caller's shape."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from arrowpack.torch import internals
from arrowpack.torch.engine.adapters.images import FEATURES, Tower
from arrowpack.torch.engine.hooks import Hook
from arrowpack.torch.engine.noise import same_neftune
from arrowpack.torch.engine.outputs import unpack_output
from arrowpack.torch.engine.packed import set_on_row
from arrowpack.torch.engine.plan import PackedCall
from arrowpack.torch.engine.wrapper import Call


def run_packed(call: Call, plan: PackedCall, hooks: Sequence[Hook] = ()) -> Any:
    """`hooks` are those that may not edit the call."""
    layout = plan.layout
    arguments = plan.arguments | {"return_dict": True}
    if plan.images:
        tower = Tower(plan.images, layout)
        arguments[FEATURES] = {"image": tower}
    with ExitStack() as stack:
        stack.enter_context(same_neftune(call.module, layout))
        for hook in hooks:
            stack.enter_context(hook.watched())
        stack.callback(set_on_row, set_on_row(True))
        output = layout.recording.replay() if layout.recording else None
        if output is None:
            output = call.ordinary(**arguments)
    unpack_output(output, layout, call.module)
    if plan.images and "image_outputs" in output:
        output["image_outputs"] = tower.for_caller
    return _as_asked(output, call)


def run_ordinary(call: Call, given: dict[str, Any]) -> Any:
    """A packed call runs the pooler twice. So does this, since ZeRO-3's ranks must do the same."""
    if getattr(call.module, "pooler", None) is None:
        return call.ordinary(**given)
    output = call.ordinary(**given | {"return_dict": True})
    if "pooler_output" in output:
        output["pooler_output"] = internals.pooler_output(call.module, output["last_hidden_state"])
    return _as_asked(output, call)


def _as_asked(output: Any, call: Call) -> Any:
    as_dict = call.given.get("return_dict")
    if as_dict is None:
        as_dict = getattr(call.module.config, "return_dict", True)
    return output if as_dict else output.to_tuple()
