"""What loading knows of the insides of torch, torchdata, accelerate and transformers.

None of them tells a dataset or a sampler who uses it, so this looks at the calls in progress. It
imports none of them. Seen in torch 2.13, torchdata 0.11, accelerate 1.16 and transformers 5.27.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Container
from typing import Any

_LOADER_METHODS = (
    "_next_index",
    "state_dict",
    "load_state_dict",
    "_get_main_state",
    "_restore_main_state",
)


def caller(module: str, class_name: str, methods: Container[str]) -> Any:
    """The nearest object of that class that is running one of these methods, or None."""
    wanted = getattr(sys.modules.get(module), class_name, None)
    frame = inspect.currentframe() if wanted else None
    while wanted and frame:
        if frame.f_code.co_name in methods:
            owner = frame.f_locals.get("self")
            if issubclass(type(owner), wanted):  # accelerate's loaders have a false __class__
                return owner
        frame = frame.f_back
    return None


def training_trainer() -> Any:
    """The `Trainer` whose `train` led to this call, or None."""
    return caller("transformers.trainer", "Trainer", ["train"])


def is_trainer_evaluating() -> bool:
    return caller("transformers.trainer", "Trainer", ["evaluate", "predict"]) is not None


def prepared_loader() -> Any:
    """The loader from `accelerator.prepare` whose iteration led to this call, or None.

    Such a loader counts epochs from 0, and calls `set_epoch` with that count when a pass starts.
    """
    return caller("accelerate.data_loader", "DataLoaderAdapter", ["__iter__"])


def loader_iterator() -> Any:
    """The iterator of a `DataLoader` that is asking for indices, or saving or loading a state."""
    return caller("torch.utils.data.dataloader", "_BaseDataLoaderIter", _LOADER_METHODS)


def is_in_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


class LoaderCounts:
    """How far a `DataLoader` is in its pass. Make it when it first asks for indices."""

    def __init__(self, iterator: Any) -> None:
        # Its fields stay readable after a `break`. Holding the iterator would keep its workers.
        self._fields = vars(iterator)
        self._first: int = self._fields["_num_yielded"]
        prepared = prepared_loader()
        self._prepared = weakref.ref(prepared) if prepared is not None else None

    @property
    def requested(self) -> int:
        """The batches whose indices it has got."""
        return int(self._fields.get("_send_idx", self._fetched))

    @property
    def received(self) -> int:
        """The batches that the training loop has got. accelerate holds one back, until the end."""
        if self._prepared is None or getattr(self._prepared(), "end_of_dataloader", False):
            return self._fetched
        return max(self._fetched - 1, 0)

    @property
    def _fetched(self) -> int:
        return int(self._fields["_num_yielded"]) - self._first
