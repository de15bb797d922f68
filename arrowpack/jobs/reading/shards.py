"""Move shard boundaries so that no group is split, and number each shard's first row."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from arrowpack.core.columns.digest import NULL
from arrowpack.core.columns.keys import keys_of, starts_group
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.shard_reader import Reader
from arrowpack.jobs.runner import Runner, Task
from arrowpack.options import Options
from arrowpack.sources.base import File, Tick
from arrowpack.util.arrays import offsets_of


class _Summary(NamedTuple):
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
    shards, key = corpus.shards(size), options.group_by
    reads, numbers_rows = corpus.read_options, options.row_index is not None
    if shards[0].sequences_per_row > 1:
        numbers_rows = True  # its sequences are grouped by the number of their row
        key = key if key in reads.stored.names else None
    if len(shards) == 1 or (key is None and not numbers_rows):
        return shards
    if key is None and all(unit.rows is not None for unit in corpus.units):
        summaries = [_Summary(sum(unit.rows or 0 for unit in shard.units)) for shard in shards]
    else:
        names = [key] if key else [] if reads.records else [corpus.roles(options).column]
        tasks = [Task(partial(_summarise, shard.only(names), key), shard.size) for shard in shards]
        summaries = runner.run("Counting", tasks)
    firsts = offsets_of(np.array([summary.rows for summary in summaries])).tolist()

    # A shard leaves the rows that continue a group to the shard in which that group began.
    starts, last_key = [], NULL
    for number, summary in enumerate(summaries):
        skip = summary.leading if summary.first_key == last_key != NULL else 0
        if skip < summary.rows or number == 0:
            starts.append((number, skip))
        last_key = summary.last_key if summary.rows else last_key
    return [
        replace(
            shards[number],
            units=tuple(
                unit for shard in shards[number : stop + bool(more)] for unit in shard.units
            ),
            first_row=firsts[number] + skip,
            skip=skip,
            rows=firsts[stop] + more - firsts[number] - skip,
        )
        for (number, skip), (stop, more) in pairwise([*starts, (len(shards), 0)])
    ]


def rows_of_files(corpus: Corpus, runner: Runner) -> Counter[File]:
    unknown = [unit for unit in corpus.units if unit.rows is None]
    shards = (Shard.of([unit], corpus.read_options).only([]) for unit in unknown)
    tasks = [Task(partial(_summarise, shard, None), shard.size) for shard in shards]
    counted, rows = iter(runner.run("Counting", tasks)), Counter[File]()
    for unit in corpus.units:
        rows[unit.file] += next(counted).rows if unit.rows is None else unit.rows
    return rows


def _summarise(shard: Shard, key: str | None, tick: Tick) -> _Summary:
    rows, first, last, leading = 0, NULL, NULL, None
    with Reader(shard, None, tick) as tables:
        for table in tables:
            if key is not None and len(table):
                keys = keys_of(table, key)
                starts = rows + np.flatnonzero(starts_group(keys, last))
                if leading is None and (starts > 0).any():
                    leading = int(starts[starts > 0][0])
                first, last = first if rows else int(keys[0]), int(keys[-1])
            rows += len(table)
    return _Summary(rows, first, last, rows if leading is None else leading)
