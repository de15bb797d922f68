"""Keeping the rejected answers of preference pairs out of an ordinary loss."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch.collate.batching.recipe import CollatorSettings
from arrowpack.torch.collate.batching.segments import Row

CHOSEN = "chosen"
"""The column that is False for a rejected answer."""
CHOSEN_ONLY = (
    "To train on the chosen answers alone, tokenise rows that have them as the 'completion', and "
    "no 'rejected'. If the rows are no pairs, remove the column 'chosen'."
)
_MOVES = {"to", "cpu", "cuda", "xpu", "pin_memory", "contiguous"}
"""The methods by which a batch is moved on its way to the model."""


class PairLabels(torch.Tensor):
    """Labels that include rejected answers. A model's guard knows them by their type.

    They keep that type on another device. What is computed from them is a plain tensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, cls) and getattr(func, "__name__", None) not in _MOVES:
            return result.as_subclass(torch.Tensor)
        return result

    def __deepcopy__(self, memo: Any) -> PairLabels:
        return self.clone().as_subclass(PairLabels)


def has_rejected(rows: Iterable[Row]) -> bool:
    """A column `chosen` that holds text or tokens is no mark of a side."""
    return any(_has_false(row[CHOSEN]) for row in rows if CHOSEN in row)


def _has_false(value: Any) -> bool:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value
    if isinstance(value, list | tuple):
        return len(value) > 0 and isinstance(value[0], bool) and not all(value)
    return value is False


def require_told_apart(settings: CollatorSettings) -> None:
    """A loss on pairs needs to know which tokens belong to which side."""
    if not settings.sequence_ids and CHOSEN not in settings.keep:
        raise InvalidValueError(
            "The rows are preference pairs, and the model's own loss would train their rejected "
            "answers. For DPO, make the collator with sequence_ids=True, and compute the loss "
            f"from sequence_logprobs. {CHOSEN_ONLY}"
        )
