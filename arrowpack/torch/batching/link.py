"""A collator's link to the model that it was proved on, which may change afterwards."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch.batching.grid import Grid

PACKING = "arrowpack_packing"
"""The attribute that `enable_packing` gives a model's backbone."""
_WASTE, _WIDTH = 4, 256
"""Attention is worth a warning from this factor on, in rows of at least this many cells."""


def packing_of(model: torch.nn.Module) -> Any:
    return next((vars(one)[PACKING] for one in model.modules() if PACKING in vars(one)), None)


class ModelLink:
    """It doesn't keep the model alive. A pickled copy, as in a spawned worker, has no model."""

    def __init__(self, model: torch.nn.Module | None = None, needs_packing: bool = False) -> None:
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._needs_packing, self._may_warn = needs_packing, True

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelLink, (), {"_may_warn": self._may_warn and self._pays_for_rows()}

    def __deepcopy__(self, _memo: Any) -> ModelLink:
        return self

    def check(self, grid: Grid) -> None:
        """Call this for each packed batch."""
        if self._needs_packing and (model := self._model()) is not None and not packing_of(model):
            raise InvalidValueError(
                "This collator was made for a model with enable_packing, and without that its "
                "sequences would see each other. Make a new one with Collator.for_model(model)."
            )
        (rows, width), worker = grid.shape, get_worker_info()
        factor = rows * width**2 / max(np.square(grid.lengths[grid.numbers >= 0]).sum(), 1)
        if self._may_warn and factor >= _WASTE and width >= _WIDTH and not (worker and worker.id):
            self._may_warn = False
            if self._pays_for_rows():
                warn(
                    f"Attention on this batch costs {factor:.0f} times what its sequences need, "
                    "because the model computes it over whole rows. To avoid that, call "
                    "arrowpack.torch.enable_packing(model)."
                )

    def _pays_for_rows(self) -> bool:
        if (model := self._model()) is None:
            return True
        backend = str(getattr(getattr(model, "config", None), "_attn_implementation", ""))
        return not (packing_of(model) or "flash" in backend or "flex" in backend)
