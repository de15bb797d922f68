"""Starting trials on the user's model, or on an equivalent if that can't run yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from arrowpack.errors import ArrowpackError, InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.proof.backends import LIKE_FLASH, can_switch, using_backend
from arrowpack.torch.proof.precision import InFloat32, wide_convolutions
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
    in_float32: bool = True,
    asks_twin: bool = False,
) -> Iterator[Trial]:
    """The trial on text, which can fail. It is on that `part` of the model or of its twin.

    It computes in float32 if the model can. If that isn't exact enough, `asks_twin` makes each
    collator pass on a twin too.
    """
    model = internals.unwrapped(model)
    inner = internals.pretrained_in(model)
    backend = internals.backend_of(inner)
    uses_flash = internals.is_flash(backend) or (avoids_flash and backend == "flex_attention")
    other = None
    if uses_flash:
        other = internals.plain_backend(inner) if avoids_flash else LIKE_FLASH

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
            yield _beside(twin_of(inner), inner), other

    failure: Exception | None = None
    for candidate, stand_in in candidates():
        with ExitStack() as stack:
            probe = Probe(part(candidate), candidate)
            probe.is_twin = candidate is not model
            stack.enter_context(on_trial(candidate, probe.config))
            stack.enter_context(probe.with_short_windows(longest))
            if stand_in:
                stack.enter_context(using_backend(candidate, stand_in))
            try:
                trial = _start(probe, stack, in_float32)
            except (ArrowpackError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                failure = error
                continue
            failure = None
            if not trial.is_sensitive():
                continue
            if asks_twin and not probe.is_exact and inner is not None:
                with suppress(UncheckedError):  # such as a layer that needs a GPU
                    twin = open_twin_trial(inner, longest, backend=other)
                    trial.twin = stack.enter_context(twin)
                    # It was built while the model's windows were short.
                    trial.twin.probe.real_layers = probe.real_layers
            yield trial
            return
    fault = f"fails on its tokens alone ({failure})" if failure else "has no usable weights"
    error_type = NotRunnableError if failure else UncheckedError
    raise error_type(
        f"{type(inner or model).__name__} {fault}, so nothing can be proved on it. An output must "
        "depend on the tokens before it. Load the weights, and give the model its device and "
        "precision, but don't shard it yet."
    ) from failure


@contextmanager
def open_twin_trial(
    model: Any,
    longest: int | None = None,
    *,
    part: Callable[[Any], Any] = lambda whole: whole,
    backend: str | None = None,
    device: torch.device | str = "cpu",
) -> Iterator[Trial]:
    """The trial on a twin of a transformers model, in float32."""
    with ExitStack() as stack:
        try:
            twin = twin_of(model).to(device)
            probe = Probe(part(twin), twin)
            probe.is_twin = True
            stack.enter_context(on_trial(twin, probe.config))
            stack.enter_context(probe.with_short_windows(longest))
            if backend:
                stack.enter_context(using_backend(twin, backend))
            trial = _start(probe, stack, in_float32=True)
        except Exception as error:
            name = type(model).__name__
            raise UncheckedError(f"A small {name} in float32 fails ({error}).") from error
        yield trial


def _beside(twin: Any, model: Any) -> Any:
    """Recurrent layers have other kernels on a GPU."""
    return twin if model.device.type in ("cpu", "meta") else twin.to(model.device, model.dtype)


def _start(probe: Probe, stack: ExitStack, in_float32: bool) -> Trial:
    """If the model needs `InFloat32` and runs under it, that stays on until `stack` closes."""
    if in_float32 and not internals.is_quantised(probe.whole):
        mode = InFloat32()
        # It fails on a kernel that takes only half precision.
        with suppress(Exception), ExitStack() as attempt:
            attempt.enter_context(wide_convolutions(probe.whole))
            with mode:
                trial = text_trial(probe)
            probe.use_float32(mode.has_widened)
            if mode.has_widened:
                stack.enter_context(attempt.pop_all())
                stack.enter_context(mode)
            return trial
    return text_trial(probe)
