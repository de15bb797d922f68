"""Computing a trainer's loss twice on one batch, with other values in the padding of outputs.

Both passes are packed, and start from the same state. If the results differ at all, the loss reads
padding. This needs no backward pass, so it also covers frozen models and evaluation.

The models run only in the first pass. The second pass replays their outputs:

    first pass    batch --> models --> packed outputs --> usual padding --> loss
                                             |                               | equal?
    second pass                              +----------> other padding --> loss

A replay skips what else the models do, such as their hooks. So it can only clear a loss. If the
results differ, both passes are made again, and the models run in each.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.engine.patch import Patch
from arrowpack.torch.engine.report import Totals
from arrowpack.torch.trainers.methods import has_stock_loss, on_any_rank
from arrowpack.torch.trainers.replay import Tape
from arrowpack.torch.trainers.saved_state import SavedState, copied, without_trace

_LARGE = 256.0
"""With values this many times too large, one cell of padding shows even in a loss in bf16."""
_SMALL = 1.25
"""For a loss that overflows on large values. It may mask them afterwards, which gives NaN."""
_LATER = 0.5, 1.0
"""A loss that looks at the step is also tried after these shares of the remaining steps."""


class PaddingTrial:
    """One trial, on one call of `compute_loss`. Each rank makes the same passes."""

    def __init__(
        self,
        trainer: Any,
        patches: Sequence[Patch],
        compute_loss: Callable[..., Any],
        arguments: tuple[Any, Any],
        with_outputs: bool,
    ) -> None:
        self.calls: set[Hashable] = set()
        """The packed calls with padding that the loss has made."""
        self.counters: list[tuple[Any, str, int]] = []
        """Each integer attribute that a call of the loss raises: its owner, name and increase."""
        self.tape: Tape | None = None
        self.is_in_real_call = False
        self.real_result: Any = None
        """What the trainer's real call gave, if it was the first pass and needs no padding."""
        self._trainer = trainer
        self._patches = patches
        self._compute_loss = compute_loss
        self._arguments = arguments
        self._with_outputs = with_outputs
        self._scale: float | None = None
        self._random = np.random.default_rng(0)
        self._reads_step = False

    @cached_property
    def _start(self) -> SavedState:
        """The state before the first pass."""
        return SavedState(self._trainer, is_thorough=True)

    def on_padding(self, cells: Tensor, padding: Tensor, tokens: Tensor) -> None:
        """Each cell of padding gets a multiple of a random token's values."""
        if self._scale is not None:
            chosen = torch.from_numpy(self._random.integers(len(tokens), size=len(padding)))
            cells[padding] = self._scale * tokens[chosen.to(tokens.device)]

    def reads_padding(self) -> bool:
        """Whether the loss reads padding on this rank. It raises if the loss can't be tried."""
        if self._start.has_iterator:
            raise RuntimeError("it may draw from an iterator, which can't be put back")
        if self._is_cleared_by_replay():
            return False
        with _on_trial(self._trainer.model, self._patches):
            first = self._trial_pass()
            is_read = self._on_any_rank(bool(self.calls)) and self._depends_on_padding(first)
        if not _is_finite(first[:1]):
            self.calls.clear()  # such a loss would be the same with any padding
        return is_read

    def _is_cleared_by_replay(self) -> bool:
        trainer = self._trainer
        # The ranks of a sharded model must all run its layers, and one may have nothing to replay.
        if internals.is_sharded(trainer.model):
            return False
        self.tape = Tape(trainer.accelerator.device)
        try:
            with suppress(Exception):  # the passes without a replay will show whose fault it is
                if _can_take_back_real_call(trainer):
                    return self._clears_real_call()
                with _on_trial(trainer.model, self._patches):
                    return self._replay_agrees(self._trial_pass())
            return False
        finally:
            self.tape = None

    def _clears_real_call(self) -> bool:
        """Make the real call the first pass. It is taken back unless the replay agrees with it."""
        with ExitStack() as take_back:
            take_back.callback(self._start.restore)
            for patch in self._patches:
                take_back.callback(setattr, patch, "totals", copy.deepcopy(patch.totals))
            result = self._real_call()

            end = SavedState(self._trainer, is_thorough=True)
            self._start.restore()
            with _on_trial(self._trainer.model, self._patches):
                if not self._replay_agrees(self._compared_part(result)):
                    return False
            end.restore()
            take_back.pop_all()
        self.real_result = result
        return True

    def _replay_agrees(self, first: list[Tensor]) -> bool:
        """Whether a replay with other padding gives the first result, on all ranks."""
        if not self._on_any_rank(bool(self.calls)):
            return True
        # If a replay raises, it must do so on all ranks, so each needs calls to replay.
        if self._on_any_rank(not self.calls or not _is_finite(first[:1])):
            return False
        return not self._on_any_rank(self._depends_on_padding(first))

    def _depends_on_padding(self, first: list[Tensor]) -> bool:
        differs = self._differs(first)
        changes_later = bool(self._reads_step or self.counters)
        if self._on_any_rank(changes_later and not has_stock_loss(self._trainer)):
            for share in _LATER:
                differs |= self._differs(self._trial_pass(share), share)
        return differs

    def _differs(self, first: list[Tensor], later: float = 0) -> bool:
        second = self._trial_pass(later, _LARGE)
        if self._on_any_rank(not _is_finite(second)):
            second = self._trial_pass(later, _SMALL)
        return not _is_same(first, second)

    def _real_call(self) -> Any:
        self.is_in_real_call = True
        try:
            return self._call_loss()
        finally:
            self.is_in_real_call = False

    def _trial_pass(self, later: float = 0, scale: float | None = None) -> list[Tensor]:
        """The loss after the share `later` of the remaining steps, with padding of that scale."""
        trainer = self._trainer
        self._scale = scale
        remaining_steps = max(trainer.state.max_steps - 1 - trainer.state.global_step, 0)
        steps = round(later * remaining_steps)
        calls = steps * trainer.args.gradient_accumulation_steps
        with without_trace(trainer, self._start):
            state = trainer.state = _StateAfter(trainer.state, steps)
            for owner, name, increase in self.counters:
                setattr(owner, name, getattr(owner, name) + increase * calls)
            before = _integers_of(trainer)
            result = self._call_loss()
            self._reads_step |= state.was_step_read
            self.counters = self.counters or _increases(before)
        return self._compared_part(result)

    def _call_loss(self) -> Any:
        if self.tape is not None:
            self.tape.rewind()
        args, kwargs = copied(self._arguments, Tensor.clone)
        return self._compute_loss(*args, **kwargs)

    def _compared_part(self, result: Any) -> list[Tensor]:
        if isinstance(result, tuple) and not self._with_outputs:
            result = result[0]
        return [tensor.detach().cpu() for tensor in _tensors_in(result)]

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(self._trainer, flag)[0]


