"""Which calls of a trainer's models may leave out their padding.

A call computes its padding until a trial has shown that the trainer's loss doesn't read it. That
includes every call outside the loss, such as one from a callback. After the trial, the backward
pass still watches the padding, and a step in which it gets a gradient is taken again.

The loss of most trainers gathers values from all ranks. So the ranks agree on each trial, at places
that they all reach: in a few calls of the loss, and at the end of a step.
"""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.engine.patch import Patch
from arrowpack.torch.engine.reads import OnPadding, OuterCall, Recording, has_gradient
from arrowpack.torch.engine.sequences import CantPackError
from arrowpack.torch.engine.wrapper import Call
from arrowpack.torch.trainers.methods import (
    Override,
    TrainerReference,
    has_stock_loss,
    is_stock,
    method_of,
    on_any_rank,
)
from arrowpack.torch.trainers.padding_trial import PaddingTrial
from arrowpack.torch.trainers.steps import OptimiserStep

_CALLS_TO_WAIT = 8
"""A trial that is due waits this many calls of the loss for a batch with padding."""
_MOST_TRIALS = 16
_FIRST_REVIEW = 64
"""The loss is tried again after this many steps, and then after four times as many."""


@dataclass
class _Phase:
    """What is known of the loss in training, or in one kind of evaluation."""

    reader: str
    """It ends the words "padding that ..." in the report."""
    with_outputs: bool = False
    """Whether the trainer uses the model's outputs too, and not only the loss."""
    why_computed: str | None = None
    """Set once the padding is computed for good."""
    cleared: set[Hashable] = field(default_factory=set)
    """The calls whose padding the loss didn't read."""
    wants_trial: bool = False
    """Whether this rank has met a call that isn't cleared."""
    calls_to_wait: int = _CALLS_TO_WAIT
    trials: int = 0


