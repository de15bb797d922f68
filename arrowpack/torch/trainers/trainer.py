"""Enabling every model that a `Trainer` runs, and reporting at the end of training."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers import TrainerCallback

from arrowpack.errors import warn
from arrowpack.torch import internals
from arrowpack.torch.engine.patch import patch_of, patched
from arrowpack.torch.engine.report import PackingReport, report_of
from arrowpack.torch.trainers.packs import check_trainer
from arrowpack.torch.trainers.rollouts import Regrouper


class PackingCallback(TrainerCallback):
    def __init__(self, trainer: Any, share_prefixes: bool) -> None:
        self._trainer = weakref.ref(trainer)
        self._share_prefixes = share_prefixes
        self._seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._notes: list[str] = []
        self.regrouper = Regrouper.of(trainer) if share_prefixes else None

    def enable_models(self) -> None:
        """A model that isn't for text, such as an image tower, must not stop the training."""
        for model in models_of(self._trainer()):
            if model in self._seen:
                continue
            self._seen.add(model)
            patch = patched(model)
            try:
                patch.start(model, self._share_prefixes)
            except Exception as error:
                patch.disable(model)
                self._notes.append(f"{type(model).__name__} was left as it was: {error}")
                warn(self._notes[-1])

    def report(self) -> PackingReport:
        patches = filter(None, map(patch_of, models_of(self._trainer())))
        notes = [*self._notes, *(self.regrouper.notes if self.regrouper else ())]
        return report_of([patch.totals for patch in patches if patch.is_enabled], notes)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.enable_models()  # `model_init` makes a new one
        check_trainer(self._trainer())

    def on_train_end(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:  # type: ignore[override, unused-ignore]
        if state.is_world_process_zero:
            print(f"arrowpack: {self.report()}", file=sys.stderr, flush=True)


def callback_of(trainer: Any) -> PackingCallback | None:
    callbacks = trainer.callback_handler.callbacks
    return next((own for own in callbacks if isinstance(own, PackingCallback)), None)


def enable_trainer(trainer: Any, share_prefixes: bool) -> None:
    _remove_callback(trainer)
    callback = PackingCallback(trainer, share_prefixes)
    trainer.add_callback(callback)
    callback.enable_models()


def enable_unless_done(trainer: Any) -> None:
    """For `arrowpack run`. What a script has chosen itself stays."""
    patch = patch_of(trainer.model)
    if callback_of(trainer) is None:
        enable_trainer(trainer, patch is None or patch.share_prefixes)


def disable_trainer(trainer: Any) -> None:
    _remove_callback(trainer)
    for model in models_of(trainer):
        if patch := patch_of(model):
            patch.disable(model)


def _remove_callback(trainer: Any) -> None:
    if callback := callback_of(trainer):
        trainer.remove_callback(callback)
        if callback.regrouper:
            callback.regrouper.remove()


def models_of(trainer: Any) -> list[torch.nn.Module]:
    """The transformers models among its attributes: the policy, reference, rewards or teacher."""
    return list(dict.fromkeys(_models_in(list(vars(trainer).values()), depth=2)))


def _models_in(value: Any, depth: int) -> Iterator[torch.nn.Module]:
    if isinstance(value, torch.nn.Module):
        yield from internals.outermost_models(value)
    elif depth and isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _models_in(part, depth - 1)
