"""Filling the cache of a packed call later, by running the call again without packing.

That is needed where the packed call has nothing to put in the cache: its rows were moved to other
positions, or a recurrent layer has seen them in buckets. It is right only while the model is as it
was, so it checks the weights first, and a sample of the two calls' outputs afterwards.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.engine.hooks import only_hooks
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.reads import LABELS, OuterCall
from arrowpack.torch.engine.report import totals_of
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.sequences import CantPackError
from arrowpack.torch.engine.wrapper import Call, argument_names
from arrowpack.torch.proof.precision import lowest_tolerance
from arrowpack.torch.proof.probe import errors
from arrowpack.torch.proof.state import without_patches

_SAMPLE_COLUMNS = 8
_SAMPLE_FEATURES = 1024
_SAMPLE_WEIGHTS = 8
_LEAST_TOLERANCE = 1e-3
"""In float32, a rotary angle at position 10,000 is rounded by about this much."""
_RAN_AGAIN = (
    "The cache of a packed call was used, so the call ran again. Pass use_cache=True to a call "
    "whose cache you use."
)


def is_cache_requested(reader: OuterCall | None) -> bool:
    """Whether the caller has passed `use_cache=True`. Otherwise it is only the config's default."""
    return reader is not None and bool(reader.given.get("use_cache"))


def obstacle_to_refill(
    call: Call, rules: Rules, reader: OuterCall | None, has_noise: Callable[[], bool]
) -> CantPackError | None:
    """Why the call can't leave its cache to a `Refill`."""
    if is_cache_requested(reader):
        return CantPackError("use_cache=True", "Leave that out, unless you use the cache.")
    if rules.editing_hooks:
        why = "under a hook that edits values"
    elif not rules.refills:
        why = "in this model"
    elif reader is None:  # the proof
        return None
    elif call.module.training or has_noise():
        why = "in training mode"
    elif not internals.is_own_forward(call.module, call.ordinary):
        why = "under a replaced forward"
    elif call.module is not call.original:
        why = "under DataParallel"
    elif _has_other_ranks() and internals.is_sharded(call.module):
        why = "in a sharded model"
    else:
        return None
    return CantPackError(f"a cache, which can't be filled later {why}", "Pass use_cache=False.")


def _has_other_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@internals.uncompiled
def with_refill(output: Any, call: Call, layout: Layout) -> Any:
    """The unpacked output of a call, with a cache that a `Refill` fills at its first use."""
    from arrowpack.torch.engine.cache import DeferredCache

    name = internals.cache_field(output)
    if name is None:  # such as that of a token classifier
        return output
    cache = DeferredCache.of(Refill(call, layout, output))
    return type(output)(**output, **{name: cache})  # a new one keeps the order of its tuple


class Refill:
    """One call, to run again. It holds the model weakly, so that `del model` frees the weights."""

    def __init__(self, call: Call, layout: Layout, output: Mapping[str, Any]) -> None:
        self._module = weakref.ref(call.module)
        self._weights = WeightRecord(call.module)
        self._given = {
            name: value.clone() if isinstance(value, torch.Tensor) else value
            for name, value in call.given.items()
            if name not in (*LABELS, *internals.CACHES)
        }
        self._device = call.given["input_ids"].device
        self._is_autocast = torch.is_autocast_enabled(self._device.type)
        self._autocast_dtype = torch.get_autocast_dtype(self._device.type)

        is_real = np.ones(layout.shape, np.bool_)
        is_real.flat[layout.arrays.get("padding", [])] = False
        stop = int(np.flatnonzero(is_real.any(axis=0))[-1]) + 1
        start = max(stop - _SAMPLE_COLUMNS, 0)
        width = layout.shape[1]
        self._columns = slice(start - width, (stop - width) or None)
        """The last ones with a real token, counted from the end as `logits_to_keep` counts."""
        self._is_real = is_real[:, self._columns]
        self._sample = self._sample_of(output).clone()

    def __call__(self) -> Any:
        module = self._module()
        if module is None:
            raise _stale("the model has been deleted")
        if not self._weights.is_of(module):
            raise _stale("the model's weights or adapters have changed")
        given = self._given | {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in argument_names(module):
            given["logits_to_keep"] = -self._columns.start
        with self._as_in_first_call(module):
            output = type(module).forward(module, **given)
            tolerance = max(lowest_tolerance(module, self._device), _LEAST_TOLERANCE)
        gaps = errors(self._sample.float().cpu(), self._sample_of(output).float().cpu())
        if np.median(gaps.numpy()[self._is_real]) > tolerance:
            raise _stale("the model gives other outputs")
        if totals := totals_of(module):
            totals.add_ordinary(given, Host(given), _RAN_AGAIN, could_save_time=True)
        return output[internals.cache_field(output)]

    def _sample_of(self, output: Mapping[str, Any]) -> torch.Tensor:
        values: torch.Tensor = output["logits" if "logits" in output else "last_hidden_state"]
        return values.detach()[:, self._columns, :_SAMPLE_FEATURES]

    @contextmanager
    def _as_in_first_call(self, module: torch.nn.Module) -> Iterator[None]:
        """No hook edited that call, and those that watch have already seen it."""
        # Autocast's cache could give the caller a weight that was cast here without a gradient.
        autocast = torch.autocast(
            self._device.type, self._autocast_dtype, self._is_autocast, cache_enabled=False
        )
        with autocast, without_patches(), only_hooks(module, frozenset()), ExitStack() as stack:
            for part in module.modules():
                stack.callback(setattr, part, "training", part.training)
                part.training = False
            yield


class WeightRecord:
    """Enough of a model's weights and adapters to tell that they have changed."""

    def __init__(self, model: torch.nn.Module) -> None:
        weights, self._adapters = internals.weights_and_adapters(model)
        self._facts = _facts_of(weights)
        trained = [at for at, weight in enumerate(weights) if _is_trained(weight)]
        chosen = trained[:: len(trained) // _SAMPLE_WEIGHTS + 1]
        self._samples = {at: _end_of(weights[at]).clone() for at in chosen}
        """A fused optimiser changes the values of weights, but not their versions."""

    def is_of(self, model: torch.nn.Module) -> bool:
        weights, adapters = internals.weights_and_adapters(model)
        if adapters != self._adapters or _facts_of(weights) != self._facts:
            return False
        return all(torch.equal(_end_of(weights[at]), old) for at, old in self._samples.items())


def _facts_of(weights: list[torch.Tensor]) -> list[Any]:
    counted = (weight for weight in weights if not weight.is_inference())
    return [len(weights), weights[0].device, weights[0].dtype, *map(internals.version_of, counted)]


def _is_trained(weight: torch.Tensor) -> bool:
    return weight.requires_grad and not weight.is_meta


def _end_of(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten()[-_SAMPLE_FEATURES:]


def _stale(change: str) -> InvalidValueError:
    return InvalidValueError(
        f"This cache was to be filled at its first use, but {change} since the call that returned "
        "it. Pass use_cache=True to that call, which then fills its cache at once."
    )
