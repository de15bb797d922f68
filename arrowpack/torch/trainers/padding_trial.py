"""Computing a trainer's loss twice on one batch, with other values in the padding of outputs.

Both passes are packed, and start from the same state. If the results differ at all, the loss reads
padding. This needs no backward pass, so it also covers frozen models and evaluation.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.engine.patch import Patch
from arrowpack.torch.engine.report import Totals
from arrowpack.torch.trainers.methods import has_stock_loss, on_any_rank
from arrowpack.torch.trainers.saved_state import SavedState, without_trace

_LARGE = 256.0
"""With values this many times too large, one cell of padding shows even in a loss in bf16."""
_SMALL = 1.25
"""For a loss that overflows on large values. It may mask them afterwards, which gives NaN."""
_LATER = 0.5, 1.0
"""A loss that looks at the step is also tried after these shares of the remaining steps."""


class PaddingTrial:
    """`compute` is the trainer's `compute_loss`. Each rank makes the same calls of it."""

    def __init__(
        self, trainer: Any, compute: Callable[..., Any], args: Any, kwargs: Any, with_outputs: bool
    ) -> None:
        self.calls: set[Hashable] = set()
        """The packed calls with padding that the loss has made."""
        self._trainer = trainer
        self._compute = compute
        self._arguments = args, kwargs
        self._with_outputs = with_outputs
        self._scale: float | None = None
        self._random = np.random.default_rng(0)
        self._reads_step = False
        self.counters: list[tuple[Any, str, int]] = []
        """Each integer attribute that a call of the loss raises: its owner, name and increase."""

    def on_padding(self, cells: Tensor, padding: Tensor, tokens: Tensor) -> None:
        """Each cell of padding gets a multiple of a random token's values."""
        if self._scale is not None:
            chosen = torch.from_numpy(self._random.integers(len(tokens), size=len(padding)))
            cells[padding] = self._scale * tokens[chosen.to(tokens.device)]

    def reads_padding(self, patches: Sequence[Patch]) -> bool:
        """On this rank."""
        saved = SavedState(self._trainer, is_thorough=True)
        if saved.has_iterator:
            raise RuntimeError("it may draw from an iterator, which can't be put back")
        with _on_trial(self._trainer.model, patches):
            first = self._result(saved)
            if not self._on_any_rank(bool(self.calls)):
                return False
            differs = self._differs(first, saved)
            changes_later = bool(self._reads_step or self.counters)
            if self._on_any_rank(changes_later and not has_stock_loss(self._trainer)):
                for share in _LATER:
                    differs |= self._differs(self._result(saved, share), saved, share)
        if not _is_finite(first[:1]):
            self.calls.clear()  # such a loss would be the same with any padding
        return differs

    def _differs(self, first: list[Tensor], saved: SavedState, later: float = 0) -> bool:
        second = self._result(saved, later, _LARGE)
        if self._on_any_rank(not _is_finite(second)):
            second = self._result(saved, later, _SMALL)
        return not _is_same(first, second)

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(self._trainer, flag)[0]

    def _result(
        self, saved: SavedState, later: float = 0, scale: float | None = None
    ) -> list[Tensor]:
        trainer = self._trainer
        self._scale = scale
        args, kwargs = copied(self._arguments, Tensor.clone)
        steps = round(later * max(trainer.state.max_steps - 1 - trainer.state.global_step, 0))
        with without_trace(trainer, saved):
            state = trainer.state = _StateAfter(trainer.state, steps)
            calls = steps * trainer.args.gradient_accumulation_steps
            for owner, name, increase in self.counters:
                setattr(owner, name, getattr(owner, name) + increase * calls)
            before = _integers_of(trainer)
            result = self._compute(*args, **kwargs)
            self._reads_step |= state.was_step_read
            if not later:
                self.counters = _increases(before)
        if isinstance(result, tuple) and not self._with_outputs:
            result = result[0]
        return [tensor.detach().cpu() for tensor in _tensors_in(result)]


class _StateAfter:
    """A `TrainerState` as it will be after some more steps. It notes whether the step is read."""

    def __init__(self, state: Any, steps: int) -> None:
        self.was_step_read = False
        self._state = state
        self._steps = steps

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._state, name)
        if name not in ("global_step", "epoch"):
            return value
        self.was_step_read = True
        if not self._steps:
            return value
        if name == "global_step":
            return value + self._steps
        return (value or 0) + self._steps * self._state.num_train_epochs / self._state.max_steps


def _integers_of(trainer: Any) -> list[tuple[Any, str, int]]:
    return [
        (owner, name, value)
        for owner in (trainer, trainer.model)
        for name, value in vars(owner).items()
        if type(value) is int
    ]


def _increases(before: list[tuple[Any, str, int]]) -> list[tuple[Any, str, int]]:
    found = []
    for owner, name, value in before:
        now = vars(owner).get(name)
        if type(now) is int and now > value:
            found.append((owner, name, now - value))
    return found


@contextmanager
def _on_trial(model: torch.nn.Module, patches: Sequence[Patch]) -> Iterator[None]:
    """No graph, no compiling, and no change to the report or the gradients."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A weight that was cast without a gradient would get none.
        stack.callback(torch.clear_autocast_cache)
        for patch in patches:
            stack.callback(setattr, patch, "totals", patch.totals)
            patch.totals = Totals()
        for weight in model.parameters():  # the loss may run a backward pass of its own
            stack.callback(_put_back, weight, weight.grad)
            weight.grad = None
        generator = torch.Generator().manual_seed(0)
        for zeros in _zeros_of_head(model):
            stack.callback(zeros.zero_)
            zeros.copy_(0.02 * torch.randn(zeros.shape, generator=generator, device="cpu"))
        yield


def _put_back(weight: Tensor, gradient: Tensor | None) -> None:
    if weight.grad is not gradient:
        weight.grad = gradient


def _zeros_of_head(model: torch.nn.Module) -> list[Tensor]:
    """A head that starts at 0 gives the same loss for any input, but not the same gradient."""
    if internals.is_sharded(model):
        return []
    backbone = internals.backbone_of(model)
    inside = set() if backbone is None else set(backbone.parameters())
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    return [weight for weight in trained if weight not in inside and not weight.any()]


def copied(value: Any, of_tensor: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Nested containers are copied, because a loss may take the labels out of its batch."""
    if isinstance(value, Tensor):
        return of_tensor(value) if of_tensor else value
    if type(value) in (list, tuple):
        return type(value)(copied(part, of_tensor) for part in value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for name, part in value.items():
            twin[name] = copied(part, of_tensor)
        return twin
    return value


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)


def _is_finite(tensors: list[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _is_same(first: list[Tensor], second: list[Tensor]) -> bool:
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    pairs = zip(first, second, strict=True)
    return all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in pairs)
