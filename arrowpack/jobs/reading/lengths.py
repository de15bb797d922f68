"""Reading only what a plan needs of a corpus: lengths, and any groups and budgets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.columns.sizes import extra_bytes, is_wide
from arrowpack.core.columns.unpadding import ATTENTION_MASK
from arrowpack.core.planning.budgets import Budgets
from arrowpack.core.planning.groups import Groups
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.scan import scan
from arrowpack.jobs.reading.shard_reader import Reader
from arrowpack.jobs.runner import Runner, Task
from arrowpack.options import Options
from arrowpack.sources.base import Tick
from arrowpack.util.arrays import Ints, offsets_of


class Measured(NamedTuple):
    lengths: Ints
    groups: Groups | None
    budgets: Budgets | None
    firsts: Ints
    """The first row of each shard, and then the number of rows."""
    extra_bytes: tuple[Ints, Ints] | None
    """Of each row, if that was asked for and rows can be wide."""


def measure(
    corpus: Corpus, shards: Sequence[Shard], options: Options, runner: Runner, sizes: bool = False
) -> Measured:
    """With `sizes`, wide rows are read in full, to find their bytes."""
    roles, key = corpus.roles(options), options.group_by
    sizes = sizes and is_wide(corpus.schema, roles)
    if not (sizes or shards[0].read_options.max_bad_rows):  # any column can make a row bad
        needed = {roles.column, key, ATTENTION_MASK, *dict(options.budgets)}
        names = [name for name in corpus.schema.names if name in needed]
        shards = [shard.only(names) for shard in shards]
        options = options.for_lengths(roles.column, shards[0].read_options.stored.names)
    tasks = [
        Task(partial(_measure, shard, options, roles.column, sizes), shard.size) for shard in shards
    ]
    results = runner.run("Measuring", tasks)
    lengths, starts, others, per_row, per_token = map(np.concatenate, zip(*results, strict=True))
    firsts = offsets_of(np.array([len(result[0]) for result in results]))
    groups = None if key is None else Groups(starts.cumsum())
    are_counts = tuple(name not in roles.streams for name, _ in options.budgets)
    budgets = Budgets(others, are_counts) if options.budgets else None
    return Measured(lengths, groups, budgets, firsts, (per_row, per_token) if sizes else None)


def _measure(
    shard: Shard, options: Options, column: str, sizes: bool, tick: Tick
) -> list[NDArray[Any]]:
    nothing, no_budgets = np.empty(0, np.int64), np.empty((0, len(options.budgets)), np.int64)
    found: list[tuple[NDArray[Any], ...]] = [
        (nothing, np.empty(0, np.bool_), no_budgets, nothing, nothing)
    ]
    for _, table, sequences, _ in scan(Reader(shard, column, tick), options):
        lengths, groups = sequences.lengths, sequences.groups
        starts = found[0][1] if groups is None else np.diff(groups.ids, prepend=-1) > 0
        others = no_budgets if sequences.budgets is None else sequences.budgets.sizes
        extra = extra_bytes(table, sequences.roles, lengths) if sizes else (nothing, nothing)
        found.append((lengths, starts, others, *extra))
    return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]
