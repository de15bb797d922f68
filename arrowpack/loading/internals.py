"""What loading knows of the insides of torch, torchdata, accelerate and transformers.

None of them tells a dataset or a sampler who uses it, so this looks at the calls in progress. It
imports none of them. Seen in torch 2.13, torchdata 0.11, accelerate 1.16 and transformers 5.27.
"""

from __future__ import annotations

import importlib.util
import inspect
import sys
import weakref
from collections.abc import Collection
from functools import cache
from typing import Any

from arrowpack.errors import UnknownLibraryError

_STATEFUL_LOADER = "torchdata.stateful_dataloader"
_METHODS_OF_STATEFUL_ITERATORS = {
    "_StatefulSingleProcessDataLoaderIter": ["state_dict", "load_state_dict"],
    "_StatefulMultiProcessingDataLoaderIter": ["_get_main_state", "_restore_main_state"],
}


def caller(module: str, class_name: str, methods: Collection[str]) -> Any:
    """The nearest object of that class that is running one of these methods, or None.

    If the library is imported but lacks one of the names, this raises. Otherwise a new release
    could switch a check off by renaming something.
    """
    wanted = _class_with(module, class_name, methods)
    if wanted is None:
        return None
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in methods:
            owner = frame.f_locals.get("self")
            if issubclass(type(owner), wanted):  # accelerate's loaders have a false __class__
                return owner
        frame = frame.f_back
    return None


def _class_with(module: str, class_name: str, methods: Collection[str]) -> Any:
    """The class, or None if the program hasn't imported it."""
    library = module.partition(".")[0]
    if sys.modules.get(library) is None:
        return None
    if sys.modules.get(module) is None:
        if not _is_installed(module):
            raise UnknownLibraryError.lacking(module)
        return None
    found = getattr(sys.modules[module], class_name, None)
    if found is None:
        raise UnknownLibraryError.lacking(f"{module}.{class_name}")
    for method in methods:
        if not hasattr(found, method):
            raise UnknownLibraryError.lacking(f"{module}.{class_name}.{method}")
    return found


@cache
def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def training_trainer() -> Any:
    """The `Trainer` whose `train` led to this call, or None."""
    # Trainer has no hook for a dataset. A callback that users had to add could be forgotten, and
    # a resumed run would then lose packs without an error.
    return caller("transformers.trainer", "Trainer", ["train"])


def is_trainer_evaluating() -> bool:
    # No callback runs before an evaluation, and its loader looks like that of training.
    return caller("transformers.trainer", "Trainer", ["evaluate", "predict"]) is not None


def prepared_loader() -> Any:
    """The loader from `accelerator.prepare` whose iteration led to this call, or None.

    Such a loader counts epochs from 0, and calls `set_epoch` with that count when a pass starts.
    """
    # accelerate's `GradientState().active_dataloader` can't tell that call from the user's call:
    # it stays set in the body of the loop, and after a `break`.
    for class_name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        loader = caller("accelerate.data_loader", class_name, ["__iter__"])
        if loader is not None:
            return loader
    return None


def loader_iterator() -> Any:
    """The iterator of a `DataLoader` that is asking for indices, or None."""
    # A DataLoader gives its sampler no argument, and doesn't say how far it has read ahead.
    return caller("torch.utils.data.dataloader", "_BaseDataLoaderIter", ["_next_index"])


def is_loader_using_state() -> bool:
    """Whether torchdata's `StatefulDataLoader` is saving or loading its state."""
    # It calls a sampler's `state_dict` and `load_state_dict` exactly as a user does.
    if _STATEFUL_LOADER not in sys.modules:
        return False
    module = f"{_STATEFUL_LOADER}.stateful_dataloader"
    return any(
        caller(module, class_name, methods) is not None
        for class_name, methods in _METHODS_OF_STATEFUL_ITERATORS.items()
    )


def is_in_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


class LoaderCounts:
    """How far a `DataLoader` is in its pass. Create this when the loader first asks for indices."""

    def __init__(self, iterator: Any) -> None:
        # The fields stay readable after a `break`. Holding the iterator would keep its workers.
        self._fields = vars(iterator)
        self._first: int = self._fields["_num_yielded"]
        prepared = prepared_loader()
        self._prepared = weakref.ref(prepared) if prepared is not None else None

    @property
    def requested(self) -> int:
        """The number of batches whose indices the loader has got."""
        return int(self._fields.get("_send_idx", self._fetched))

    @property
    def received(self) -> int:
        """The number of batches that the training loop has got.

        accelerate holds one batch back, until the end of the pass.
        """
        if self._prepared is None or getattr(self._prepared(), "end_of_dataloader", False):
            return self._fetched
        return max(self._fetched - 1, 0)

    @property
    def _fetched(self) -> int:
        return int(self._fields["_num_yielded"]) - self._first
