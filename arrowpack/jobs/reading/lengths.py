"""Reading only what a plan needs of a corpus: lengths, and any groups and budgets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.columns.sizes import extra_bytes, is_wide
from arrowpack.core.columns.unpadding import ATTENTION_MASK
from arrowpack.core.planning.budgets import Budgets
from arrowpack.core.planning.groups import Groups
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.shard_reader import ShardReader, scan
from arrowpack.jobs.runner import Runner, Task
from arrowpack.options import Options
from arrowpack.sources.base import Tick
from arrowpack.util.arrays import Ints, offsets_of


class Measured(NamedTuple):
    """What a plan needs to know of each row."""

    lengths: Ints
    groups: Groups | None
    budgets: Budgets | None
    firsts: Ints
    """The first row of each shard, and then the number of rows."""
    extra_bytes: tuple[Ints, Ints] | None
    """Each row's extra bytes, per row and per token. Only with `with_bytes`, for wide rows."""


def measure(
    corpus: Corpus,
    shards: Sequence[Shard],
    options: Options,
    runner: Runner,
    with_bytes: bool = False,
) -> Measured:
    """Read the lengths of all rows. `with_bytes` reads wide rows in full, to find their bytes."""
    roles = corpus.roles(options)
    key = options.group_by
    with_bytes = with_bytes and is_wide(corpus.schema, roles)
    skips_bad_rows = shards[0].read_options.max_bad_rows > 0  # any column can make a row bad
    if not (with_bytes or skips_bad_rows):
        needed = {roles.column, key, ATTENTION_MASK, *dict(options.budgets)}
        if options.share_prefixes and key is not None:  # a group's size depends on what it shares
            needed |= set(roles.tokens)
        names = [name for name in corpus.schema.names if name in needed]
        shards = [shard.only(names) for shard in shards]
        options = options.for_lengths(roles.column, shards[0].read_options.stored.names)
    tasks = [
        Task(partial(_measure, shard, options, roles.column, with_bytes), shard.size)
        for shard in shards
    ]
    results = runner.run("Measuring", tasks)
    rows = _joined(results)
    firsts = offsets_of(np.array([len(result.lengths) for result in results]))
    groups = None if key is None else Groups(rows.starts_group.cumsum())
    are_counts = tuple(name not in roles.streams for name, _ in options.budgets)
    budgets = Budgets(rows.budget_sizes, are_counts) if options.budgets else None
    extra = (rows.bytes_per_row, rows.bytes_per_token) if with_bytes else None
    return Measured(rows.lengths, groups, budgets, firsts, extra)


class _RowSizes(NamedTuple):
    """The sizes of adjacent rows. An array that the options don't need is empty."""

    lengths: Ints
    starts_group: NDArray[np.bool_]
    budget_sizes: Ints
    bytes_per_row: Ints
    bytes_per_token: Ints


def _joined(runs: Sequence[_RowSizes]) -> _RowSizes:
    return _RowSizes(*map(np.concatenate, zip(*runs, strict=True)))


def _measure(
    shard: Shard, options: Options, column: str, with_bytes: bool, tick: Tick
) -> _RowSizes:
    empty = np.empty(0, np.int64)
    no_budgets = np.empty((0, len(options.budgets)), np.int64)
    no_rows = _RowSizes(empty, np.empty(0, np.bool_), no_budgets, empty, empty)
    runs = [no_rows]
    for _, table, sequences, _ in scan(ShardReader(shard, column, tick), options):
        run = no_rows._replace(lengths=sequences.lengths)
        if sequences.groups is not None:
            run = run._replace(starts_group=np.diff(sequences.groups.ids, prepend=-1) > 0)
        if sequences.budgets is not None:
            run = run._replace(budget_sizes=sequences.budgets.sizes)
        if with_bytes:
            per_row, per_token = extra_bytes(table, sequences.roles, sequences.lengths)
            run = run._replace(bytes_per_row=per_row, bytes_per_token=per_token)
        runs.append(run)
    return _joined(runs)
