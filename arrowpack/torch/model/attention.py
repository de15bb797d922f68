"""Attention by sequence: the queries are its own tokens, and the keys are those of its path.

Tensors here are `(tokens, heads, dim)`. A causal sequence is aligned at the bottom right.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from arrowpack.torch.model.layout import Group, Layout

SOFTMAX_OPTIONS = ("softcap", "s_aux")
"""What sdpa lacks: a cap on the scores, and attention sinks."""

_masks: WeakKeyDictionary[Layout, dict[Any, torch.Tensor]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Layer:
    """How one call of an attention module attends."""

    module: Any
    backend: str
    causal: bool
    reach: int | None
    """The greatest distance at which a token sees another."""
    options: dict[str, Any]
    """What the module passes to its attention function."""

    @property
    def is_plain(self) -> bool:
        return all(self.options.get(name) is None for name in SOFTMAX_OPTIONS)


def by_sequence(
    layer: Layer, layout: Layout, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """One call of sdpa for each group. It runs on any device."""
    groups, function = layout.groups, _function(layer)
    # The backward pass of `split` is one `cat`. That of each slice would fill a whole row.
    queries = torch.split(query, [one.size * one.own for one in groups])
    keys, values = (
        torch.split(layout.paths(row), [one.size * one.length for one in groups])
        for row in (key, value)
    )
    outputs = []
    for group, *rows in zip(groups, queries, keys, values, strict=True):
        q, k, v = (torch.unflatten(row, 0, (group.size, -1)) for row in rows)
        shared, mask = group.length - group.own, None
        has_window = layer.reach is not None and layer.reach < group.length - 1
        if has_window or shared >= group.own or function is not sdpa_attention_forward:
            mask = _mask(layer, layout, group, query)
        elif shared:  # sdpa aligns at the top left, and a few empty queries cost less than a mask
            q = torch.nn.functional.pad(q, (0, 0, 0, 0, shared, 0))
        options = layer.options | {"is_causal": layer.causal}
        output = function(layer.module, *(x.transpose(1, 2) for x in (q, k, v)), mask, **options)
        outputs.append(output[0][:, -group.own :].flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _function(layer: Layer) -> Callable[..., Any]:
    """transformers' sdpa, or the model's eager attention if it uses that or needs it."""
    if layer.backend == "sdpa" or (layer.backend != "eager" and layer.is_plain):
        return sdpa_attention_forward
    names = inspect.unwrap(type(layer.module).forward).__globals__
    return names["eager_attention_forward"]  # type: ignore[no-any-return]


def _mask(layer: Layer, layout: Layout, group: Group, like: torch.Tensor) -> torch.Tensor:
    """An additive mask. All layers share it, since the backward pass keeps it."""
    known = _masks.setdefault(layout, {})
    key = group.own, group.length, layer.reach, like.dtype, like.device
    if key not in known:
        reach, shared = (
            group.length if layer.reach is None else layer.reach,
            group.length - group.own,
        )
        hidden = like.new_full((1, 1, group.own, group.length), -torch.inf)
        last = shared if layer.causal else reach
        known[key] = hidden.triu(last + 1) + hidden.tril(shared - reach - 1)
    return known[key]
