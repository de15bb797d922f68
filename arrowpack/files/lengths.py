"""Reading only the lengths of a corpus."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from arrowpack.columns.index import lengths_of
from arrowpack.files.corpus import Corpus, Shard
from arrowpack.files.reader import Reader
from arrowpack.files.runner import Runner, Task, Tick
from arrowpack.jit import Ints
from arrowpack.options import Options
from arrowpack.planning.pieces import cut


def read_lengths(
    corpus: Corpus, shards: Sequence[Shard], options: Options, runner: Runner
) -> list[Ints]:
    """The length of each row, for each shard."""
    column = corpus.roles(options).column
    tasks = [
        Task(partial(_lengths, shard.only([column]), column, options), shard.size)
        for shard in shards
    ]
    return runner.run("Measuring", tasks)


def _lengths(shard: Shard, column: str, options: Options, tick: Tick) -> Ints:
    with Reader(replace(shard, first_row=0), column, tick) as tables:
        parts = [lengths_of(column, table.column(column)) for table in tables]
        lengths = np.concatenate([np.empty(0, np.int64), *parts])
        if options.overflow == "error":  # here, where a row's file is known
            cut(lengths, options)
    return lengths
