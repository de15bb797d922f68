"""Putting the rollouts of one prompt into one micro-batch, in TRL's GRPO and RLOO trainers.

They shuffle each generated batch, so no prompt is shared. Rows move only within one optimiser step,
and only if the trainer's own loss then gives each token the same gradient.
"""

from __future__ import annotations

import copy
import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.internals import LOG_PROBABILITIES, MICRO_BATCHES, PREPARE_INPUTS

Batch = dict[str, Any]
Place = tuple[int, int]
"""The number of a micro-batch, and a row of it."""
_SCATTERED = "The rollouts of a prompt stay in several micro-batches"


class Regrouper:
    """It stands in for the method with which the trainer generates, and picks a micro-batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._previous = vars(trainer).get(PREPARE_INPUTS)
        self._prepare = getattr(trainer, PREPARE_INPUTS)
        self._batches: list[Batch] | None = None
        self._has_moved = False
        self.notes: dict[str, None] = {}
        setattr(trainer, PREPARE_INPUTS, self)

    @classmethod
    def of(cls, trainer: Any) -> Regrouper | None:
        return cls(trainer) if getattr(trainer.args, "steps_per_generation", 1) > 1 else None

    def remove(self) -> None:
        vars(self._trainer).pop(PREPARE_INPUTS)
        vars(self._trainer).update({PREPARE_INPUTS: self._previous} if self._previous else {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer, chosen = self._trainer, self._prepare(*args, **kwargs)
        if not trainer.model.training:
            return chosen
        batches = getattr(trainer, MICRO_BATCHES, None) or []
        number = next((at for at, batch in enumerate(batches) if batch is chosen), None)
        if number is None:
            self.notes[f"{_SCATTERED}, because this trainer keeps them in an unknown way."] = None
            return chosen
        # Each such block lies within one optimiser step, however often the batch is used.
        block = math.gcd(len(batches), trainer.args.gradient_accumulation_steps)
        if batches is not self._batches:
            self._batches = batches
            self._has_moved = self._regroup(batches, block)
        if self._has_moved and trainer.accelerator.sync_gradients and (number + 1) % block:
            raise InvalidValueError(
                "The optimiser steps earlier than gradient_accumulation_steps says, so rollouts "
                "would move to another step. Call enable_packing on the models, not the trainer."
            )
        return batches[number]

    def _regroup(self, batches: list[Batch], block: int) -> bool:
        """In place. Every rank makes the same calls, since the loss gathers its metrics."""
        if block == 1:
            why = "each belongs to another optimiser step. Raise gradient_accumulation_steps"
            self.notes[f"{_SCATTERED}, because {why}."] = None
            return False
        try:
            places = _grouped_places(batches, block)
            grouped = [_gathered(batches, own) for own in places]
            before = _gradient(self._trainer, batches, _places(batches))
            after = _gradient(self._trainer, grouped, places)
            differs = not (after - before).abs().max() < 1e-4 * before.abs().max()
            why = "the loss would change: it is normalised within each micro-batch"
        except Exception as error:
            differs, why = True, f"its loss can't be checked ({type(error).__name__}: {error})"
        accelerator = self._trainer.accelerator
        if accelerator.reduce(torch.tensor(int(differs), device=accelerator.device), "sum"):
            self.notes[f"{_SCATTERED}, because {why}."] = None
            return False
        batches[:] = grouped
        return True


def _places(batches: Sequence[Batch]) -> list[list[Place]]:
    sizes = (len(batch["prompt_ids"]) for batch in batches)
    return [[(number, row) for row in range(size)] for number, size in enumerate(sizes)]


def _grouped_places(batches: Sequence[Batch], block: int) -> list[list[Place]]:
    prompts = [batch["prompt_ids"].cpu().numpy() for batch in batches]
    if len({own.shape[1] for own in prompts}) > 1:
        raise InvalidValueError("the prompts' width differs by micro-batch")
    images = [batch.get("images") for batch in batches]
    seen: dict[tuple[bytes, bytes], int] = {}

    def prompt_of(place: Place) -> int:
        number, row = place
        own = images[number]
        key = prompts[number][row].tobytes(), pickle.dumps(own[row]) if own else b""
        return seen.setdefault(key, len(seen))

    places, grouped = _places(batches), []
    for start in range(0, len(places), block):
        part = places[start : start + block]
        rows = iter(sorted((place for own in part for place in own), key=prompt_of))
        grouped += [[next(rows) for _ in own] for own in part]
    return grouped


def _gathered(batches: Sequence[Batch], places: Sequence[Place]) -> Batch:
    """Completions were cut to each micro-batch's longest, so they are padded again."""
    found: Batch = {}
    for name, first in batches[0].items():
        if first is None or (isinstance(first, Tensor) and first.ndim == 0):
            if any(batch[name] is not first for batch in batches):
                raise InvalidValueError(f"{name!r} differs by micro-batch")
            found[name] = first
            continue
        if any(len(batch[name]) != len(batch["prompt_ids"]) for batch in batches):
            raise InvalidValueError(f"{name!r} has no entry for each row")
        rows = [batches[number][name][row] for number, row in places]
        if not isinstance(first, Tensor):
            found[name] = rows
        elif first.ndim == 1:
            found[name] = torch.stack(rows)
        else:
            found[name] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return found


def _gradient(trainer: Any, batches: Sequence[Batch], places: Sequence[Sequence[Place]]) -> Tensor:
    """That of the trainer's loss, for made-up outputs of the model, which doesn't run."""
    masks = [batch["completion_mask"] for batch in batches]
    shape = len(batches), max(map(len, masks)), max(mask.shape[1] for mask in masks)
    generator = torch.Generator().manual_seed(0)
    outputs = (0.2 * torch.randn(2, *shape, generator=generator)).to(masks[0].device)
    advantages = torch.randn(shape[:2], generator=generator).to(masks[0].device)
    outputs.requires_grad_()
    losses = []
    for batch, mask, own in zip(batches, masks, places, strict=True):
        numbers, rows = map(list, zip(*own, strict=True))
        change, entropies = outputs[:, numbers, rows, : mask.shape[1]] * mask
        log_probabilities = internals.sampled_log_probabilities(batch) + change
        router_loss = change.sum().square()  # like the real one, it is no sum over rows
        made_up = batch | {"advantages": advantages[numbers, rows]}
        with _without_trace(trainer, (log_probabilities, 1 + entropies, router_loss)):
            losses.append(trainer.compute_loss(None, made_up))
    return torch.autograd.grad(torch.stack(losses).sum(), outputs)[0]


@contextmanager
def _without_trace(trainer: Any, outputs: tuple[Tensor, ...]) -> Iterator[None]:
    """The loss gets these outputs. It records metrics, and may adapt a coefficient."""
    attributes = vars(trainer)
    before = dict(attributes)
    attributes[internals.METRICS] = copy.deepcopy(before[internals.METRICS])
    attributes[LOG_PROBABILITIES] = lambda *_, **__: outputs
    try:
        with torch.enable_grad():
            yield
    finally:
        attributes.clear()
        attributes.update(before)
