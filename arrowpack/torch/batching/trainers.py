"""Settings of trainers that would silently spoil a packed batch, or lose packs."""

from __future__ import annotations

import functools
import logging
from typing import Any

import numpy as np

from arrowpack.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.columns.trained import IGNORED
from arrowpack.errors import InvalidValueError
from arrowpack.torch.batching.forms import BOUNDARIES, Form
from arrowpack.torch.batching.grid import Grid
from arrowpack.torch.batching.link import Link, Setup, active_loader, is_dispatcher, is_flash
from arrowpack.torch.batching.rows import PackedRows
from arrowpack.torch.batching.settings import Traits

_WASTE, _WIDTH = 4, 256
"""Attention is worth a warning from this factor on, in rows of at least this many cells."""
_LEAK = "so packed sequences would see each other"
_NEW_COLLATOR = "Make a new collator with Collator.for_model(model)."
_WHEN_ROWS_ARE_CUT = {
    "cp_size": "pass packed=False to the collator",
    "sp_size": "use flash attention with Collator(flatten=True)",
}


def refuse_changed_model(setup: Setup, traits: Traits, form: Form) -> None:
    """Call this for each packed batch."""
    # First, as Ulysses changes the back end too. Under flash, it reads the positions of one row.
    reads_positions = form.flatten and not (form.mask or form.flash_attention or traits.inputs)
    setting = setup.sequence_parallelism
    if setting and not (setting == "sp_size" and reads_positions and _ulysses_uses_flash()):
        raise InvalidValueError(
            f"accelerate's {setting} above 1 cuts each row into parts and drops its boundaries, "
            f"{_LEAK}. Set {setting}=1, or {_WHEN_ROWS_ARE_CUT[setting]}."
        )
    if traits.needs_packing and setup.has_packing is False:
        raise InvalidValueError(
            f"This collator was made for a model with enable_packing, {_LEAK}. {_NEW_COLLATOR}"
        )
    backend = "flash" if is_flash(setup.backend) else setup.backend
    if backend and backend not in traits.backends:
        raise InvalidValueError(
            f"The model's attn_implementation is now {setup.backend}, under which this collator "
            f"isn't proved, so packed sequences may see each other. {_NEW_COLLATOR}"
        )
    if setup.row_adapter:
        raise InvalidValueError(
            f"PEFT's {setup.row_adapter} takes each row for one sequence, {_LEAK}. Pass "
            "packed=False to the collator, or use plain LoRA as the peft_config."
        )


def _ulysses_uses_flash() -> bool:
    from accelerate.state import AcceleratorState

    return "flash" in str(AcceleratorState().parallelism_config.sp_handler.sp_attn_implementation)


def refuse_slicing(setup: Setup, traits: Traits, form: Form, batch: dict[str, Any]) -> None:
    """Both settings slice every tensor as if its first axis were the rows."""
    if not (setup.dispatched_to or setup.data_parallel):
        return
    if traits.spare_boundaries and not is_flash(setup.backend):
        for name in BOUNDARIES:
            batch.pop(name, None)
    rows = len(batch["input_ids"])
    sliced = (one for one in batch.values() if not isinstance(one, int | dict))
    has_only_rows = (
        all(type(one) is not list and len(one) == rows for one in sliced)
        and not batch.keys() & BOUNDARIES
        and np.ndim(batch.get(POSITION_IDS, 0)) < 3
    )
    if setup.dispatched_to > 1 or (setup.dispatched_to and not has_only_rows):
        raise InvalidValueError(
            "accelerate's dispatch_batches, the default for a streamed dataset, would cut this "
            "batch apart. Pass accelerator_config={'dispatch_batches': False} to the training "
            "arguments, or DataLoaderConfiguration(dispatch_batches=False) to the Accelerator."
        )
    if setup.data_parallel and (not has_only_rows or (form.packed and form.flatten)):
        raise InvalidValueError(
            "nn.DataParallel, which Trainer uses if it sees several GPUs, can't divide this batch "
            "among them. Start the script with torchrun or accelerate launch, or choose one GPU "
            "with CUDA_VISIBLE_DEVICES."
        )


def refuse_shuffled_mix(setup: Setup) -> None:
    if setup.shuffles_mix:
        raise InvalidValueError(
            "The trainer shuffles a Mix, which would lose its stages and read it slowly. Set "
            "train_sampling_strategy='sequential'."
        )


def warn_of_removed_masks(link: Link, setup: Setup, given: PackedRows) -> None:
    if setup.removed_masks is None:
        if not given.names & {SEQ_LENGTHS, *IGNORED}:
            _log_removed_columns()
    elif lost := sorted(setup.removed_masks - given.names):
        link.warn_once(
            "masks",
            f"The trainer removes {lost[0]!r} from the data, so the tokens that it excludes are "
            "trained on. Set remove_unused_columns=False.",
        )


@functools.cache
def _log_removed_columns() -> None:
    """Log once per process. The rows alone can't tell whether a loss mask was removed."""
    logging.getLogger("arrowpack").warning(
        "The packed rows have lost columns on the way to the collator, and every token is trained "
        "on. If the data has completion_mask or assistant_masks, set remove_unused_columns=False."
    )


def warn_of_grid(link: Link, setup: Setup, grid: Grid) -> None:
    """For a packed batch of a known model."""
    rows, width = grid.shape
    factor = rows * width**2 / max(np.square(grid.lengths[grid.numbers >= 0]).sum(), 1)
    pays_for_rows = setup.has_packing is False and setup.backend in ("sdpa", "eager")
    if pays_for_rows and factor >= _WASTE and width >= _WIDTH:
        link.warn_once(
            "cost",
            f"Attention on this batch costs {factor:.0f} times what its sequences need, because "
            "the model computes it over whole rows. To avoid that, call "
            "arrowpack.torch.enable_packing(model).",
        )
    if setup.has_router_loss and (grid.numbers < 0).any():
        link.warn_once(
            "router",
            "The router's loss counts the padding of this batch. To avoid that, make the collator "
            "without seq_length and flatten=False.",
        )


def refuse_second_sharding(sampler: object) -> None:
    """For a batch sampler that gives only one rank's batches."""
    loader = active_loader()
    outer = getattr(loader, "batch_sampler", None)
    is_sharded = (
        getattr(outer, "batch_sampler", None) is sampler and getattr(outer, "num_processes", 1) > 1
    )
    if is_sharded or (
        outer is sampler and is_dispatcher(loader) and loader.state.num_processes > 1
    ):
        raise InvalidValueError(
            "This loader is already sharded by rank, and accelerator.prepare would shard it again "
            "and lose packs. Don't pass the loader to accelerator.prepare; move each batch to the "
            "device yourself."
        )
