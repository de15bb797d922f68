"""Settings of accelerate that would silently spoil a packed batch or lose packs.

accelerate is looked at only if the program has imported it.
"""

from __future__ import annotations

import sys
from typing import Any

from arrowpack.errors import InvalidValueError


def _active_loader() -> Any:
    """The prepared `DataLoader` that is being iterated over, if any."""
    state = sys.modules.get("accelerate.state")
    return state and state.GradientState().active_dataloader


def _is_dispatcher(loader: Any) -> bool:
    return bool(
        loader is not None
        and isinstance(loader, sys.modules["accelerate.data_loader"].DataLoaderDispatcher)
    )


def refuse_dispatch(collator: object, batch: dict[str, Any]) -> None:
    """The dispatcher joins and slices every tensor as if its first axis were the rows."""
    loader = _active_loader()
    if not _is_dispatcher(loader):
        return
    function = loader.base_dataloader.collate_fn
    is_ours = getattr(function, "data_collator", function) is collator  # Trainer may wrap it
    sliced = (one for one in batch.values() if not isinstance(one, int | dict))
    rows = len(batch["input_ids"])
    has_only_rows = all(type(one) is not list and len(one) == rows for one in sliced)
    if is_ours and (loader.state.num_processes > 1 or not has_only_rows):
        raise InvalidValueError(
            "accelerate's dispatch_batches, the default for a streamed dataset, would cut this "
            "batch apart. Pass accelerator_config={'dispatch_batches': False} to the training "
            "arguments, or DataLoaderConfiguration(dispatch_batches=False) to the Accelerator."
        )


def refuse_second_sharding(sampler: object) -> None:
    """For a batch sampler that gives only one rank's batches."""
    loader = _active_loader()
    outer = getattr(loader, "batch_sampler", None)
    is_sharded = (
        getattr(outer, "batch_sampler", None) is sampler and getattr(outer, "num_processes", 1) > 1
    )
    if is_sharded or (
        outer is sampler and _is_dispatcher(loader) and loader.state.num_processes > 1
    ):
        raise InvalidValueError(
            "This loader is already sharded by rank, and accelerator.prepare would shard it again "
            "and lose packs. Don't pass the loader to accelerator.prepare; move each batch to the "
            "device yourself."
        )


def sequence_parallelism() -> str | None:
    """The name of the setting with which accelerate cuts each row into one part per rank."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    config = getattr(state.AcceleratorState(), "parallelism_config", None)
    return next((name for name in ("cp_size", "sp_size") if getattr(config, name, 1) > 1), None)


def refuse_context_parallelism() -> None:
    if sequence_parallelism() == "cp_size":
        raise InvalidValueError(
            "accelerate's context parallelism (cp_size above 1) drops the attention mask, so "
            "packed sequences would attend to each other. Set cp_size=1, or pass packed=False to "
            "the collator."
        )
