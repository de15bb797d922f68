"""Starting trials on the user's model, or on an equivalent if that can't run yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from arrowpack.errors import ArrowpackError, InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.proof.backends import LIKE_FLASH, can_switch, using_backend
from arrowpack.torch.proof.probe import Probe
from arrowpack.torch.proof.state import on_trial
from arrowpack.torch.proof.trials import Trial, text_trial
from arrowpack.torch.proof.twin import twin_of


class UncheckedError(InvalidValueError):
    """No trial on the model would prove anything."""


class NotRunnableError(UncheckedError):
    """The model fails on its own input, as it is now."""


@contextmanager
def open_trial(
    model: Any,
    longest: int | None = None,
    *,
    part: Callable[[Any], Any] = lambda whole: whole,
    needs_weights: bool = False,
    avoids_flash: bool = False,
) -> Iterator[Trial]:
    """The trial on text, which can fail. It is on that `part` of the model or of its twin."""
    model = internals.unwrapped(model)
    inner = internals.pretrained_in(model)
    own = internals.backend_of(inner)
    uses_flash = internals.is_flash(own) or (avoids_flash and own == "flex_attention")
    other = (internals.plain_backend(inner) if avoids_flash else LIKE_FLASH) if uses_flash else None

    def candidates() -> Iterator[tuple[torch.nn.Module, str | None]]:
        if not internals.is_sharded(model) and internals.has_weights(model):
            if not (uses_flash and avoids_flash and can_switch(model)):
                yield model, None
            if other and can_switch(model):
                yield model, other
        may_replace = (
            inner is not None and not failure and (internals.is_sharded(model) or not needs_weights)
        )
        if may_replace and (not other or can_switch(model)):
            yield twin_of(inner), other

    failure: Exception | None = None
    for candidate, backend in candidates():
        with ExitStack() as stack:
            probe = Probe(part(candidate), candidate)
            stack.enter_context(on_trial(candidate, probe.config))
            stack.enter_context(probe.with_short_windows(longest))
            if backend:
                stack.enter_context(using_backend(candidate, backend))
            try:
                trial, failure = text_trial(probe), None
            except (ArrowpackError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                failure = error
                continue
            if trial.is_sensitive():
                yield trial
                return
    fault = f"fails on its tokens alone ({failure})" if failure else "has no usable weights"
    error_type = NotRunnableError if failure else UncheckedError
    raise error_type(
        f"{type(inner or model).__name__} {fault}, so nothing can be proved on it. An output must "
        "depend on the tokens before it. Load the weights, and give the model its device and "
        "precision, but don't shard it yet."
    ) from failure
