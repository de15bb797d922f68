"""Giving whole sequences to a layer that mixes tokens in its own way, such as a scan.

Its own `forward` runs on each bucket. It is causal, so padding on the right reaches no real token.
The proof finds these layers: they get the right input on a packed row, and give a wrong output.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.masks import Attention, LayerType, attention_mask
from arrowpack.torch.engine import wrapper
from arrowpack.torch.engine.adapters.attention import type_of_layer
from arrowpack.torch.engine.buckets import Buckets, buckets_of, spans
from arrowpack.torch.engine.gather import gather_paths, recomputed, repeat_rows, widened
from arrowpack.torch.engine.layout import Layout, separate_places
from arrowpack.torch.engine.packed import (
    PACKED,
    Packed,
    is_our_mask,
    off_row,
    packed_for,
    packed_in,
)
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.sequences import packed_sequences
from arrowpack.torch.engine.wrapper import Call
from arrowpack.torch.pickles import restore
from arrowpack.torch.proof.state import in_training

Made = TypeVar("Made")
_KERNEL_CALLS = 30
"""About how many kernels one call of such a layer runs."""
_CHECKED = 70, 5, 130
"""The lengths in the check of boundaries. Kernels scan in chunks of 64."""
_verdicts: dict[Any, bool] = {}


class RecurrentAdapter:
    columns = ()
    is_active = True

    def matches(self, module: torch.nn.Module, rules: Rules) -> bool:
        return isinstance(module, rules.mixers)

    def attach(self, module: torch.nn.Module) -> None:
        # transformers removes the `forward` when it installs its kernels, at each change of mode.
        if not wrapper.is_installed(module):
            wrapper.install(module, self)
        if not internals.has_hook(module, AdapterCheck):
            module.register_forward_pre_hook(AdapterCheck(), with_kwargs=True)

    def detach(self, module: torch.nn.Module) -> None:
        if isinstance(wrapper.handler_of(module), RecurrentAdapter):
            wrapper.uninstall(module)
        internals.remove_hooks(module, AdapterCheck)

    def handle(self, call: Call) -> Any:
        packed = packed_for(call.module, (), call.given)
        if packed is None:
            return _run(call, call.given)
        return _run_packed(call, packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("recurrent",)


class AdapterCheck:
    """A hook for the second pass of a checkpoint, before which nothing confirms the model."""

    @internals.uncompiled
    def __call__(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if packed_in(args, kwargs) is not None and not wrapper.is_installed(module):
            raise InvalidValueError(
                f"The forward of {type(module).__name__} was replaced during a packed step, so its "
                "sequences would see each other. Call backward before you call train() or eval()."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("adapter check",)


class _OneRow:
    """All paths end to end, for a kernel that takes their boundaries."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        arrays = layout.on(device)
        offsets, edges = arrays["own_offsets"], arrays["path_offsets"]
        _, keys, _, longest = layout.boundaries(device)
        numbers = torch.repeat_interleave(edges.diff(), output_size=int(layout.lengths.sum()))
        self.arguments = dict(zip(BOUNDARIES, (keys, keys, longest, longest), strict=True))
        self.arguments["seq_idx"] = numbers.int()[None]
        self._paths = arrays.get("paths")
        self._own = spans(edges[1:] - offsets.diff(), offsets, layout.size)

    def paths(self, row: Tensor) -> list[Tensor]:
        return [(row if self._paths is None else repeat_rows(row, self._paths))[None]]

    def join(self, results: list[Tensor]) -> Tensor:
        row = results[0].squeeze(0)
        return row if self._paths is None else row.index_select(0, self._own)


@internals.uncompiled
@off_row()
def _run_packed(call: Call, packed: Packed) -> Any:
    module = call.module
    layout = packed.layout
    given = {name: value for name, value in call.given.items() if name != PACKED}
    attends = internals.has_attention(module)
    device = next(value.device for value in given.values() if isinstance(value, Tensor))

    is_sharded = internals.has_sharded_parts(module)  # each rank must then call it equally often
    may_join = not (attends or is_sharded or layout.is_tree)
    if may_join and _takes_boundaries(call, given, layout.size, device):
        layout.kernels.add(f"{type(module).__name__} with boundaries")
        row = layout.once(("one row", device), lambda: _OneRow(layout, device))
        return _run_on(row, call, given, layout.size)

    layout.kernels.add(f"{type(module).__name__} in buckets")
    per_token = 6 * sum(weight.numel() for weight in module.parameters()) + 1
    buckets = buckets_of(layout, device, 0 if is_sharded else per_token / _KERNEL_CALLS, False)
    if layout.is_tree and not is_sharded:
        return _run_on_tree(buckets, call, given, layout.size)
    return _run_on(buckets, call, given, layout.size)


def _run_on(rows: Buckets | _OneRow, call: Call, given: dict[str, Any], size: int) -> Any:
    spread = _for_each_row(given, size, rows.paths)

    def arguments(number: int) -> dict[str, Any]:
        return _arguments(call, given, size, lambda tensor: spread[id(tensor)][number])

    if isinstance(rows, _OneRow):
        results = [_run(call, arguments(0) | rows.arguments)]
    else:
        results = [_run(call, arguments(number)) for number in range(len(rows.buckets))]
    return _joined(results, lambda hidden: rows.join(hidden)[None])


