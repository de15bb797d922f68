"""Taking an optimiser step's micro-batches again, before the optimiser has used their gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_pre_hook

from arrowpack.errors import InvalidValueError
from arrowpack.torch.trainers.saved_state import SavedState, copied


class _MicroBatch(NamedTuple):
    args: Any
    kwargs: Any
    is_last: bool
    loss: Any


class OptimiserStep:
    """The calls of `training_step` that add up to one gradient."""

    def __init__(self, trainer: Any, can_repeat: bool) -> None:
        self._trainer = trainer
        self._start = SavedState(trainer, is_thorough=False) if can_repeat else None
        self._done: list[_MicroBatch] = []
        # DeepSpeed and LOMO change the weights within the backward pass.
        self._has_changed_weights = trainer.is_deepspeed_enabled or "lomo" in trainer.args.optim

    def run(self, training_step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._start is None:
            return training_step(*args, **kwargs)
        kept_args, kept_kwargs = copied((args, kwargs))
        with register_optimizer_step_pre_hook(self._on_optimiser):
            loss = training_step(*args, **kwargs)
        is_last = self._trainer.accelerator.sync_gradients
        self._done.append(_MicroBatch(kept_args, kept_kwargs, is_last, loss))
        return loss

    def repeat(self, training_step: Callable[..., Any]) -> Any:
        """Run the micro-batches again, from the state before the first.

        The result is the last one's loss. The trainer has already added up the earlier losses, so
        the result includes their correction.
        """
        trainer = self._trainer
        if self._start is None or self._has_changed_weights:
            raise InvalidValueError(
                "The trainer's loss has begun to read outputs on padding, which arrowpack didn't "
                "compute, and this step has already changed the weights. Mask the padding, or call "
                "disable_packing(trainer). Then resume from the last checkpoint."
            )
        operations = trainer.current_flos
        self._start.restore()
        trainer.current_flos = operations
        trainer.model_wrapped.zero_grad()
        total = 0
        for done in self._done:
            trainer.accelerator.sync_gradients = done.is_last
            total += training_step(*done.args, **done.kwargs)
        return total - sum(done.loss for done in self._done[:-1])

    def _on_optimiser(self, *_: Any) -> None:
        self._has_changed_weights = True
