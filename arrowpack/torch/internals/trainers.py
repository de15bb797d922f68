"""The callers of a model: trainers, PEFT's wrapper, and accelerate's loaders."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from arrowpack.errors import UnknownLibraryError
from arrowpack.loading.internals import caller
from arrowpack.torch.internals.models import pretrained_in
from arrowpack.torch.internals.origins import origin

PREPARE_INPUTS = "_prepare_inputs"
MICRO_BATCHES = "_buffered_inputs"
LOG_PROBABILITIES = "_get_per_token_logps_and_entropies"
"""The method that gives rollouts' log-probabilities and entropies, and the router's loss."""
LOSS_METHODS = "compute_loss", "_compute_loss"


def is_generating() -> bool:
    """Whether `generate` led to this call. It has no hook, and doesn't mark its first call."""
    return caller("transformers.generation.utils", "GenerationMixin", ["generate"]) is not None


def is_trainer(value: Any) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


def running_trainer() -> Any:
    """The `Trainer` that led to this call. A forked loader worker has its parent's calls too.

    A trainer has no hook by which it tells its model or its collator of itself.
    """
    return caller("transformers.trainer", "Trainer", ["train", "evaluate", "predict"])


def columns_kept_by(trainer: Any) -> list[str] | None:
    """The columns that a started trainer keeps, or None for all. It chooses them only once."""
    if not trainer.args.remove_unused_columns:
        return None
    if hasattr(trainer, "_set_signature_columns_if_needed"):
        trainer._set_signature_columns_if_needed()
    columns: list[str] | None = getattr(trainer, "_signature_columns", None)
    if columns is None:
        raise UnknownLibraryError.lacking("transformers.Trainer._signature_columns")
    return columns


def has_own_loss(trainer: Any) -> bool:
    """False for the losses of transformers and TRL, which read no other mask than the labels."""
    names = "compute_loss", "training_step"
    methods = [getattr(owner, name) for owner in (trainer, type(trainer)) for name in names]

    def is_not_ours(method: Any) -> bool:
        return not origin(method).startswith("arrowpack.")

    found = (inspect.unwrap(method, stop=is_not_ours) for method in methods)
    return not all(origin(method).startswith(("transformers.", "trl.")) for method in found)


def packs_its_data(trainer: Any) -> bool:
    """Whether it has TRL's `packing=True`. In its constructor, it may have no arguments yet."""
    return bool(getattr(getattr(trainer, "args", None), "packing", False))


def predicts_next_token(model: torch.nn.Module) -> bool:
    inner = pretrained_in(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def row_adapter() -> str | None:
    """The config of the PEFT model that led to this call, if it takes a row for one sequence.

    Prompt learning leaves no mark on the model that it wraps, and removes the batch's positions.
    """
    wrapper = caller("peft", "PeftModel", ["forward"])
    config = wrapper and wrapper.active_peft_config
    if config and (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)):
        return type(config).__name__
    return None


def dispatched_to() -> int:
    """The processes among which accelerate will slice the batch that is being made, if any.

    accelerate's `active_dataloader` can't tell: it is also set while a loop's body runs.
    """
    loader = caller("accelerate.data_loader", "DataLoaderDispatcher", ["__iter__"])
    return 0 if loader is None else int(loader.state.num_processes)


def sequence_parallelism() -> str | None:
    """The name of the setting with which accelerate cuts each row into one part per rank."""
    config = _parallelism()
    return next((name for name in ("cp_size", "sp_size") if getattr(config, name, 1) > 1), None)


def ulysses_uses_flash() -> bool:
    return "flash" in str(_parallelism().sp_handler.sp_attn_implementation)


def _parallelism() -> Any:
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    return getattr(state.AcceleratorState(), "parallelism_config", None)


def is_stream_split_twice() -> bool:
    """Whether accelerate's running loader divides a stream that holds one rank's share already."""
    state = sys.modules.get("accelerate.state")
    datasets = sys.modules.get("datasets")
    if state is None or datasets is None or not state.is_initialized():
        return False
    dataset = getattr(state.GradientState().active_dataloader, "dataset", None)
    dataset = getattr(dataset, "dataset", dataset)  # accelerate may wrap it
    if not isinstance(dataset, datasets.IterableDataset):
        return False
    if not hasattr(dataset, "_distributed"):
        raise UnknownLibraryError.lacking("datasets.IterableDataset._distributed")
    is_split = dataset._distributed is not None and dataset._distributed.world_size > 1
    return is_split and state.PartialState().num_processes > 1


def dividing_loader() -> Any:
    """accelerate's running loader, if it divides the indices of its dataset among the ranks."""
    state = sys.modules.get("accelerate.state")
    if state is None or not torch.distributed.is_initialized():
        return None
    loader = state.GradientState().active_dataloader
    if loader is None:
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while not isinstance(sampler, sys.modules["accelerate.data_loader"].BatchSamplerShard):
        sampler = getattr(sampler, "batch_sampler", None)  # a resumed loader has one around it
        if sampler is None:
            return None
    return loader if sampler.num_processes > 1 else None


def first_value_of_any_rank(key: str, value: str) -> str:
    """The `value` of the first rank that gave this key. Unlike a collective, it waits for none."""
    store = torch.distributed.distributed_c10d._get_default_store()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store may outlive a restart
    return str(store.compare_set(f"arrowpack/{attempt}/{key}", "", value).decode())


def is_sharded_again(sampler: object) -> bool:
    """Whether the loader from `accelerator.prepare` divides this sampler's batches among ranks."""
    state = sys.modules.get("accelerate.state")
    loader: Any = state and state.GradientState().active_dataloader
    outer = getattr(loader, "batch_sampler", None)
    if outer is sampler:
        dispatcher = sys.modules["accelerate.data_loader"].DataLoaderDispatcher
        return issubclass(type(loader), dispatcher) and loader.state.num_processes > 1
    return (
        getattr(outer, "batch_sampler", None) is sampler and getattr(outer, "num_processes", 1) > 1
    )


def padding_masks_in(batch: Mapping[Any, Any]) -> list[Tensor]:
    """The masks of a trainer's batch that mark padding. Rollouts have theirs in two parts."""
    is_rollouts = "prompt_mask" in batch
    endings = ("prompt_mask", "completion_mask") if is_rollouts else ("attention_mask",)
    masks = (value for name, value in batch.items() if str(name).endswith(endings))
    return [mask for mask in masks if isinstance(mask, Tensor) and mask.ndim in (2, 3)]


def has_precomputed_reference(trainer: Any) -> bool:
    """Whether DPO or KTO ran the reference model when the trainer was made."""
    return bool(getattr(trainer, "precompute_ref_logps", False))


def sampled_log_probabilities(batch: Mapping[str, Any]) -> Tensor:
    """For each token of the completions, values near which the loss clips nothing."""
    mask = batch["completion_mask"]
    if batch.get("old_logps") is not None:  # RLOO's are sums
        return cast(Tensor, batch["old_logps"][:, None] / mask.sum(1, keepdim=True).clamp(min=1))
    old = batch.get("old_per_token_logps")
    return cast(Tensor, -mask.float() if old is None else old)
