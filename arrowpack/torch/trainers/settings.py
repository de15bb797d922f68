"""Settings of trainers that would silently spoil a packed batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.utils.data import IterableDataset

from arrowpack.columns.names import LOSS_MASKS
from arrowpack.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES

LEAK = "so packed sequences would see each other"
_WHEN_ROWS_ARE_CUT = {
    "cp_size": "pass packed=False to the collator",
    "sp_size": "use flash attention with Collator(flatten=True)",
}
_checked_trainers: WeakSet[Any] = WeakSet()


def refuse_cut_rows(has_only_positions: bool) -> None:
    """Under flash attention, Ulysses reads the positions of one flat row."""
    setting = internals.sequence_parallelism()
    if setting == "sp_size" and has_only_positions and internals.ulysses_uses_flash():
        return
    if setting:
        raise InvalidValueError(
            f"accelerate's {setting} above 1 cuts each row into parts and drops its boundaries, "
            f"{LEAK}. Set {setting}=1, or {_WHEN_ROWS_ARE_CUT[setting]}."
        )


def refuse_slicing(batch: Mapping[str, Any]) -> None:
    """`dispatch_batches` slices every tensor as if its first axis were the rows."""
    processes = internals.dispatched_to()
    rows = len(batch["input_ids"])
    has_only_rows = np.ndim(batch.get(POSITION_IDS, 0)) < 3 and all(
        isinstance(value, int | dict) or (isinstance(value, torch.Tensor) and len(value) == rows)
        for name, value in batch.items()
        if name not in BOUNDARIES  # the model's forward makes those again
    )
    if processes > 1 or (processes and not has_only_rows):
        raise InvalidValueError(
            "accelerate's dispatch_batches, the default for a streamed dataset, would cut this "
            "batch apart. Pass accelerator_config={'dispatch_batches': False} to the training "
            "arguments, or DataLoaderConfiguration(dispatch_batches=False) to the Accelerator."
        )


def refuse_removed_masks() -> None:
    """Raise if a trainer led to this call, and it removes a loss mask from its packs.

    `labels` are no excuse, as only all rows could show that they apply the mask. When TRL applies
    a mask to `labels`, it drops the mask.
    """
    trainer = internals.running_trainer()
    if trainer is None or trainer in _checked_trainers:
        return
    kept = internals.columns_kept_by(trainer)
    if kept is None:
        return
    for names in map(_column_names, _datasets_of(trainer)):
        removed = names & LOSS_MASKS.keys() - {"labels", *kept}
        if removed and names & {SEQ_LENGTHS, POSITION_IDS}:
            raise InvalidValueError(
                f"The trainer removes {min(removed)!r} from the data, so the tokens that it "
                "excludes would be trained. Set remove_unused_columns=False."
            )
    _checked_trainers.add(trainer)


def _datasets_of(trainer: Any) -> Iterator[Any]:
    for given in (trainer.train_dataset, trainer.eval_dataset):
        if isinstance(given, Mapping):
            yield from given.values()
        elif given is not None:
            yield given


def _column_names(dataset: Any) -> set[str]:
    """A stream is read only if it doesn't name its columns."""
    if isinstance(dataset, IterableDataset):
        return set(getattr(dataset, "column_names", None) or next(iter(dataset), ()))
    return set(dataset[0]) if len(dataset) else set()
