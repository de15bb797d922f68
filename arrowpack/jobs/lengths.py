"""Reading only what a plan needs of a corpus: lengths, and groups if there are any."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.jobs.corpus import Corpus, Shard
from arrowpack.jobs.reader import Reader
from arrowpack.jobs.runner import Runner, Task, Tick
from arrowpack.jobs.scan import scan
from arrowpack.options import Options
from arrowpack.planning.groups import Groups
from arrowpack.util.arrays import Ints, offsets_of


class Measured(NamedTuple):
    lengths: Ints
    groups: Groups | None
    firsts: Ints
    """The first row of each shard, and then the number of rows."""


def measure(corpus: Corpus, shards: Sequence[Shard], options: Options, runner: Runner) -> Measured:
    column, key = corpus.roles(options).column, options.group_by
    names = [column] if key is None else [column, key]
    reduced = replace(options, column=column, row_index=None)
    carried = [
        name
        for name in corpus.roles(options).carried
        if name in shards[0].only(names).read_options.stored.names
    ]
    reduced = replace(reduced, carry=tuple(carried), pad_values=((column, 0),))
    tasks = [Task(partial(_measure, shard.only(names), reduced), shard.size) for shard in shards]
    lengths, starts = zip(*runner.run("Measuring", tasks), strict=True)
    groups = None if key is None else Groups(np.concatenate(starts).cumsum())
    return Measured(np.concatenate(lengths), groups, offsets_of(np.array([*map(len, lengths)])))


def _measure(shard: Shard, options: Options, tick: Tick) -> tuple[Ints, NDArray[np.bool_]]:
    lengths, starts = [np.empty(0, np.int64)], [np.empty(0, np.bool_)]
    for _, _, sequences, _ in scan(Reader(shard, options.column, tick), options):
        lengths.append(sequences.lengths)
        if sequences.groups is not None:
            starts.append(np.diff(sequences.groups.ids, prepend=-1) > 0)
    return np.concatenate(lengths), np.concatenate(starts)
