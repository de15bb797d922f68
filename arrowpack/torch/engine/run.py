"""Running a planned call, and giving its outputs the caller's shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from arrowpack.torch import internals
from arrowpack.torch.engine.hooks import Hook
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.outputs import unpack_output
from arrowpack.torch.engine.plan import PackedCall
from arrowpack.torch.engine.wrapper import Call


def run_packed(call: Call, plan: PackedCall, hooks: Sequence[Hook] = ()) -> Any:
    """`hooks` are those that the proof hasn't seen."""
    layout = plan.layout
    features, image_outputs = plan.images.run_tower(layout) if plan.images else ({}, None)
    with ExitStack() as stack:
        stack.enter_context(_same_noise(call.module, layout))
        for hook in hooks:
            stack.enter_context(hook.watched())
        output = call.ordinary(**plan.arguments | features | {"return_dict": True})
    unpack_output(output, layout, call.module)
    if "image_outputs" in output:
        output["image_outputs"] = image_outputs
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


@contextmanager
def _same_noise(backbone: Any, layout: Layout) -> Iterator[None]:
    """`Trainer`'s NEFTune divides its noise by the square root of the row's width."""
    embedding = backbone.get_input_embeddings()
    alpha = getattr(embedding, "neftune_noise_alpha", None)
    if alpha is not None:
        embedding.neftune_noise_alpha = alpha * (layout.size / layout.shape[1]) ** 0.5
    try:
        yield
    finally:
        if alpha is not None:
            embedding.neftune_noise_alpha = alpha
