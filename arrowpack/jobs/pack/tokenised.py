"""Tokenising shards into temporary files, for a job that reads its rows more than once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from arrowpack.formats.base import Unit
from arrowpack.jobs.corpus import ReadOptions, Shard
from arrowpack.jobs.reader import Reader
from arrowpack.jobs.runner import Runner, Task, Tick
from arrowpack.jobs.scan import scan
from arrowpack.options import Options
from arrowpack.storage.sources import Source
from arrowpack.util.atomic import atomically, writing


def tokenise_to_disk(
    shards: Sequence[Shard], schema: pa.Schema, options: Options, scratch: Path, runner: Runner
) -> tuple[list[Shard], int]:
    """The shards of tokens, and how many rows held the string of a special token."""
    paths = [scratch / f"tokens-{number}.arrows" for number in range(len(shards))]
    tasks = [
        Task(partial(_write, shard, schema, options, path), shard.size)
        for shard, path in zip(shards, paths, strict=True)
    ]
    special_rows = sum(runner.run("Tokenising", tasks))
    files = [file for path in paths for file in Source.parse(path).files()]
    read_options = ReadOptions(schema, pa.schema([]), False)
    return [
        Shard.of([Unit(file, file.size // 8 + 1)], read_options) for file in files
    ], special_rows


def _write(shard: Shard, schema: pa.Schema, options: Options, path: Path, tick: Tick) -> int:
    reader = Reader(shard, "input_ids", tick)
    with (
        writing(path),
        atomically(path) as partial_path,
        pa.OSFile(str(partial_path), "wb") as file,
        pa.ipc.new_stream(file, schema) as writer,
    ):
        # `scan` checks the rows here, where an error can still name the source file.
        for window in scan(reader, options):
            writer.write_table(window.table)
    return reader.special_rows