class PaddingCheck:
    """The `PaddingJudge` of a trainer's models. `find_patches` gives their patches."""

    def __init__(self, trainer: Any, find_patches: Callable[[], list[Patch]]) -> None:
        self._trainer = TrainerReference(trainer)
        self._find_patches = find_patches
        self._phase: _Phase | None = None
        self._is_in_loss = False
        self._is_scoring = False
        self._switches: Hashable = None
        """The result of `_switches_of`. With other switches, the loss counts as untried."""
        self._trial: PaddingTrial | None = None
        self._overrides = [
            Override(trainer, "training_step", self._training_step),
            Override(trainer, "prediction_step", self._prediction_step),
            Override(trainer, "compute_loss", self._compute_loss),
        ]
        if hasattr(trainer, internals.LOG_PROBABILITIES):
            self._overrides.append(Override(trainer, internals.LOG_PROBABILITIES, self._score))
        self.start()

    def start(self) -> None:
        """Forget what was found. A new run may have another loss, or other models."""
        self._training = _Phase("the trainer's loss reads")
        self._evaluation = _Phase("the trainer's loss reads in evaluation")
        self._prediction = _Phase("is part of the trainer's predictions", with_outputs=True)
        self._step: OptimiserStep | None = None
        self._steps = 0
        self._next_review = _FIRST_REVIEW
        self._is_reviewing = False
        self._has_gradient: Tensor | None = None
        self._has_unwatched_calls = False
        """Whether a call without a backward pass has left out its padding in training."""
        self._counters: set[str] = set()
        """The attributes that the loss counts up. A trial has tried their later values."""
        self._patches = weakref.WeakSet(self._find_patches())
        self._claim_models()

    def remove(self) -> None:
        for override in self._overrides:
            override.remove()
        for patch in self._patches:
            if patch.padding_judge is self:
                patch.padding_judge = None

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """For extra passes in a training step. What they find out about the loss is forgotten."""
        with self._within(
            _training=copy.deepcopy(self._training),
            _counters=set(self._counters),
            _phase=None,
            _has_gradient=None,
            _has_unwatched_calls=False,
            _is_reviewing=False,
        ):
            yield

    @contextmanager
    def rehearsed_step(self) -> Iterator[None]:
        """A pass of a `rehearsal` that leaves out padding as a training step would."""
        phase = self._training
        with self._within(_phase=phase):
            yield
        if self._end_step(phase):
            phase.why_computed = phase.reader

    def rehearsed_call(self) -> AbstractContextManager[None]:
        """The same for one call of a model. It doesn't need the other ranks."""
        return self._within(_phase=self._training, _is_in_loss=True)

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    def permit(self, patch: Any, reader: OuterCall) -> OnPadding:
        """Let a call leave out its padding, or raise `CantPackError`."""
        call = id(patch), self._switches
        if self._trial is not None:
            self._trial.calls.add(call)
            return self._watch if self._trial.is_in_real_call else self._trial.on_padding
        phase = self._phase
        # A loss may run the model again in the backward pass, and that must take the same path.
        if phase is not None and (self._is_in_loss or internals.is_in_backward_pass()):
            if phase.why_computed is not None:
                raise _padding_is_computed(phase.why_computed)
            if call not in phase.cleared:
                phase.wants_trial = True
                raise _padding_is_computed("the trainer's loss hasn't been tried on yet")
            return self._watch
        if phase is not None and self._is_scoring and phase.why_computed is None:
            return self._watch
        if internals.gives_only_scores(reader.model, reader.given) and not patch.is_head_watched:
            return self._watch
        raise _padding_is_computed("code outside the trainer's compute_loss may read")

    def recording_of(self, call: Call) -> Recording | None:
        if self._trial is None or self._trial.tape is None:
            return None
        return self._trial.tape.recording_of(call)

    def _watch(self, cells: Tensor, padding: Tensor, _tokens: Tensor) -> None:
        """Have the backward pass note a gradient in the padding of an output."""
        if self._phase is not self._training:
            return
        if not cells.requires_grad:
            self._has_unwatched_calls = True
            return

        def note(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            found = has_gradient(gradient, padding)
            earlier = self._has_gradient
            self._has_gradient = found if earlier is None else earlier | found.to(earlier.device)

        cells.register_hook(note)  # type: ignore[no-untyped-call, unused-ignore]

    def _claim_models(self) -> None:
        """Another trainer may have run the same models since."""
        for patch in self._patches:
            patch.padding_judge = self

    @contextmanager
    def _within(self, **values: Any) -> Iterator[None]:
        """Give attributes these values, until the body ends."""
        before = {name: vars(self)[name] for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def _training_step(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer()
        phase = self._training
        self._claim_models()
        if self._step is None:
            may_be_cleared = phase.trials > 0 or phase.calls_to_wait > 0
            may_skip_padding = may_be_cleared and phase.why_computed is None
            self._step = OptimiserStep(trainer, can_repeat=may_skip_padding)
        with self._within(_phase=phase):
            loss = self._step.run(run, args, kwargs)
            if not trainer.accelerator.sync_gradients:
                return loss
            step = self._step
            self._step = None
            if self._end_step(phase):
                phase.why_computed = phase.reader
                loss = step.repeat(run)
        self._steps += 1
        if self._is_review_due():
            self._is_reviewing = True
            phase.wants_trial = bool(phase.cleared)
            phase.calls_to_wait = _CALLS_TO_WAIT
        return loss

    def _is_review_due(self) -> bool:
        """Whether the next step tries the loss again. All ranks get the same answer."""
        if self._steps == self._next_review:
            self._next_review *= 4
            return True
        # No backward pass watches a frozen model, so a run must not end without another trial.
        trainer = self._trainer()
        steps_left = trainer.state.max_steps - trainer.state.global_step - 1
        if steps_left != 1 or has_stock_loss(trainer):
            return False
        return self._agree(self._has_unwatched_calls)

    def _prediction_step(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # compute_metrics, and the caller of predict, may read any cell of the predictions.
        is_loss_only = args[2] if len(args) > 2 else kwargs.get("prediction_loss_only")
        uses_only_loss = is_loss_only and is_stock(self._trainer(), "prediction_step")
        phase = self._evaluation if uses_only_loss else self._prediction
        self._claim_models()
        with self._within(_phase=phase, _is_in_loss=False):
            result = run(*args, **kwargs)
        self._end_step(phase)
        return result

    def _end_step(self, phase: _Phase) -> bool:
        """Agree on the next trial. The result is whether padding got a gradient on any rank."""
        if phase.why_computed is not None:
            return False
        was_read = False
        if phase is self._training:
            was_read = self._has_gradient is not None and bool(self._has_gradient)
            self._has_gradient = None
        was_read, wants_trial = on_any_rank(self._trainer(), was_read, phase.wants_trial)
        if wants_trial and phase.trials < _MOST_TRIALS:
            phase.calls_to_wait = _CALLS_TO_WAIT
        return was_read

    def _score(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """TRL scores rollouts with the old and the reference policy. Only the loss reads that."""
        trainer = self._trainer()
        is_known = has_stock_loss(trainer) and is_stock(trainer, internals.LOG_PROBABILITIES)
        is_cleared = self._phase is not None and bool(self._phase.cleared)
        with self._within(_is_scoring=is_known or is_cleared):
            return score(*args, **kwargs)

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        phase = self._phase
        if phase is None or self._is_in_loss:
            return compute(*args, **kwargs)
        trainer = self._trainer()
        self._switches = _switches_of(trainer) - self._counters
        with self._within(_is_in_loss=True):
            if self._is_trial_due(phase, [args, kwargs]):
                patches = list(self._patches)
                trial = PaddingTrial(trainer, patches, compute, (args, kwargs), phase.with_outputs)
                self._run_trial(phase, trial)
                if trial.real_result is not None:
                    return trial.real_result
            return compute(*args, **kwargs)

    def _is_trial_due(self, phase: _Phase, arguments: Any) -> bool:
        """For a call of the loss with these arguments. All ranks get the same answer."""
        if not phase.calls_to_wait or phase.why_computed is not None:
            return False
        phase.calls_to_wait -= 1
        has_padding = _has_padding(arguments)
        is_due = phase.wants_trial if has_padding is None else has_padding
        can_pack = any(patch.is_enabled for patch in self._patches)
        return self._agree(is_due and can_pack)

    def _run_trial(self, phase: _Phase, trial: PaddingTrial) -> None:
        phase.trials += 1
        phase.calls_to_wait = 0
        phase.wants_trial = False
        is_read = False
        failure = None
        try:
            with self._within(_trial=trial):
                is_read = trial.reads_padding()
        except Exception as error:  # if the loss itself is at fault, its real call raises again
            failure = f"{type(error).__name__}: {error}".rstrip(".")
        is_read, has_failed = on_any_rank(self._trainer(), is_read, failure is not None)
        if has_failed:
            why = failure or "it failed on another rank"
            phase.why_computed = f"the trainer's loss may read. It can't be tried ({why})"
        elif is_read:
            phase.why_computed = phase.reader
        if phase is self._training and self._is_reviewing:
            self._is_reviewing = False
            was_unwatched = self._has_unwatched_calls and trial.calls <= phase.cleared
            if is_read and self._agree(was_unwatched):
                raise InvalidValueError(
                    "The trainer's loss has begun to read the padding of a frozen model, which "
                    "arrowpack didn't compute, so earlier steps may be wrong. Mask the padding, or "
                    "call disable_packing(trainer), and train again."
                )
        phase.cleared |= trial.calls
        self._counters.update(name for _, name, _ in trial.counters)

    def _agree(self, flag: bool) -> bool:
        return on_any_rank(self._trainer(), flag)[0]


def _padding_is_computed(why: str) -> CantPackError:
    return CantPackError(f"padding that {why}", could_save_time=False)


def _has_padding(value: Any) -> bool | None:
    """Whether a mask in these arguments has a 0. None if there is no mask."""
    if isinstance(value, Mapping):
        masks = internals.padding_masks_in(value)
        if masks:
            return not all(mask.all() for mask in masks)
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return None
    found = {_has_padding(part) for part in value} - {None}
    return any(found) if found else None


def _switches_of(trainer: Any) -> frozenset[str]:
    """The flags and numbers that the loss names, and that aren't 0. A callback may turn one on."""
    functions = method_of(trainer, "compute_loss"), type(trainer.model).forward
    found = set()
    for owner, function in zip((trainer, trainer.model), functions, strict=True):
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None:
            continue
        for name in code.co_names:
            value = vars(owner).get(name)
            if isinstance(value, int | float) and value:
                found.add(name)
    return frozenset(found)
