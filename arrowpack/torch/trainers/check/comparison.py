"""Comparing the loss and the gradients of a batch, with and without packing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arrowpack.torch.engine.report import PackingReport
from arrowpack.torch.trainers.check.meter import TensorCounter
from arrowpack.torch.trainers.check.passes import NotCheckedError, Passes
from arrowpack.torch.trainers.check.rounding import other_rounding
from arrowpack.torch.trainers.methods import on_any_rank

Floats = NDArray[np.float64]

_TIMED_PASSES = 2
_FEWEST_DRAWS = 2
_MOST_DRAWS = 8
"""A router's near tie flips only in some draws, so a gap gets this many chances."""
_MARGIN = 2
"""A gap may be this many times the largest that another rounding gave."""
_SINGLE_MARGIN = 8
"""The same for one weight and for the loss. They have fewer numbers, so their gaps vary more."""
_LARGEST_GAP = 0.25
"""A larger share of the gradients is never a pass, even if rounding explains it."""
_CHUNK = 1 << 24


@dataclass
class Measurement:
    """One way of running the batch. The cost is that of this rank."""

    loss: float
    """The mean of all ranks."""
    seconds: float
    peak_bytes: int | None
    report: PackingReport


@dataclass
class Gap:
    """How far one value is from that of the unchanged model."""

    name: str
    found: float
    limit: float
    """The largest gap that rounding explains."""

    @property
    def is_explained(self) -> bool:
        return self.found <= self.limit  # False for NaN


@dataclass
class Comparison:
    """What has been measured so far. All ranks get the same gaps."""

    packed: Measurement | None = None
    unpacked: Measurement | None = None
    gaps: list[Gap] = field(default_factory=list)

    @property
    def is_explained(self) -> bool:
        return all(gap.is_explained for gap in self.gaps)


class Comparer:
    """The device holds the gradients of one pass. Those of one earlier pass are on the host."""

    def __init__(self, trainer: Any, models: Sequence[torch.nn.Module], passes: Passes) -> None:
        self._trainer = trainer
        self._models = models
        self._passes = passes
        self._kept: dict[str, Tensor] = {}

    def fill(self, result: Comparison) -> None:
        """It raises `NotCheckedError` if this batch can show nothing."""
        if self._on_any_rank(not self._passes.can_repeat):
            raise NotCheckedError("the loss may draw from an iterator, which can't be put back")
        result.packed = self._measured(self._passes.packed)
        self._require_packed(result.packed.report)
        self._keep_gradients()

        result.unpacked = self._measured(self._passes.unpacked)
        distances = self._distances()
        self._kept.clear()
        norms = self._distances()
        self._keep_gradients()
        if not np.isfinite([result.unpacked.loss, *norms]).all():
            raise NotCheckedError("the loss or a gradient isn't finite, even without packing")
        if not norms.any() and not distances.any():
            raise NotCheckedError("all gradients of the batch are 0")

        found = np.append(distances, abs(result.packed.loss - result.unpacked.loss))
        draws: list[Floats] = []
        for draw in range(_MOST_DRAWS):
            with other_rounding([self._trainer.model, *self._models], draw):
                loss = self._mean(self._passes.unpacked())
            draws.append(np.append(self._distances(), abs(loss - result.unpacked.loss)))
            if not np.isfinite(draws[-1]).all():
                raise NotCheckedError("a gradient overflows with another rounding")
            result.gaps = _gaps([*self._gradients()], norms, result.unpacked.loss, found, draws)
            if len(draws) >= _FEWEST_DRAWS and result.is_explained:
                break
        if result.is_explained and np.linalg.norm(distances) > _LARGEST_GAP * np.linalg.norm(norms):
            raise NotCheckedError(
                "rounding alone changes these gradients so much that it could hide a fault. To "
                "check, run once in float32"
            )

    def _measured(self, run: Callable[[], float]) -> Measurement:
        meter = self._passes.meter
        run()  # it has the proofs, the trial of the loss, and the first use of each kernel
        peak_bytes = None
        if self._trainer.accelerator.device.type == "cpu":
            with TensorCounter() as counter:
                run()
            peak_bytes = counter.peak_bytes
        times = []
        for _ in range(_TIMED_PASSES):
            loss = run()
            times.append(meter.seconds)
        if meter.has_peak:
            peak_bytes = meter.peak_bytes
        return Measurement(self._mean(loss), min(times), peak_bytes, self._passes.report)

    def _require_packed(self, report: PackingReport) -> None:
        if self._on_any_rank(report.calls > sum(report.skipped.values())):
            return
        reasons = " ".join(report.skipped) or "The loss calls no model that has enable_packing."
        raise NotCheckedError(f"the batch wasn't packed. {reasons.rstrip('.')}")

    def _gradients(self) -> dict[str, Tensor | None]:
        """This rank's part of each gradient."""
        found = {}
        for name, weight in self._trainer.model.named_parameters():
            if weight.requires_grad:
                is_shard = hasattr(weight.grad, "to_local")
                found[name] = weight.grad.to_local() if is_shard else weight.grad
        return found

    def _keep_gradients(self) -> None:
        for name, gradient in self._gradients().items():
            if gradient is not None:
                self._kept[name] = gradient.detach().to_dense().cpu()

    def _distances(self) -> Floats:
        """For each weight, the norm of its gradient minus the kept one, over all ranks."""
        gradients = self._gradients().items()
        squares = [_squared_distance(now, self._kept.get(name)) for name, now in gradients]
        return np.sqrt(self._summed(squares))

    def _mean(self, value: float) -> float:
        return float(self._summed([value])[0] / self._trainer.accelerator.num_processes)

    def _summed(self, values: Sequence[float]) -> Floats:
        accelerator = self._trainer.accelerator
        if accelerator.num_processes == 1:
            return np.array(values)
        local = torch.tensor(values, dtype=torch.float64, device=accelerator.device)
        return np.array(accelerator.reduce(local, "sum").tolist())

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(self._trainer, flag)[0]


