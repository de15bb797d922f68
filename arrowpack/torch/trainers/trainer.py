"""Enabling every model that a `Trainer` runs, and reporting when it has finished."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers import TrainerCallback

from arrowpack.errors import warn
from arrowpack.torch import internals
from arrowpack.torch.engine.patch import Patch, patch_of, patched
from arrowpack.torch.engine.report import PackingReport, report_of
from arrowpack.torch.trainers.check.first_batch import FirstBatchCheck
from arrowpack.torch.trainers.methods import TrainerReference
from arrowpack.torch.trainers.opt_outs import has_opted_out, opt_in, opt_out
from arrowpack.torch.trainers.packs import check_trainer
from arrowpack.torch.trainers.padding import PaddingCheck
from arrowpack.torch.trainers.rollouts import Regrouper

_PRECOMPUTED = (
    "Nothing is packed, because the reference log-probabilities were computed without packing, and "
    "a packed policy would round differently in this precision. Call enable_packing on the models "
    "before you make the trainer, or set precompute_ref_log_probs=False."
)


class PackingCallback(TrainerCallback):
    def __init__(self, trainer: Any, share_prefixes: bool) -> None:
        self._trainer = TrainerReference(trainer)
        self._share_prefixes = share_prefixes
        self._seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._notes: list[str] = []
        self.regrouper = Regrouper.of(trainer) if share_prefixes else None
        self._enable_models()
        self.padding = PaddingCheck(trainer, self._patches)
        self.check: FirstBatchCheck | None = None

    def add_check(self) -> None:
        if self.check is None:
            self.check = FirstBatchCheck(self._trainer(), models_of, self.padding)

    def _enable_models(self) -> None:
        """Enable each new model. One that fails, such as an image tower, is left as it was."""
        if _would_round_unlike_reference(self._trainer()):
            self._notes = [_PRECOMPUTED]
            return
        for model in models_of(self._trainer()):
            if model in self._seen or has_opted_out(model):
                continue
            self._seen.add(model)
            patch = patched(model)
            try:
                patch.start(model, self._share_prefixes)
            except Exception as error:
                patch.disable(model)
                self._notes.append(f"{type(model).__name__} was left as it was: {error}")
                warn(self._notes[-1])

    def _patches(self) -> list[Patch]:
        patches = map(patch_of, models_of(self._trainer()))
        return [patch for patch in patches if patch and patch.is_enabled]

    def report(self) -> PackingReport:
        notes = list(self._notes)
        if self.regrouper:
            notes.extend(self.regrouper.notes)
        return report_of([patch.totals for patch in self._patches()], notes)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._enable_models()  # `model_init` makes a new one
        self.padding.start()
        check_trainer(self._trainer())
        if self.check:
            self.check.on_train_begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.check:
            self.check.on_step_end()

    def on_train_end(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:  # type: ignore[override, unused-ignore]
        if state.is_world_process_zero:
            print(f"arrowpack: {self.report()}", file=sys.stderr, flush=True)

    def on_evaluate(self, args: Any, state: Any, *_: Any, **__: Any) -> None:  # type: ignore[override, unused-ignore]
        if not self._trainer().is_in_train:
            self.on_train_end(args, state)

    on_predict = on_evaluate  # type: ignore[assignment, unused-ignore]


def callback_of(trainer: Any) -> PackingCallback | None:
    callbacks = trainer.callback_handler.callbacks
    return next((callback for callback in callbacks if isinstance(callback, PackingCallback)), None)


def enable_trainer(trainer: Any, share_prefixes: bool, check: bool) -> None:
    for target in (trainer, *models_of(trainer)):
        opt_in(target)
    _remove_callback(trainer)
    callback = PackingCallback(trainer, share_prefixes)
    trainer.add_callback(callback)
    if check:
        callback.add_check()


def enable_unless_done(trainer: Any) -> None:
    """Enable a trainer for `arrowpack run`, unless its script has enabled or disabled it."""
    if callback_of(trainer) or has_opted_out(trainer) or has_opted_out(trainer.model):
        return
    patch = patch_of(trainer.model)
    share_prefixes = patch is None or patch.share_prefixes
    trainer.add_callback(PackingCallback(trainer, share_prefixes))


def check_unless_disabled(trainer: Any) -> None:
    """For `arrowpack run --check`, after `enable_unless_done`."""
    if callback := callback_of(trainer):
        callback.add_check()
    elif trainer.is_world_process_zero():
        print("arrowpack check: NOT CHECKED: the script called disable_packing.", file=sys.stderr)


def disable_trainer(trainer: Any) -> None:
    _remove_callback(trainer)
    for model in models_of(trainer):
        opt_out(model)
        if patch := patch_of(model):
            patch.disable(model)


def _remove_callback(trainer: Any) -> None:
    if callback := callback_of(trainer):
        trainer.remove_callback(callback)
        if callback.check:
            callback.check.remove()
        callback.padding.remove()
        if callback.regrouper:
            callback.regrouper.remove()


def _would_round_unlike_reference(trainer: Any) -> bool:
    """The loss subtracts two log-probabilities, whose rounding errors cancel only on one path."""
    if not internals.has_precomputed_reference(trainer):
        return False
    patch = patch_of(trainer.model)
    if patch and patch.is_enabled:  # the user's own choice
        return False
    has_small_weights = any(weight.element_size() < 4 for weight in trainer.model.parameters())
    return has_small_weights or trainer.accelerator.mixed_precision != "no"


def models_of(trainer: Any) -> list[torch.nn.Module]:
    """A trainer's transformers models: the policy, reference, rewards or teacher."""
    return list(dict.fromkeys(_models_in(list(vars(trainer).values()), depth=2)))


def _models_in(value: Any, depth: int) -> Iterator[torch.nn.Module]:
    if isinstance(value, torch.nn.Module):
        yield from internals.outermost_models(value)
    elif depth and isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _models_in(part, depth - 1)
