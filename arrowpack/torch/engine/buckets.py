"""Sequences of similar lengths, in a few batches that are padded on the right.

One gather makes all buckets, and one gather brings the results back to the row.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arrowpack.torch.engine.costs import cost_of_call
from arrowpack.torch.engine.gather import repeat_rows
from arrowpack.torch.engine.layout import Layout
from arrowpack.util.arrays import Ints, offsets_of

_GATHER = 64
"""Gathering a token costs as much as this many scores of attention."""
_LEAST_GAIN = 1 / 256
"""The part of a layer's work that one more bucket must save. It bounds their number."""
_REST_OF_LAYER = 0.4
"""A token's other work in its layer, in scores, over the cost of a score. Both follow the width."""


class Bucket(NamedTuple):
    """One padded batch. Its tensors are `(sequences, cells)`, and padding repeats a last token."""

    queries: Tensor
    """The index in its path of each token that gets a result."""
    keys: Tensor
    """The indices of the whole path. It is `queries` itself, except in a bucket of tails."""
    is_padded: bool


class Buckets:
    """The paths of a layout, in the buckets that are cheapest for one kind of layer."""

    def __init__(self, layout: Layout, device: torch.device, cost: float, attends: bool) -> None:
        """`cost` is that of a cell, or of a score if the layer `attends`. 0 gives one bucket."""
        order_name = "tails_last" if attends else "by_length"
        order = layout.arrays[order_name]
        lengths = layout.lengths[order]
        queries = np.where(layout.is_tail & attends, layout.own, layout.lengths)[order]
        first_tail = int((queries == lengths).sum())

        depths = queries + _GATHER if attends else np.ones_like(queries)
        rest_of_layer = layout.size * (_REST_OF_LAYER * cost if attends else 1)
        work = float((lengths * depths).sum()) + rest_of_layer
        call = max(cost_of_call(device) / cost, _LEAST_GAIN * work) if cost else np.inf
        # In a tree, paths of nearly one length differ widely in their own tokens.
        grain = 0.001 if layout.is_tree else 0.1
        cuts = [0]
        for kind in (slice(0, first_tail), slice(first_tail, len(order))):
            stops = best_cuts(lengths[kind], depths[kind], call, grain)
            cuts += (kind.start + stop for stop in stops)
        if layout.is_tree and cost:
            cuts = _within(cuts, lengths, layout.size)
        self._own_counts = np.add.reduceat(layout.own[order], cuts[:-1]).tolist()

        arrays = layout.on(device)
        numbers = arrays[order_name]
        own_lengths = arrays["own_offsets"].diff()
        lasts = arrays["path_offsets"].diff() - 1
        shared = lasts + 1 - own_lengths
        steps = torch.arange(int(lengths.max()), device=device)
        self.buckets: list[Bucket] = []
        key_places, query_places, results = [], [], []
        cells = 0
        for start, stop in pairwise(cuts):
            chosen = numbers[start:stop, None]
            first = arrays["path_offsets"][chosen]
            last = lasts[chosen]
            skipped = shared[chosen]
            width = int(queries[start:stop].max())
            keys = asked = steps[: lengths[stop - 1]].minimum(last)
            if start >= first_tail:
                asked = (steps[:width] + skipped).minimum(last)
                skipped = torch.zeros_like(skipped)
            self.buckets.append(Bucket(asked, keys, bool(lengths[start] < lengths[stop - 1])))
            key_places.append((first + keys).flatten())
            query_places.append((first + asked).flatten())
            row_starts = torch.arange(cells, cells + asked.numel(), width, device=device)
            results.append(row_starts + skipped[:, 0])
            cells += asked.numel()

        self._key_shapes = [bucket.keys.shape for bucket in self.buckets]
        self._query_shapes = [bucket.queries.shape for bucket in self.buckets]
        self._keys = torch.cat(key_places)
        self._queries = torch.cat(query_places)
        self._is_shared = "paths" in arrays
        if self._is_shared:
            self._keys = arrays["paths"][self._keys]
            self._queries = arrays["paths"][self._queries]
        firsts = torch.empty_like(own_lengths).scatter_(0, numbers, torch.cat(results))
        self._results = spans(firsts, arrays["own_offsets"], layout.size)

    def paths(self, row: Tensor) -> list[Tensor]:
        """From `(size, ...)` to `(sequences, cells, ...)` for each bucket."""
        return self._spread(row, self._keys, self._key_shapes)

    def path_places(self) -> list[Tensor]:
        """For each bucket, the places in the row that `paths` would gather."""
        return _in_shapes(self._keys, self._key_shapes)

    def own_cells(self) -> tuple[list[Tensor], Tensor]:
        """`join` in two steps: the cells to take from each result, and their order in the row."""
        cells, tokens = self._results.sort()
        firsts = offsets_of(np.array([bucket.queries.numel() for bucket in self.buckets]))[:-1]
        parts = zip(torch.split(cells, self._own_counts), firsts.tolist(), strict=True)
        return [part - first for part, first in parts], tokens.argsort()

    def queries(self, row: Tensor) -> list[Tensor]:
        return self._spread(row, self._queries, self._query_shapes)

    def join(self, results: Sequence[Tensor]) -> Tensor:
        """The inverse of `queries`."""
        flat = [result.flatten(0, 1) for result in results]
        joined = torch.cat(flat) if len(flat) > 1 else flat[0]
        return joined.index_select(0, self._results.to(joined.device))

    def _spread(self, row: Tensor, places: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        places = places.to(row.device)
        cells = repeat_rows(row, places) if self._is_shared else row.index_select(0, places)
        return _in_shapes(cells, shapes)


def _in_shapes(cells: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Cut the first axis into one part of each shape."""
    if len(shapes) == 1:
        return [torch.unflatten(cells, 0, shapes[0])]
    # The backward pass of `split` is one `cat`. That of each slice would fill a whole row.
    parts = torch.split_with_sizes(cells, [shape.numel() for shape in shapes])
    return [torch.unflatten(part, 0, shape) for part, shape in zip(parts, shapes, strict=True)]


def buckets_of(layout: Layout, device: torch.device, cost: float, attends: bool) -> Buckets:
    return layout.once((device, cost, attends), lambda: Buckets(layout, device, cost, attends))


def spans(firsts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Runs that count up from `firsts`, end to end. With `total`, the host doesn't wait."""
    shifts = (firsts - offsets[:-1]).repeat_interleave(offsets.diff(), output_size=total)
    return shifts + torch.arange(total, device=firsts.device)


def _within(cuts: list[int], lengths: Ints, most_cells: int) -> list[int]:
    """More cuts, so that no bucket has more cells than that. No length may be above it."""
    starts: list[int] = []
    for start, stop in pairwise(cuts):
        starts += range(start, stop, most_cells // lengths[stop - 1])
    return [*starts, cuts[-1]]


def best_cuts(lengths: Ints, depths: Ints, call: float, grain: float = 0.1) -> list[int]:
    """The ends of the cheapest buckets, for rising lengths.

    A bucket costs `call`, and for each sequence its greatest length times its greatest depth. Cuts
    are tried only between lengths that differ by about the fraction `grain`.
    """
    if not len(lengths):
        return []
    if call == np.inf:
        return [len(lengths)]
    starts = np.flatnonzero(np.diff(np.floor(np.log(lengths) / grain), prepend=-1))
    stops = [*starts[1:].tolist(), len(lengths)]
    deepest = np.maximum.reduceat(depths, starts)
    least = np.zeros(len(stops) + 1)
    cuts: list[list[int]] = [[]]
    for last, stop in enumerate(stops):
        depth = np.maximum.accumulate(deepest[last::-1])[::-1]
        totals = least[: last + 1] + (stop - starts[: last + 1]) * depth * float(lengths[stop - 1])
        first = totals.argmin()
        least[last + 1] = totals[first] + call
        cuts.append([*cuts[first], stop])
    return cuts[-1]
