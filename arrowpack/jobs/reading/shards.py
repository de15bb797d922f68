"""Dividing a corpus into shards that split no group, and numbering their rows."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from arrowpack.core.columns.digest import NULL, keys_of, starts_group
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.shard_reader import ShardReader
from arrowpack.jobs.runner import Runner, Task
from arrowpack.options import Options
from arrowpack.sources.base import File, Tick
from arrowpack.util.arrays import offsets_of


class _ShardSummary(NamedTuple):
    """A shard's number of rows, and the groups at its two ends."""

    rows: int
    first_key: int = NULL
    last_key: int = NULL
    leading: int = 0
    """The rows in its first group."""


def shards_of(corpus: Corpus, size: int, options: Options, runner: Runner) -> list[Shard]:
    """Shards that split no group, and that know their first row if the output numbers rows."""
    shards = _with_whole_groups(corpus, size, options, runner)
    if options.row_index is None or not corpus.adds_sequences:
        return shards
    tasks = [Task(partial(_summarise, shard, None), shard.size) for shard in shards[:-1]]
    firsts = accumulate((summary.rows for summary in runner.run("Counting", tasks)), initial=0)
    return [replace(shard, first_sequence=next(firsts)) for shard in shards]


def _with_whole_groups(corpus: Corpus, size: int, options: Options, runner: Runner) -> list[Shard]:
    shards = corpus.shards(size)
    key = options.group_by
    needs_row_numbers = options.row_index is not None
    if shards[0].sequences_per_row > 1:
        needs_row_numbers = True  # its sequences are grouped by the number of their row
        if key not in corpus.read_options.stored.names:
            key = None
    if len(shards) == 1 or (key is None and not needs_row_numbers):
        return shards
    return _moved_to_group_starts(shards, _summaries(corpus, shards, key, options, runner))


def _summaries(
    corpus: Corpus, shards: list[Shard], key: str | None, options: Options, runner: Runner
) -> list[_ShardSummary]:
    """Summarise each shard, and read as few columns as that needs."""
    if key is not None:
        names = [key]
    elif all(unit.rows is not None for unit in corpus.units):
        return [_ShardSummary(sum(unit.rows or 0 for unit in shard.units)) for shard in shards]
    elif corpus.read_options.records:
        names = []
    else:
        names = [corpus.roles(options).column]
    tasks = [Task(partial(_summarise, shard.only(names), key), shard.size) for shard in shards]
    return runner.survey("Counting", tasks)


def _moved_to_group_starts(shards: list[Shard], summaries: list[_ShardSummary]) -> list[Shard]:
    """Give the rows that continue a group to the shard in which that group began.

    before    a a b | b b c | c c c | c d d
    after     a a b b b | c c c c c | d d
    """
    starts = []  # for each new shard: the old shard where it starts, and the rows skipped there
    last_key = NULL
    for number, summary in enumerate(summaries):
        continues_group = last_key != NULL and summary.first_key == last_key
        skip = summary.leading if continues_group else 0
        if skip < summary.rows or number == 0:
            starts.append((number, skip))
        if summary.rows:
            last_key = summary.last_key

    firsts = offsets_of(np.array([summary.rows for summary in summaries])).tolist()
    moved = []
    for (number, skip), (next_number, next_skip) in pairwise([*starts, (len(shards), 0)]):
        stop = next_number + 1 if next_skip else next_number
        units = tuple(unit for shard in shards[number:stop] for unit in shard.units)
        first_row = firsts[number] + skip
        rows = firsts[next_number] + next_skip - first_row
        moved.append(
            replace(shards[number], units=units, first_row=first_row, skip=skip, rows=rows)
        )
    return moved


def rows_of_files(corpus: Corpus, runner: Runner) -> Counter[File]:
    """The number of rows in each file. Only units that don't know their rows are read."""
    unknown = [unit for unit in corpus.units if unit.rows is None]
    shards = (Shard.of([unit], corpus.read_options).only([]) for unit in unknown)
    tasks = [Task(partial(_summarise, shard, None), shard.size) for shard in shards]
    counted = iter(runner.survey("Counting", tasks))
    rows = Counter[File]()
    for unit in corpus.units:
        rows[unit.file] += next(counted).rows if unit.rows is None else unit.rows
    return rows


def _summarise(shard: Shard, key: str | None, tick: Tick) -> _ShardSummary:
    rows = 0
    first_key = last_key = NULL
    leading = None
    with ShardReader(shard, None, tick) as tables:
        for table in tables:
            if key is not None and len(table):
                keys = keys_of(table, key)
                starts = rows + np.flatnonzero(starts_group(keys, last_key))
                later_starts = starts[starts > 0]
                if leading is None and len(later_starts):
                    leading = int(later_starts[0])
                if rows == 0:
                    first_key = int(keys[0])
                last_key = int(keys[-1])
            rows += len(table)
    return _ShardSummary(rows, first_key, last_key, rows if leading is None else leading)