def _can_take_back_real_call(trainer: Any) -> bool:
    """With gradients, a user's loss may train a model itself. DeepSpeed counts forward passes."""
    if not has_stock_loss(trainer) or trainer.is_deepspeed_enabled:
        return False
    return not _zeros_of_head(trainer.model)  # a trial must give those other values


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
            stack.callback(_put_back_gradient, weight, weight.grad)
            weight.grad = None
        generator = torch.Generator().manual_seed(0)
        for zeros in _zeros_of_head(model):
            stack.callback(zeros.zero_)
            zeros.copy_(0.02 * torch.randn(zeros.shape, generator=generator, device="cpu"))
        yield


def _put_back_gradient(weight: Tensor, gradient: Tensor | None) -> None:
    if weight.grad is not gradient:
        weight.grad = gradient


def _zeros_of_head(model: torch.nn.Module) -> list[Tensor]:
    """The head's weights that are all 0. They hide its input from the loss, not the gradient."""
    if internals.is_sharded(model):
        return []
    backbone = internals.backbone_of(model)
    inside = set() if backbone is None else set(backbone.parameters())
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    return [weight for weight in trained if weight not in inside and not weight.any()]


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
    return all(torch.equal(left.nan_to_num(), right.nan_to_num()) for left, right in pairs)
