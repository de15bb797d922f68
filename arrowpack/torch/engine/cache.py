"""The cache of a packed call. Importing this imports transformers."""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache

from arrowpack.torch.engine.layout import Layout


class UnpackingCache(DynamicCache):
    """It stays empty, and fills `unpacked` as the ordinary call would."""

    def __init__(self, config: Any, layout: Layout) -> None:
        super().__init__(config=config)
        self.layout = layout
        self.unpacked = DynamicCache(config=config)

    def update(  # type: ignore[override]
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        k, v = (
            self.layout.unpack(states[0].transpose(0, 1)).transpose(1, 2)
            for states in (keys, values)
        )
        self.unpacked.update(k, v, *args, **kwargs)
        return keys, values