def _squared_distance(first: Tensor | None, second: Tensor | None) -> float:
    """A missing gradient counts as 0. Only a chunk at a time is copied to the device."""
    if first is None:
        return 0.0 if second is None else _squared_distance(second, None)
    chunks = torch.split(first.detach().to_dense().flatten(), _CHUNK)
    others = None if second is None else torch.split(second.flatten(), _CHUNK)
    total = 0.0
    for number, chunk in enumerate(chunks):
        difference = chunk.to(torch.promote_types(chunk.dtype, torch.float32))
        if others is not None:
            difference = difference - others[number].to(chunk.device)
        total += torch.linalg.vector_norm(difference).item() ** 2
    return total


def _gaps(
    names: Sequence[str], norms: Floats, loss: float, found: Floats, draws: Sequence[Floats]
) -> list[Gap]:
    """`found` and each draw have a distance for each weight, and then one for the loss.

    A gradient's gap is given as a share of its norm.
    """
    rounding = np.array(draws)
    total = max(float(np.linalg.norm(norms)), float(np.finfo(np.float32).tiny))
    share = np.linalg.norm(rounding[:, :-1], axis=1).max() / total
    whole = Gap("all gradients", float(np.linalg.norm(found[:-1]) / total), _MARGIN * share)

    # One value may have had luck in all draws, so none is held to less than the share of all.
    sizes = np.append(_SINGLE_MARGIN * norms, max(abs(loss), 1))
    limits = np.maximum(_SINGLE_MARGIN * rounding.max(axis=0), share * sizes)
    # Adam gives each weight a step of the same size, so a small gradient matters too.
    with np.errstate(divide="ignore", invalid="ignore"):
        worst = int(np.where(found == 0, 0, found / limits)[:-1].argmax())
    norm = norms[worst] or total
    weight = Gap(f"the gradient of `{names[worst]}`", found[worst] / norm, limits[worst] / norm)
    return [Gap("the loss", found[-1], limits[-1]), whole, weight]
