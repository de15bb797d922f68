"""Looking at the model and the trainer of a collator, which may change after it is made.

Other libraries are looked at only if the program has imported them.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from arrowpack.columns.trained import IGNORED
from arrowpack.errors import warn

PACKING = "arrowpack_packing"
"""The attribute that `enable_packing` gives a model's backbone."""


@dataclass(frozen=True)
class Setup:
    """What a batch will meet. The first four are known only for a collator from `for_model`."""

    backend: str = ""
    dtype: torch.dtype | None = None
    has_packing: bool | None = None
    has_router_loss: bool = False
    row_adapter: str | None = None
    """The class of a PEFT config that takes each row for one sequence."""
    data_parallel: bool = False
    dispatched_to: int = 0
    """The number of processes, under accelerate's `dispatch_batches`."""
    sequence_parallelism: str | None = None
    removed_masks: frozenset[str] | None = None
    """The loss masks that `remove_unused_columns` may take from a trainer's data, if known."""
    shuffles_mix: bool = False


class Link:
    """It doesn't keep the model alive. A spawned worker gets the `Setup` that its parent saw."""

    def __init__(self, model: torch.nn.Module | None = None, fixed: Setup | None = None) -> None:
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._fixed, self._told = fixed, set[str]()
        self._searched: tuple[object, Setup] = None, Setup()

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (None, self.setup() if get_spawning_popen() else self._fixed)

    def __deepcopy__(self, _memo: Any) -> Link:
        return self

    def warn_once(self, topic: str, text: str) -> None:
        worker = get_worker_info()
        if topic not in self._told and not (worker and worker.id):
            self._told.add(topic)
            warn(text)

    def setup(self) -> Setup:
        if self._fixed:
            return self._fixed
        model, loader = self._model(), active_loader()
        # A search takes a moment. A new wrapper or trainer adds a reference, or starts a loader.
        state = sys.getrefcount(self if model is None else model), id(loader)
        if state != self._searched[0]:
            found = self._search(model)
            if found.row_adapter or found.data_parallel:
                gc.collect()  # the wrapper may be garbage
                found = self._search(model)
            self._searched = state, found
        found = replace(self._searched[1], sequence_parallelism=sequence_parallelism())
        if is_dispatcher(loader) and self._is_ours(loader.base_dataloader.collate_fn):
            found = replace(found, dispatched_to=loader.state.num_processes)
        if model is None:
            return found
        config = text_config(getattr(model, "config", None))
        return replace(
            found,
            backend=backend_of(config),
            dtype=getattr(model, "dtype", None),
            has_packing=packing_of(model) is not None,
            has_router_loss=found.has_router_loss or getattr(config, "output_router_logits", False),
        )

    def _search(self, model: torch.nn.Module | None) -> Setup:
        """A model doesn't know what wraps it, nor a collator its trainer. The collector does."""
        trainer_class = _imported("transformers.trainer", "Trainer")
        if model is None and not trainer_class:
            return Setup()
        peft_class = _imported("peft", "PeftModel")
        found = _instances(*trainer_class, *peft_class, torch.nn.DataParallel)
        trainers = [
            one
            for one in found
            if isinstance(one, trainer_class) and self._is_ours(getattr(one, "data_collator", None))
        ]
        models = [model] if model is not None else [one.model for one in trainers]
        wrappers = [
            one
            for one in found
            if isinstance(one, torch.nn.Module) and any(part in models for part in one.modules())
        ]
        adapters = [
            type(config).__name__
            for one in wrappers
            for config in (one.peft_config.values() if isinstance(one, peft_class) else ())
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
        ]
        columns: list[Any] = [
            _columns(data) if one.args.remove_unused_columns else ()
            for one in trainers
            for data in _datasets(one)
        ]
        is_known = columns and None not in columns
        return Setup(
            has_router_loss=any(getattr(one, "aux_loss_enabled", False) for one in trainers),
            row_adapter=next(iter(adapters), None),
            data_parallel=any(
                isinstance(one, torch.nn.DataParallel) and len(one.device_ids) != 1
                for one in wrappers
            ),
            removed_masks=frozenset(IGNORED.keys() & set().union(*columns)) if is_known else None,
            shuffles_mix=any(
                isinstance(one.train_dataset, _imported("arrowpack.loading.mix.api", "Mix"))
                and getattr(one.args, "train_sampling_strategy", None) != "sequential"
                for one in trainers
            ),
        )

    def _is_ours(self, collate: Any) -> bool:
        collator = getattr(collate, "data_collator", collate)  # `Trainer` may wrap it
        return any(one is self for one in getattr(collator, "__dict__", {}).values())


def _imported(module: str, name: str) -> tuple[Any, ...]:
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()


def _instances(*classes: type) -> list[Any]:
    family = list(classes)
    for one in family:
        family += one.__subclasses__()
    return [one for one in gc.get_referrers(*family) if type(one) in family]


def _datasets(trainer: Any) -> Iterator[Any]:
    for given in (trainer.train_dataset, trainer.eval_dataset):
        yield from given.values() if isinstance(given, Mapping) else [given] * (given is not None)


def _columns(dataset: Any) -> Any:
    """None if only reading a stream would tell."""
    if hasattr(dataset, "column_names") or isinstance(dataset, IterableDataset):
        return getattr(dataset, "column_names", None)
    return list(dataset[0]) if len(dataset) else ()


def packing_of(model: torch.nn.Module) -> Any:
    return next((vars(one)[PACKING] for one in model.modules() if PACKING in vars(one)), None)


def text_config(config: Any) -> Any:
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def backend_of(config: Any) -> str:
    """The name of the attention back end, and its origin if that isn't transformers."""
    name = str(getattr(config, "_attn_implementation", None) or "eager")
    for functions in _imported("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"):
        function = functions.get(name)
        origin = getattr(getattr(function, "func", function), "__module__", "transformers.")
        if not origin.startswith(("transformers.", "arrowpack.")):
            return f"{name} from {origin}"
    return name


def is_flash(backend: str) -> bool:
    return "flash" in backend and " from " not in backend


def active_loader() -> Any:
    """The `DataLoader` from `accelerator.prepare` that is being iterated over, if any."""
    state = sys.modules.get("accelerate.state")
    return state and state.GradientState().active_dataloader


def is_dispatcher(loader: Any) -> bool:
    return isinstance(loader, _imported("accelerate.data_loader", "DataLoaderDispatcher"))


def sequence_parallelism() -> str | None:
    """The name of the setting with which accelerate cuts each row into one part per rank."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    config = getattr(state.AcceleratorState(), "parallelism_config", None)
    return next((name for name in ("cp_size", "sp_size") if getattr(config, name, 1) > 1), None)
