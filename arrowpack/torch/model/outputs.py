"""Giving the outputs of a packed call, and its cache, the shape of the caller's batch."""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache

from arrowpack.torch.model.layout import Layout
from arrowpack.torch.model.sequences import CantPackError


class UnpackingCache(DynamicCache):
    """It stays empty, and fills `unpacked` as the ordinary call would."""

    def __init__(self, config: Any, layout: Layout) -> None:
        super().__init__(config=config)
        self.layout, self.unpacked = layout, DynamicCache(config=config)

    def update(  # type: ignore[override]
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        k, v = (
            self.layout.unpack(one[0].transpose(0, 1)).transpose(1, 2) for one in (keys, values)
        )
        self.unpacked.update(k, v, *args, **kwargs)
        return keys, values


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unpack_output(output: Any, layout: Layout, backbone: Any) -> None:
    """Change the fields of a `ModelOutput` in place."""
    done: dict[int, torch.Tensor] = {}  # the last hidden state stands twice

    def unpack(name: str, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(unpack(name, one) for one in value)
        if not isinstance(value, torch.Tensor):
            return value.unpacked if isinstance(value, UnpackingCache) else value
        if id(value) not in done:
            done[id(value)] = _unpack(name, value, layout)
        return done[id(value)]

    for name, value in list(output.items()):
        if name != "pooler_output":
            output[name] = unpack(name, value)
    if "pooler_output" in output:
        hidden = output["last_hidden_state"]
        if hasattr(backbone, "pooler_activation"):  # ALBERT
            output["pooler_output"] = backbone.pooler_activation(backbone.pooler(hidden[:, 0]))
        else:
            output["pooler_output"] = backbone.pooler(hidden)


def _unpack(name: str, value: torch.Tensor, layout: Layout) -> torch.Tensor:
    if value.ndim == 2 and len(value) == layout.size:  # routers see the batch flattened
        return layout.unpack(value).flatten(0, 1)
    if value.shape[:2] == (1, layout.size):
        return layout.unpack(value.squeeze(0))
    if value.shape[1:3] == (1, layout.size):  # Gemma 3n has several streams
        return torch.stack([_unpack(name, one, layout) for one in value])
    raise CantPackError(f"an output {name!r} that has no value per token")
