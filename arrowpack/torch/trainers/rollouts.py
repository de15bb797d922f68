"""Putting the rollouts of one prompt into one micro-batch, in TRL's GRPO and RLOO trainers.

They shuffle each generated batch, so no prompt is shared. Rows move only within a *block*: a few
micro-batches of one optimiser step. Each block is checked just before it is trained, because a
setting of the loss may change from step to step.
"""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.trainers.methods import Override, TrainerReference, method_of, on_any_rank
from arrowpack.torch.trainers.saved_state import SavedState, without_trace

Batch = dict[str, Any]
Place = tuple[int, int]
"""The number of a micro-batch, and a row of it."""

_COPIES = 8
_KEPT = 2
"""Of the copies of a row, these keep their outputs. One is rewarded, and one is punished."""
_EXTREME = 30.0


class Regrouper:
    """Replaces the micro-batch that the trainer picks from its generated batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = TrainerReference(trainer)
        self._grouped: dict[int, Batch] = {}
        """The micro-batches that are left of this block, by their number."""
        self._has_failed = False
        self.notes: dict[str, None] = {}
        self._override = Override(trainer, internals.PREPARE_INPUTS, self._prepare)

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
        batches = getattr(trainer, internals.MICRO_BATCHES, None) or []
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
        """The block's new micro-batches, or none if its order stays. All ranks decide alike."""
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
            grouped = [_gathered(block, rows) for rows in places]
        except Exception as error:
            problem = f"they can't be moved ({type(error).__name__}: {error})"
        if self._fails(trainer, problem):
            return []
        if self._fails(trainer, _problem_of_loss(trainer, block, grouped, places)):
            return []
        return grouped

    def _fails(self, trainer: Any, problem: str | None) -> bool:
        """Whether any rank has a problem. The loss isn't tried again: it could pass by chance."""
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
        loss = _RolloutLoss(trainer, block)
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

    places = _places_of(block)
    rows = iter(sorted((place for batch in places for place in batch), key=prompt_of))
    return [[next(rows) for _ in batch] for batch in places]


def _places_of(batches: Sequence[Batch]) -> list[list[Place]]:
    sizes = (len(batch["prompt_ids"]) for batch in batches)
    return [[(number, row) for row in range(size)] for number, size in enumerate(sizes)]


def _gathered(batches: Sequence[Batch], places: Sequence[Place]) -> Batch:
    """A batch of those rows. Completions were cut to their longest, so they are padded again."""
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


class _RolloutLoss:
    """Whether an online trainer's loss gives each rollout the same gradient in any micro-batch.

    The model doesn't run: the trainer's own loss gets made-up outputs. Rows can affect each other
    in two ways, and each has its test.

    - Through the model's outputs, as with a quantile of the entropies. One draw of outputs can miss
      that. So other rows get extreme outputs, which puts them on each side of any threshold.
    - Through what is known of them, such as their lengths and advantages. So the real rows are
      compared in both orders.

    Both tests make the same number of calls on every rank, since the loss gathers metrics.
    """

    def __init__(self, trainer: Any, batches: Sequence[Batch]) -> None:
        self._trainer = trainer
        self._batches = batches
        self._saved = SavedState(trainer, is_thorough=False)

    def ignores_other_outputs(self) -> bool:
        """Whether a row's gradient stays the same, whatever the model gives for other rows."""
        lengths = [batch["completion_mask"].sum(1).tolist() for batch in self._batches]
        places = itertools.chain.from_iterable(_places_of(self._batches))
        longest = max(places, key=lambda place: lengths[place[0]][place[1]])
        batch = _gathered(self._batches, [longest] * _COPIES)
        batch["advantages"] = torch.ones_like(batch["advantages"])
        batch["advantages"][1::2] = -1
        outputs = self._made_up(*batch["completion_mask"].shape)
        gradients = [self._gradient(batch, outputs)]
        for change, entropy in itertools.product([-_EXTREME, _EXTREME], repeat=2):
            extreme = outputs.clone()
            extreme[0, _KEPT:] += change
            extreme[1, _KEPT:] += entropy
            gradients.append(self._gradient(batch, extreme))
        expected, *others = (gradient[:, :_KEPT] for gradient in gradients)
        return all(_is_same(gradient, expected) for gradient in others)

    def keeps_gradient(self, grouped: Sequence[Batch], places: Sequence[Sequence[Place]]) -> bool:
        """Whether each row has the same gradient in `grouped`, which took it from that place."""
        masks = [batch["completion_mask"] for batch in self._batches]
        width = max(mask.shape[1] for mask in masks)
        outputs = self._made_up(len(masks), max(map(len, masks)), width)
        before = self._gradients(self._batches, _places_of(self._batches), outputs)
        return _is_same(self._gradients(grouped, places, outputs), before)

    def _made_up(self, *shape: int) -> Tensor:
        """Changes of the log-probabilities that are too small to be clipped, and of entropies."""
        accelerator = self._trainer.accelerator
        generator = torch.Generator().manual_seed(accelerator.process_index)
        outputs = torch.randn(2, *shape, generator=generator, device="cpu")
        outputs[0] *= 0.02 / shape[-1] ** 0.5
        outputs[1] *= 0.2
        dtype = torch.float32 if accelerator.device.type == "mps" else torch.float64
        return outputs.to(self._batches[0]["completion_mask"].device, dtype)

    def _gradients(
        self, batches: Sequence[Batch], places: Sequence[Sequence[Place]], outputs: Tensor
    ) -> Tensor:
        found = torch.zeros_like(outputs)
        for batch, sources in zip(batches, places, strict=True):
            numbers, rows = map(list, zip(*sources, strict=True))
            width = batch["completion_mask"].shape[1]
            gradient = self._gradient(batch, outputs[:, numbers, rows, :width])
            found[:, numbers, rows, :width] = gradient
        return found

    def _gradient(self, batch: Batch, outputs: Tensor) -> Tensor:
        trainer = self._trainer
        outputs = outputs.detach().requires_grad_()
        with torch.enable_grad(), without_trace(trainer, self._saved):
            change, entropy = outputs
            log_probabilities = internals.sampled_log_probabilities(batch) + change
            # Like the real one, it is no sum over rows.
            router_loss = (change * batch["completion_mask"]).sum().square()
            made_up = log_probabilities, 1 + entropy, router_loss
            setattr(trainer, internals.LOG_PROBABILITIES, lambda *_, **__: made_up)
            loss = method_of(trainer, "compute_loss")(None, dict(batch))
            return torch.autograd.grad(loss, outputs)[0]


def _is_same(found: Tensor, expected: Tensor) -> bool:
    noise = 1e-7 * expected.abs().max().item()
    return torch.allclose(found, expected, rtol=1e-5, atol=noise)
