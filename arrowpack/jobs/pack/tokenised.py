"""Tokenising shards into temporary files, for a job that reads its rows more than once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from arrowpack.formats.base import Unit
from arrowpack.jobs.corpus import ReadOptions, Shard
from arrowpack.jobs.reader import Reader, Tally
from arrowpack.jobs.runner import Runner, Task, Tick
from arrowpack.jobs.scan import scan
from arrowpack.jobs.spill import table_writer
from arrowpack.options import Options
from arrowpack.storage.target import Target


def tokenise_to_disk(
    shards: Sequence[Shard], schema: pa.Schema, options: Options, scratch: Target, runner: Runner
) -> tuple[list[Shard], Tally]:
    paths = [scratch.child(f"tokens-{number}.arrows") for number in range(len(shards))]
    tasks = [
        Task(partial(_write, shard, schema, options, path), shard.size)
        for shard, path in zip(shards, paths, strict=True)
    ]
    tally = sum(runner.run("Tokenising", tasks), Tally())
    files = [file for path in paths for file in path.files()]
    read_options = ReadOptions(schema, pa.schema([]), False)
    return [Shard.of([Unit(file, file.size // 8 + 1)], read_options) for file in files], tally


def _write(shard: Shard, schema: pa.Schema, options: Options, path: Target, tick: Tick) -> Tally:
    reader = Reader(shard, "input_ids", tick)
    with table_writer(path, schema) as writer:
        # `scan` checks the rows here, where an error can still name the source file.
        for window in scan(reader, options):
            writer.write_table(window.table)
    return reader.tally
