"""Putting the rollouts of one prompt into one micro-batch, in TRL's GRPO and RLOO trainers.

They shuffle each generated batch, so no prompt is shared. Rows move only within a *block*: a few
micro-batches of one optimiser step. Each block is checked just before it is trained, because a
setting of the loss may change from step to step.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from arrowpack.errors import InvalidValueError
from arrowpack.torch.internals import MICRO_BATCHES, PREPARE_INPUTS
from arrowpack.torch.trainers.methods import Override, TrainerReference, on_any_rank
from arrowpack.torch.trainers.rollout_loss import Batch, Place, RolloutLoss, gathered, places_of


class Regrouper:
    """It runs around the method with which the trainer generates, and picks a micro-batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = TrainerReference(trainer)
        self._grouped: dict[int, Batch] = {}
        """The micro-batches that are left of this block, by their number."""
        self._has_failed = False
        self.notes: dict[str, None] = {}
        self._override = Override(trainer, PREPARE_INPUTS, self._prepare)

    @classmethod
    def of(cls, trainer: Any) -> Regrouper | None:
        has_several = (getattr(trainer.args, "steps_per_generation", None) or 1) > 1
        return cls(trainer) if has_several else None

    def remove(self) -> None:
        self._override.remove()

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer()
        chosen = prepare(*args, **kwargs)
        if not trainer.model.training:
            return chosen
        batches = getattr(trainer, MICRO_BATCHES, None) or []
        number = next((at for at, batch in enumerate(batches) if batch is chosen), None)
        if number is None:
            self._note("this trainer keeps them in an unknown way")
            return chosen
        # Each such block lies within one optimiser step, however often the batch is used.
        size = math.gcd(len(batches), trainer.args.gradient_accumulation_steps)
        if number % size == 0:
            grouped = self._regrouped(trainer, batches[number : number + size])
            self._grouped = dict(enumerate(grouped, number))
        chosen = self._grouped.pop(number, chosen)
        if self._grouped and trainer.accelerator.sync_gradients:
            raise InvalidValueError(
                "The optimiser steps earlier than gradient_accumulation_steps says, so rollouts "
                "would move to another step. Call enable_packing on the models, not the trainer."
            )
        return chosen

    def _regrouped(self, trainer: Any, block: Sequence[Batch]) -> list[Batch]:
        """Empty if the order stays. All ranks make the same calls, and take the same decision."""
        if len(block) == 1:
            self._note("each belongs to another optimiser step. Raise gradient_accumulation_steps")
            return []
        # The last step of an epoch may have fewer micro-batches.
        steps = getattr(trainer, "current_gradient_accumulation_steps", len(block))
        is_cut_short = steps % len(block) > 0 or trainer.accelerator.sync_gradients
        if self._has_failed or is_cut_short or trainer.args.per_device_train_batch_size == 1:
            return []
        problem = None
        try:
            places = _grouped_places(block)
            grouped = [gathered(block, rows) for rows in places]
        except Exception as error:
            problem = f"they can't be moved ({type(error).__name__}: {error})"
        if self._fails(trainer, problem):
            return []
        if self._fails(trainer, _problem_of_loss(trainer, block, grouped, places)):
            return []
        return grouped

    def _fails(self, trainer: Any, problem: str | None) -> bool:
        """A loss that has failed once isn't tried again: it could pass only by chance."""
        [self._has_failed] = on_any_rank(trainer, problem is not None)
        if self._has_failed:
            self._note(problem or "the loss would change on another rank")
        return self._has_failed

    def _note(self, why: str) -> None:
        self.notes[f"The rollouts of a prompt stay in several micro-batches, because {why}."] = None


def _problem_of_loss(
    trainer: Any,
    block: Sequence[Batch],
    grouped: Sequence[Batch],
    places: Sequence[Sequence[Place]],
) -> str | None:
    try:
        loss = RolloutLoss(trainer, block)
        ignores_other_outputs = loss.ignores_other_outputs()
        keeps_gradient = loss.keeps_gradient(grouped, places)
    except Exception as error:
        return f"its loss can't be checked ({type(error).__name__}: {error})"
    if not ignores_other_outputs:
        return "the loss would change: it compares the rollouts of each micro-batch"
    if not keeps_gradient:
        return "the loss would change: it is normalised within each micro-batch"
    return None


def _grouped_places(block: Sequence[Batch]) -> list[list[Place]]:
    """For each new micro-batch, where its rows come from."""
    prompts = [batch["prompt_ids"].cpu().numpy() for batch in block]
    if len({ids.shape[1] for ids in prompts}) > 1:
        raise InvalidValueError("the prompts' width differs by micro-batch")
    seen: dict[tuple[bytes, bytes], int] = {}

    def prompt_of(place: Place) -> int:
        number, row = place
        images = block[number].get("images")
        key = prompts[number][row].tobytes(), pickle.dumps(images[row]) if images else b""
        return seen.setdefault(key, len(seen))

    places = places_of(block)
    rows = iter(sorted((place for batch in places for place in batch), key=prompt_of))
    return [[next(rows) for _ in batch] for batch in places]
