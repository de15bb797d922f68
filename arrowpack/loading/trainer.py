"""The callback that makes transformers' `Trainer` resume a dataset exactly, or refuse.

`Trainer` saves only its number of steps, and computes from that where to go on. The callback saves
the real place with each checkpoint, and compares the two. Importing this imports transformers.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from arrowpack.errors import NO_SHUFFLE, Arg, InvalidValueError
from arrowpack.loading.epoch import Epochs

_KEY = "arrowpack"
"""Our key in the `stateful_callbacks` of a checkpoint's trainer_state.json."""
_DEFAULT_EPOCHS = 3


def watch(trainer: Any, epochs: Epochs) -> None:
    """Add the callback for the trainer's dataset, unless it is there."""
    callbacks = trainer.callback_handler.callbacks
    for callback in callbacks:
        if isinstance(callback, PackPosition) and callback.epochs is epochs:
            return
    trainer.remove_callback(PackPosition)
    trainer.add_callback(PackPosition(trainer, epochs))


class PackPosition(TrainerCallback):
    """Saves the place in the dataset with each checkpoint, and checks it when a run resumes."""

    def __init__(self, trainer: Any, epochs: Epochs) -> None:
        self.epochs = epochs
        self._trainer = weakref.proxy(trainer)
        self._dataset = trainer.train_dataset
        self._epoch = 0
        self._steps = 0
        """The optimiser steps that were taken in this epoch."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._is_active():
            return
        if self.epochs.has_stages:
            _refuse_default_epochs(args, state)
        per_epoch = math.ceil(len(given["train_dataloader"]) / args.gradient_accumulation_steps)
        self._epoch, self._steps = divmod(state.global_step, max(per_epoch, 1))
        if args.ignore_data_skip:
            self._steps = 0
        elif _KEY in state.stateful_callbacks:
            self._require_same(state.stateful_callbacks[_KEY], args)
        elif self._steps and self.epochs.has_default_seed:
            raise InvalidValueError(
                "The checkpoint doesn't record the order of its packs. If the run began with "
                "arrowpack 0.3 or earlier and no seed, open the dataset with ",
                NO_SHUFFLE,
                ". Otherwise pass the seed that it had, such as ",
                Arg("seed", 0),
                ".",
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # A resumed Trainer that shuffles sets the epoch on a copy of this loader, which doesn't
        # pass it on to the dataset.
        loader = given["train_dataloader"]
        if self._is_active() and hasattr(loader, "set_epoch"):
            loader.set_epoch(self._epoch)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._is_active():
            state.stateful_callbacks.pop(_KEY, None)
            return
        self._steps += 1
        batches_read = self._steps * args.gradient_accumulation_steps
        state.stateful_callbacks[_KEY] = {
            **self.epochs.state(self._epoch, self._packs_read(args)),
            "ends_epoch": batches_read >= len(given["train_dataloader"]),
            "packs_per_step": self._packs_per_step(args),
            "sampling": _sampling(args),
        }

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._epoch += 1
        self._steps = 0

    def _is_active(self) -> bool:
        """Whether the trainer still has the dataset that this callback was added for."""
        return self._trainer.train_dataset is self._dataset

    def _packs_per_step(self, args: Any) -> int:
        if args.accelerator_config.split_batches:
            return int(args.train_batch_size * args.gradient_accumulation_steps)
        return int(self._trainer.get_total_train_batch_size(args))

    def _packs_read(self, args: Any) -> int:
        return min(self._steps * self._packs_per_step(args), self.epochs.length)

    def _require_same(self, saved: Mapping[str, Any], args: Any) -> None:
        self.epochs.require_same(saved)
        packs_read = self._packs_read(args)
        place = self._epoch, packs_read
        if saved["ends_epoch"] and place == (saved["epoch"] + 1, 0):
            return
        if place != (saved["epoch"], saved["packs"]):
            raise InvalidValueError(
                f"The checkpoint is at pack {saved['packs']:,} of epoch {saved['epoch']}, but "
                f"Trainer would go on at pack {packs_read:,} of epoch {self._epoch}. Keep "
                "per_device_train_batch_size × gradient_accumulation_steps × ranks at "
                f"{saved['packs_per_step']:,}. To make a Mix longer, resume from a full step of "
                "its first epoch. To start the epoch again, set ignore_data_skip=True."
            )
        if saved["sampling"] != _sampling(args):
            raise InvalidValueError(
                f"The checkpoint was saved with {saved['sampling']}, and this run has "
                f"{_sampling(args)}, so packs would be lost and repeated. Restore those arguments."
            )


def _sampling(args: Any) -> str:
    """The arguments that decide the order of the indices."""
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy == "sequential":
        return "train_sampling_strategy='sequential'"
    seed = args.seed if args.data_seed is None else args.data_seed
    return f"train_sampling_strategy={strategy!r}, data_seed={seed}"


def _refuse_default_epochs(args: Any, state: Any) -> None:
    if args.max_steps <= 0 and args.num_train_epochs == _DEFAULT_EPOCHS:
        raise InvalidValueError(
            "Trainer's default of 3 epochs would run the stages of the Mix three times. Set "
            f"num_train_epochs=1. To run them three times, set max_steps={state.max_steps}."
        )
