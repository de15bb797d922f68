"""Starting trials on the user's model, or on an equivalent if that can't run yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from arrowpack.errors import ArrowpackError, InvalidTypeError, InvalidValueError
from arrowpack.torch.batching.collator import BaseCollator, traits_of
from arrowpack.torch.batching.link import backend_of, is_flash, text_config
from arrowpack.torch.checking.backends import (
    LIKE_FLASH,
    attention_modules,
    plain_backend,
    using_backend,
)
from arrowpack.torch.checking.images import find_examples
from arrowpack.torch.checking.probe import Probe, pretrained_in
from arrowpack.torch.checking.state import on_trial
from arrowpack.torch.checking.trials import Collate, MediaTrial, Problem, Trial, text_trial
from arrowpack.torch.checking.twin import has_weights, is_sharded, twin_of


class UncheckedError(InvalidValueError):
    """No trial on the model would prove anything."""


def first_problem(model: Any, collator: Collate) -> Problem | None:
    """Run the trial on text, and one for each kind of pixels that the collator takes."""
    longest, passed = None, None
    if isinstance(collator, BaseCollator):  # it refuses the pixels that it doesn't pass on
        vision, longest = traits_of(collator).vision, collator.seq_length
        passed = {*collator.keep, *(vision.columns if vision else ())}
    with open_trial(model, longest, needs_weights=True) as text:
        found = find_examples(text.probe)
        examples = [one for one in found if passed is None or passed & {*one.inputs}]
        trials = [text, *(MediaTrial(text.probe, example) for example in examples)]
        return next(filter(None, (trial.problem(collator) for trial in trials)), None)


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
    model = _unwrapped(model)
    inner = pretrained_in(model)
    uses_flash = is_flash(backend_of(text_config(getattr(inner, "config", None))))
    other = (plain_backend(inner) if avoids_flash else LIKE_FLASH) if uses_flash else None

    def candidates() -> Iterator[tuple[torch.nn.Module, str | None]]:
        if not is_sharded(model) and has_weights(model):
            if not (uses_flash and avoids_flash):
                yield model, None
            if other and attention_modules(model):
                yield model, other
        may_replace = inner is not None and not failure and (is_sharded(model) or not needs_weights)
        if may_replace and (not other or attention_modules(model)):
            yield twin_of(inner), other

    failure: Exception | None = None
    for one, backend in candidates():
        with ExitStack() as stack:
            probe = Probe(part(one))
            stack.enter_context(on_trial(one, probe.config))
            stack.enter_context(probe.with_short_windows(longest))
            if backend:
                stack.enter_context(using_backend(one, backend))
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
    raise UncheckedError(
        f"{type(inner or model).__name__} {fault}, so nothing can be proved on it. An output must "
        "depend on the tokens before it. Load the weights, and give the model its device and "
        "precision, but don't shard it yet."
    ) from failure


def _unwrapped(model: Any) -> torch.nn.Module:
    """Without the wrappers of DDP, DeepSpeed and `torch.compile`, whose calls have effects."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"Expected a torch model, not {type(model).__name__}.")
    children = dict(model.named_children())
    inner = children.get("module", children.get("_orig_mod"))
    is_wrapper = type(model).__module__.startswith(("torch.", "deepspeed."))
    return _unwrapped(inner) if is_wrapper and inner is not None else model
