"""Whether the loss of an online trainer gives each rollout the same gradient in any micro-batch.

The model doesn't run: the trainer's own loss gets made-up outputs. Rows can affect each other in
two ways, and each has its test.

- Through the model's outputs, as with a quantile of the entropies. One draw of outputs can miss
  that. So other rows get extreme outputs, which puts them on each side of any threshold.
- Through what is known of them, such as their lengths and advantages. So the real rows are
  compared in both orders.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.trainers.methods import method_of
from arrowpack.torch.trainers.saved_state import SavedState, without_trace

Batch = dict[str, Any]
Place = tuple[int, int]
"""The number of a micro-batch, and a row of it."""

_COPIES = 8
_KEPT = 2
"""Of the copies of a row, these keep their outputs. One is rewarded, and one is punished."""
_EXTREME = 30.0


def places_of(batches: Sequence[Batch]) -> list[list[Place]]:
    sizes = (len(batch["prompt_ids"]) for batch in batches)
    return [[(number, row) for row in range(size)] for number, size in enumerate(sizes)]


def gathered(batches: Sequence[Batch], places: Sequence[Place]) -> Batch:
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


class RolloutLoss:
    """Both tests make the same number of calls on every rank, since the loss gathers metrics."""

    def __init__(self, trainer: Any, batches: Sequence[Batch]) -> None:
        self._trainer = trainer
        self._batches = batches
        self._saved = SavedState(trainer, is_thorough=False)

    def ignores_other_outputs(self) -> bool:
        """Whether a row's gradient stays the same, whatever the model gives for other rows."""
        lengths = [batch["completion_mask"].sum(1).tolist() for batch in self._batches]
        places = itertools.chain.from_iterable(places_of(self._batches))
        longest = max(places, key=lambda place: lengths[place[0]][place[1]])
        batch = gathered(self._batches, [longest] * _COPIES)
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
        before = self._gradients(self._batches, places_of(self._batches), outputs)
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
