"""Reading only what a plan needs of a corpus: lengths, and groups if there are any."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.columns.sequences import Sequences
from arrowpack.errors import counting_rows_from
from arrowpack.files.corpus import Corpus, Shard
from arrowpack.files.reader import Reader
from arrowpack.files.runner import Runner, Task, Tick
from arrowpack.jit import Ints, offsets_of
from arrowpack.options import Options
from arrowpack.planning.groups import Groups
from arrowpack.planning.pieces import cut
from arrowpack.windows import SMALL_WINDOW, windows


class Measured(NamedTuple):
    lengths: Ints
    groups: Groups | None
    firsts: Ints
    """The first row of each shard, and then the number of rows."""


def measure(corpus: Corpus, shards: Sequence[Shard], options: Options, runner: Runner) -> Measured:
    column, key = corpus.roles(options).column, options.group_by
    names = [column] if key is None else [column, key]
    bare = replace(options, column=column, carry=tuple(names[1:]), row_index=None)
    bare = replace(bare, pad_values=((column, 0),))
    tasks = [Task(partial(_measure, shard.only(names), bare), shard.size) for shard in shards]
    lengths, starts = zip(*runner.run("Measuring", tasks), strict=True)
    groups = None if key is None else Groups(np.concatenate(starts).cumsum())
    return Measured(np.concatenate(lengths), groups, offsets_of(np.array([*map(len, lengths)])))


def _measure(shard: Shard, options: Options, tick: Tick) -> tuple[Ints, NDArray[np.bool_]]:
    lengths, starts, first = [np.empty(0, np.int64)], [np.empty(0, np.bool_)], shard.first_row
    with Reader(shard, options.column, tick) as tables:
        for table, _ in windows(tables, options, SMALL_WINDOW):
            with counting_rows_from(first):
                sequences = Sequences(table, options)
                # What can't be cut must fail here, where its file is still known.
                cut(sequences.lengths, options, sequences.groups)
            lengths.append(sequences.lengths)
            if sequences.groups is not None:
                starts.append(np.diff(sequences.groups.ids, prepend=-1) > 0)
            first += len(table)
    return np.concatenate(lengths), np.concatenate(starts)
