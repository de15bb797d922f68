"""Running the check inside the trainer's first call of its loss.

By then the trainer has wrapped the model, loaded its checkpoint, read the batch and generated any
rollouts. So the check gets the real batch, and never touches the data loader.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.trainers.check.comparison import Comparer, Comparison
from arrowpack.torch.trainers.check.passes import NotCheckedError, Passes
from arrowpack.torch.trainers.check.table import table_of
from arrowpack.torch.trainers.methods import Override, TrainerReference
from arrowpack.torch.trainers.padding import PaddingCheck

_TRIES = 3
"""If a batch can show nothing, the first batch of the next step is tried."""


class FirstBatchCheck:
    def __init__(
        self,
        trainer: Any,
        find_models: Callable[[Any], Sequence[torch.nn.Module]],
        padding: PaddingCheck,
    ) -> None:
        if library := internals.owns_gradients(trainer):
            raise InvalidValueError(
                f"The check can't read the gradients under {library}. Run it once on one device, "
                "or with DDP or FSDP2. Then train without the check."
            )
        self._trainer = TrainerReference(trainer)
        self._find_models = find_models
        self._padding = padding
        self._tries_left = 0
        self._is_due = False
        self._override = Override(trainer, "compute_loss", self._compute_loss)

    def remove(self) -> None:
        self._override.remove()

    def on_train_begin(self) -> None:
        self._tries_left = _TRIES
        self._is_due = True

    def on_step_end(self) -> None:
        if self._is_due:
            self._tries_left = 0
            self._say("NOT CHECKED: the trainer's step doesn't call compute_loss.")
        self._is_due = self._tries_left > 0

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_due and self._trainer().model.training and torch.is_grad_enabled():
            self._is_due = False
            self._check(compute, (args, kwargs))
        return compute(*args, **kwargs)

    def _check(self, compute: Callable[..., Any], arguments: tuple[Any, Any]) -> None:
        trainer = self._trainer()
        models = self._find_models(trainer)
        result = Comparison()
        why_not = None
        with Passes(trainer, models, self._padding, compute, arguments) as passes:
            try:
                Comparer(trainer, models, passes).fill(result)
            except NotCheckedError as error:  # its traceback holds memory, which must go first
                why_not = str(error)

        table = table_of(trainer, result)
        if why_not is not None:
            self._tries_left -= 1
            then = "The next step is tried." if self._tries_left else "The run goes on unchecked."
            self._say(f"NOT CHECKED: {why_not}. {then}", table)
            return
        self._tries_left = 0
        if result.is_explained:
            self._say("PASSED: packing changes no more than rounding explains.", table)
            return
        self._say("FAILED: packing changes more than rounding explains.", table)
        gap = next(gap for gap in result.gaps if not gap.is_explained)
        raise InvalidValueError(
            f"The check failed: with packing, the gap in {gap.name} is {gap.found:.2e}, but "
            f"rounding explains only {gap.limit:.2e}. Train without `arrowpack run` and "
            "enable_packing, and please report the printed table."
        )

    def _say(self, verdict: str, table: str | None = None) -> None:
        if self._trainer().is_world_process_zero():
            body = f"\n\n{table}\n" if table else ""
            print(f"\narrowpack check: {verdict}{body}", file=sys.stderr, flush=True)
