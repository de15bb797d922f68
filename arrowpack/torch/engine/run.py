"""Running a planned call, and giving its outputs the caller's shape."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.adapters.images import FEATURES, Tower
from arrowpack.torch.engine.hooks import Hook
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.noise import same_neftune
from arrowpack.torch.engine.packed import set_on_row
from arrowpack.torch.engine.plan import PackedCall
from arrowpack.torch.engine.reads import watch_padding
from arrowpack.torch.engine.refill import with_refill
from arrowpack.torch.engine.sequences import CantPackError
from arrowpack.torch.engine.wrapper import Call


def run_packed(call: Call, plan: PackedCall, hooks: Sequence[Hook] = ()) -> Any:
    """Run a planned call. The `hooks` may watch it, but not edit it."""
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
    _unpack_output(output, layout, call.module)
    if plan.images and "image_outputs" in output:
        output["image_outputs"] = tower.for_caller
    if plan.refills:
        output = with_refill(output, call, layout)
    return _as_asked(output, call)


def run_ordinary(call: Call, given: dict[str, Any]) -> Any:
    """Run a call without packing.

    Like a packed call, it runs the pooler twice, since all ranks of ZeRO-3 must do the same.
    """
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


@internals.uncompiled
def _unpack_output(output: Any, layout: Layout, backbone: Any) -> None:
    """Change the fields of a `ModelOutput` in place."""
    if layout.recording:
        layout.recording.keep(output)
    done: dict[int, torch.Tensor] = {}  # the last hidden state stands twice
    for name, value in list(output.items()):
        if name not in ("pooler_output", "loss"):
            output[name] = _unpack_field(name, value, layout, done)
    if "pooler_output" in output:
        output["pooler_output"] = internals.pooler_output(backbone, output["last_hidden_state"])


def _unpack_field(name: str, value: Any, layout: Layout, done: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_unpack_field(name, part, layout, done) for part in value)
    if not isinstance(value, torch.Tensor):
        return getattr(value, "unpacked", value)  # a cache
    if id(value) not in done:
        done[id(value)] = _unpack(name, value, layout)
    return done[id(value)]


def _unpack(name: str, value: torch.Tensor, layout: Layout) -> torch.Tensor:
    if name == "logits" and "head_rows" in layout.arrays:  # its first rows are the row's tokens
        return _unpack_row(value, layout)
    if value.ndim == 2 and len(value) == layout.size:  # routers see the batch flattened
        return _cells_of(value, layout)
    if value.shape[:2] == (1, layout.size):
        return _unpack_row(value, layout)
    if value.shape[1:3] == (1, layout.size):  # Gemma 3n has several streams
        return torch.stack([_unpack(name, item, layout) for item in value])
    raise CantPackError(f"an output {name!r} that has no value per token")


def _unpack_row(row: torch.Tensor, layout: Layout) -> torch.Tensor:
    cells = _cells_of(row.squeeze(0), layout)
    if cells.requires_grad and "padding" in layout.arrays and layout.on_padding is None:
        watch_padding(cells, layout.on(cells.device)["padding"])
    return torch.unflatten(cells, 0, layout.shape)


def _cells_of(tokens: torch.Tensor, layout: Layout) -> torch.Tensor:
    """From `(size, ...)` to `(batch * width, ...)`."""
    cells = layout.select("cells", tokens)
    if layout.on_padding is not None:
        layout.on_padding(cells, layout.on(cells.device)["padding"], tokens)
    return cells
