"""`Packing`: what stands in for the `forward` of a model's backbone.

It is no hook, because PEFT and sentence-transformers call `forward` directly. The head and the loss
get the shapes that they always got, so they need no change.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from arrowpack.errors import InvalidValueError
from arrowpack.torch.batching.link import PACKING
from arrowpack.torch.checking.backends import attention_modules
from arrowpack.torch.model.calls import CACHES, Rules, has_packs, pack_call
from arrowpack.torch.model.dispatch import known_backend, route
from arrowpack.torch.model.layout import Layout
from arrowpack.torch.model.outputs import unpack_output
from arrowpack.torch.model.sequences import CantPackError

_REPLICATE = "_replicate_for_data_parallel"
PackedCall = tuple[dict[str, Any], Layout]


def backbone_of(model: torch.nn.Module) -> Any:
    """The module from `input_ids` to hidden states, if any. `base_model` may include the head."""
    for one in model.modules():
        if (
            isinstance(one, PreTrainedModel)
            and one.base_model is one
            and "input_ids" in inspect.signature(type(one).forward).parameters
            and one.get_output_embeddings() is None  # type: ignore[no-untyped-call]
            and [*dict(one.named_children())] != ["decoder"]  # OPT's head skips such a wrapper
        ):
            return one
    return None


class Packing:
    def __init__(self, backbone: Any, rules: Rules) -> None:
        """Change the backbone, until `remove`."""
        self.rules, self.is_on = rules, True
        self._class, self._previous = type(backbone), vars(backbone).get("forward")
        self._names = tuple(self.__signature__.parameters)[1:]
        self._routes = [route(module) for module in attention_modules(backbone)]
        self._bind(backbone)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers choose the columns of a dataset by it."""
        return inspect.signature(self._class.forward)

    def __call__(self, backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        # Steps of `generate` pass without a break in their compiled graph.
        is_step = any(given.get(name) is not None for name in CACHES)
        call = self._try_to_pack(backbone, given) if self.is_on and not is_step else None
        return self.run(backbone, call) if call else self.ordinary(backbone)(*args, **kwargs)

    def pack(self, backbone: Any, given: dict[str, Any]) -> PackedCall | None:
        if given.get("input_ids") is None:
            raise CantPackError("inputs_embeds")
        for one in self._routes:
            known_backend(one.module)
        return pack_call(backbone, self.rules, {*self._names}, given)

    def run(self, backbone: Any, call: PackedCall) -> Any:
        packed, layout = call
        as_dict = packed.get("return_dict")
        if as_dict is None:
            as_dict = getattr(backbone.config, "return_dict", True)
        with _same_noise(backbone, layout):
            output = self.ordinary(backbone)(**packed | ({} if as_dict else {"return_dict": True}))
        unpack_output(output, layout, backbone)
        return output if as_dict else output.to_tuple()

    def copy_to(self, twin: torch.nn.Module) -> None:
        Packing(backbone_of(twin), self.rules)

    def remove(self, backbone: Any) -> None:
        """If a later wrapper holds this `forward`, it stays there and does nothing."""
        self.is_on = False
        for one in self._routes:
            one.remove()
        attributes = vars(backbone)
        del attributes[PACKING], attributes[_REPLICATE]
        if getattr(attributes.get("forward"), "__func__", None) is self:
            del attributes["forward"]
            attributes.update({"forward": self._previous} if self._previous else {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _try_to_pack(self, backbone: Any, given: dict[str, Any]) -> PackedCall | None:
        try:
            return self.pack(backbone, given)
        except CantPackError as reason:
            if self.rules.is_needed and has_packs(given):
                raise InvalidValueError(
                    f"enable_packing can't handle a call with {reason}, and without it the packed "
                    f"sequences of this batch would see each other in {self._class.__name__}. Call "
                    "disable_packing(model), and make a new Collator.for_model(model)."
                ) from None
            return None

    def ordinary(self, backbone: Any) -> Callable[..., Any]:
        return self._previous or partial(type(backbone).forward, backbone)

    def _bind(self, backbone: Any) -> Any:
        """As a bound method would be, which pickle can't store. accelerate reads `__func__`."""
        forward = partial(self, backbone)
        vars(forward).update(__func__=self, __self__=backbone)
        replicate = partial(self._replicate, backbone)
        vars(backbone).update({"forward": forward, PACKING: self, _REPLICATE: replicate})
        return backbone

    def _replicate(self, backbone: Any) -> Any:
        """`DataParallel` copies attributes, so each replica would call the first device's."""
        return self._bind(getattr(type(backbone), _REPLICATE)(backbone))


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
