"""Forward and backward passes of a trainer's loss on one batch, which leave no trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.engine.guard import Guard
from arrowpack.torch.engine.patch import patch_of
from arrowpack.torch.engine.report import PackingReport, Totals, report_of
from arrowpack.torch.engine.wrapper import Call
from arrowpack.torch.proof.state import without_noise
from arrowpack.torch.trainers.check.meter import Meter
from arrowpack.torch.trainers.check.unpacked import Unpacker
from arrowpack.torch.trainers.methods import on_any_rank
from arrowpack.torch.trainers.padding import PaddingCheck
from arrowpack.torch.trainers.saved_state import SavedState, copied, without_trace

_TOO_LARGE = (
    "the batch doesn't fit in memory without packing. To check, run once with a smaller batch "
    "size or shorter packs, or with gradient checkpointing"
)
_LOSS_SCALE = 1024
"""Without it, small gradients are 0 in float16. A new run's own scale is meant to overflow."""
_EMPTY = object()


class NotCheckedError(Exception):
    """This batch can't show whether packing is right. All ranks raise it together."""


class Passes:
    """A context in which each pass starts from the same state. All ranks make the same passes.

    After a pass, its gradients are in the weights. At the end, all is as it was before.
    """

    def __init__(
        self,
        trainer: Any,
        models: Sequence[torch.nn.Module],
        padding: PaddingCheck,
        compute_loss: Callable[..., Any],
        arguments: tuple[Any, Any],
    ) -> None:
        self.meter = Meter(trainer.model, trainer.accelerator.device)
        self.report = PackingReport()
        """Of the last pass."""
        self._trainer = trainer
        self._models = models
        self._patches = {model: patch for model in models if (patch := patch_of(model))}
        self._padding = padding
        self._compute_loss = compute_loss
        self._arguments = arguments
        self._stack = ExitStack()
        self._leaves: set[Tensor] = set()
        self._is_first = True
        self._failure: str | None = None
        """Why a pass without packing has failed on this rank."""

    def __enter__(self) -> Passes:
        trainer = self._trainer
        with ExitStack() as stack:
            stack.callback(self.meter.release)
            stack.enter_context(_without_noise([trainer.model, *self._models]))
            stack.enter_context(internals.outside_training(trainer.model_wrapped))
            stack.enter_context(self._padding.rehearsal())
            for patch in self._patches.values():
                stack.enter_context(_replaced(patch, "totals", Totals()))
                stack.enter_context(_replaced(patch, "guard", Guard()))  # it warns only once
            self._start = SavedState(trainer, is_thorough=True)
            self._stack = stack.pop_all()
        self._set_aside(trainer.model.parameters())
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_gradients()
        self._stack.close()

    @property
    def can_repeat(self) -> bool:
        return not self._start.has_iterator

    def packed(self) -> float:
        """The loss, as the run computes it."""
        for patch in self._patches.values():
            patch.totals = Totals()
        with self._padding.rehearsed_step():
            loss = self._run(self._backward)
        self.report = report_of([patch.totals for patch in self._patches.values()])
        return loss

    def unpacked(self) -> float:
        """The loss of the unchanged models."""
        unpackers = {patch: Unpacker(model) for model, patch in self._patches.items()}
        with ExitStack() as stack:
            for patch, unpacker in unpackers.items():
                handle = partial(self._handle, unpacker, patch.handle)
                stack.enter_context(_replaced(patch, "handle", handle))
            try:
                loss = self._run(self._backward_or_note)
            except Exception as error:
                self._note_failure(error, can_go_on=self._is_alone)
        flags = self._failure == _TOO_LARGE, self._failure is not None
        is_too_large, has_failed = on_any_rank(self._trainer, *flags)
        if is_too_large:
            raise NotCheckedError(_TOO_LARGE)
        if has_failed:
            raise NotCheckedError(self._failure or "the pass without packing fails on another rank")
        self.report = PackingReport(computed=sum(each.computed for each in unpackers.values()))
        return loss

    def _run(self, backward: Callable[[Tensor], None]) -> float:
        self._drop_gradients()
        try:
            with without_trace(self._trainer, self._start), self.meter.running():
                loss = self._forward()
                backward(loss)
        finally:
            torch.clear_autocast_cache()  # its casts belong to the graph of this pass
        return loss.item()

    def _forward(self) -> Tensor:
        args, kwargs = copied(self._arguments, Tensor.clone)
        result = self._compute_loss(*args, **kwargs)
        loss: Tensor = result[0] if isinstance(result, tuple) else result
        return loss.mean()  # `DataParallel` gives one for each device

    def _backward(self, loss: Tensor) -> None:
        if self._is_first:  # the loss may have weights of its own
            self._is_first = False
            self._set_aside(internals.leaves_of(loss))
        accelerator = self._trainer.accelerator
        scale = 1 if accelerator.scaler is None else _LOSS_SCALE
        if loss.requires_grad:
            with torch.autocast(accelerator.device.type, enabled=False):
                (loss * scale).backward()  # type: ignore[no-untyped-call, unused-ignore]

    def _backward_or_note(self, loss: Tensor) -> None:
        try:
            self._backward(loss)
        except Exception as error:
            self._note_failure(error, can_go_on=not self._is_sharded)

    def _handle(self, unpacker: Unpacker, as_usual: Callable[[Call], Any], call: Call) -> Any:
        """After a failure, a rank ends the pass packed, since the loss may wait for all ranks."""
        if unpacker.is_in_call or self._is_alone:
            return unpacker.handle(call)
        if self._failure is None:
            try:
                return unpacker.handle(call)
            except Exception as error:
                self._note_failure(error, can_go_on=not self._is_sharded)
        with self._padding.rehearsed_call():
            return as_usual(call)

    def _note_failure(self, error: Exception, can_go_on: bool) -> None:
        """The run itself doesn't need a pass without packing, so it goes on if all ranks can."""
        is_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if is_of_memory or should_reduce_batch_size(error):
            self._failure = _TOO_LARGE
        else:
            self._failure = f"the pass without packing fails ({type(error).__name__}: {error})"
        if not can_go_on:
            raise InvalidValueError(
                f"The run can't go on from the middle of a pass of the check: {self._failure}."
            ) from error

    @property
    def _is_sharded(self) -> bool:
        return internals.is_sharded(self._trainer.model)

    @property
    def _is_alone(self) -> bool:
        return self._trainer.accelerator.num_processes == 1 and not self._is_sharded

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        """Until the end, these have no gradient but ours, and no hook, such as an optimiser's."""
        for leaf in leaves:
            if leaf.requires_grad and leaf not in self._leaves:
                self._leaves.add(leaf)
                self._stack.enter_context(internals.without_gradient_hooks(leaf))
                self._stack.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None

    def _drop_gradients(self) -> None:
        for leaf in (*self._leaves, *self._trainer.model.parameters()):
            leaf.grad = None


@contextmanager
def _without_noise(models: Sequence[torch.nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(without_noise(model))
            if embedding := internals.embedding_with_neftune(model):
                stack.enter_context(_replaced(embedding, internals.NEFTUNE_ALPHA, 0.0))
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _EMPTY)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _EMPTY:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