def _run_on_tree(buckets: Buckets, call: Call, given: dict[str, Any], size: int) -> Any:
    """The backward pass keeps buckets of up to `size` cells in all, and runs the others again."""
    wide = _for_each_row(given, size, widened)
    own_cells, order = buckets.own_cells()

    def run(places: Tensor, cells: Tensor) -> Any:
        def paths(tensor: Tensor) -> Tensor:
            return gather_paths(wide[id(tensor)], places.to(tensor.device), tensor.dtype)

        def own_tokens(hidden: list[Tensor]) -> Tensor:
            return hidden[0].flatten(0, 1).index_select(0, cells)[None]

        return _joined([_run(call, _arguments(call, given, size, paths))], own_tokens)

    results = []
    room = size
    for places, cells in zip(buckets.path_places(), own_cells, strict=True):
        if places.numel() <= room:
            room -= places.numel()
            results.append(run(places, cells))
        else:
            results.append(recomputed(run, places, cells))
    return _joined(results, lambda hidden: torch.cat(hidden, 1).index_select(1, order))


def _for_each_row(
    given: dict[str, Any], size: int, make: Callable[[Tensor], Made]
) -> dict[int, Made]:
    """By the id of each argument with a value per token: what `make` gives for it as a row."""
    made: dict[int, Made] = {}

    def note(tensor: Tensor, axis: int) -> Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = make(tensor.squeeze(axis).movedim(axis, 0))
        return tensor

    _per_token(given, size, note)
    return made


def _arguments(
    call: Call, given: dict[str, Any], size: int, paths_of: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """The layer's arguments for one bucket. `paths_of` gives `(sequences, cells, ...)`."""
    spread = []

    def in_bucket(tensor: Tensor, axis: int) -> Tensor:
        spread.append(paths_of(tensor))
        return spread[-1].movedim((0, 1), (axis, axis + 1))

    def with_mask(value: Any) -> Any:
        return _mask(call.module, spread[0]) if is_our_mask(value) else value

    arguments: dict[str, Any] = _mapped(_per_token(given, size, in_bucket), with_mask)
    return arguments


def _mask(module: torch.nn.Module, hidden: Tensor) -> Tensor | None:
    """What the model gives this layer for such rows without padding."""
    if not internals.has_attention(module):
        return None
    inner = next(filter(internals.uses_attention_interface, module.modules()), None)
    layer = LayerType("full_attention") if inner is None else type_of_layer(inner, causal=True)
    backend = internals.backend_of(module if inner is None else inner)
    rows, width = hidden.shape[:2]
    is_plain = min(layer.reach or width, layer.chunk or width) >= width
    if internals.is_flash(backend) or (is_plain and backend == "sdpa" and inner is not None):
        return None
    cells = torch.arange(width, device=hidden.device)[None]
    attention = Attention(True, (layer,), hidden.dtype)
    mask = attention_mask(0 * cells, 0 * cells, cells, attention, "additive")
    return cast(Tensor, mask).expand(rows, -1, -1, -1)


def _run(call: Call, given: dict[str, Any]) -> Any:
    # A reentrant checkpoint gives gradients only to arguments that are passed by position.
    [(_, first), *others] = given.items()
    return call.ordinary(first, **dict(others)) if call.is_positional else call.ordinary(**given)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {name: _mapped(part, change) for name, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(part, change) for part in value)
    return change(value)


def _per_token(given: dict[str, Any], size: int, change: Callable[[Tensor, int], Tensor]) -> Any:
    """Change each tensor that has the axes `(1, size)`. `change` gets the first of the two."""

    def changed(value: Any) -> Any:
        for axis in (0, 1) if isinstance(value, Tensor) else ():
            if value.shape[axis : axis + 2] == (1, size):
                return change(value, axis)
        return value

    return _mapped(given, changed)


def _joined(results: list[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    """The results as one row. What isn't a hidden state, such as attention's weights, is None."""
    if isinstance(results[0], tuple):
        return tuple(_joined(list(parts), join) for parts in zip(*results, strict=True))
    is_hidden = isinstance(results[0], Tensor) and results[0].ndim == 3
    return join(results) if is_hidden else None


def _takes_boundaries(call: Call, given: dict[str, Any], size: int, device: torch.device) -> bool:
    """Whether the layer keeps the sequences of one row apart, if it gets their boundaries.

    Not every layer passes the boundaries on to all of its kernels.
    """
    if not _may_take_boundaries(device):
        return False
    dtypes = tuple(value.dtype for value in given.values() if isinstance(value, Tensor))
    case = type(call.module), call.module.training, device, dtypes
    if case not in _verdicts:
        _verdicts[case] = False
        with suppress(Exception), torch.no_grad(), in_training(call.module, call.module.training):
            _verdicts[case] = _boundaries_are_right(call, given, size, device)
    return _verdicts[case]


def _may_take_boundaries(device: torch.device) -> bool:
    """Only GPU kernels do."""
    return device.type != "cpu"


def _boundaries_are_right(
    call: Call, given: dict[str, Any], size: int, device: torch.device
) -> bool:
    """Whether the output is that of buckets, and a change to one sequence reaches no other."""
    positions = np.concatenate([np.arange(length) for length in _CHECKED])[None]
    sequences = packed_sequences(positions)
    layout = Layout(positions.shape, sequences, separate_places(positions.size, sequences))
    tokens = torch.arange(layout.size, device=device)

    def output(rows: Buckets | _OneRow, places: Tensor) -> Tensor:
        def sample(tensor: Tensor, axis: int) -> Tensor:
            return tensor.index_select(axis + 1, places % size)

        result = _run_on(rows, call, _per_token(given, size, sample), layout.size)
        hidden: Tensor = result[0] if isinstance(result, tuple) else result
        return hidden[0].float()

    row = _OneRow(layout, device)
    first = _CHECKED[0]
    found = output(row, tokens)
    expected = output(Buckets(layout, device, 0, False), tokens)
    changed = output(row, tokens + (tokens < first))
    is_near = (found - expected).norm() < 0.03 * expected.norm()
    is_sensitive = not torch.equal(changed[:first], found[:first])
    return bool(is_near) and is_sensitive and torch.equal(changed[first:], found[first:])
