"""A corpus as tokens in temporary files, for plans that read it more than once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.jobs.reading.corpus import Corpus, ReadOptions, Shard
from arrowpack.jobs.reading.shard_reader import ShardReader, scan
from arrowpack.jobs.reading.stages import Tally
from arrowpack.jobs.runner import Runner, Task
from arrowpack.jobs.spill import table_writer
from arrowpack.options import Options
from arrowpack.sources.base import Tick, Unit, reading
from arrowpack.storage.target import Target


class StagedCorpus:
    """Writes the rows of each shard, after its stages, to a file in `scratch`."""

    def __init__(
        self,
        corpus: Corpus,
        shards: Sequence[Shard],
        options: Options,
        scratch: Target,
        runner: Runner,
    ) -> None:
        self._schema = corpus.schema
        self._options = options
        self._is_local = not scratch.scheme
        paths = [scratch.child(f"tokens-{number}.arrows") for number in range(len(shards))]
        column = corpus.roles(options).column
        tasks = [
            Task(partial(_write, shard, corpus.schema, column, options, path), shard.size)
            for shard, path in zip(shards, paths, strict=True)
        ]
        self.tallies = runner.run("Reading", tasks)
        """What the stages counted in each shard."""
        self._files = [file for path in paths for file in path.files()]
        self.shards = [
            Shard.of([Unit(file, file.size // 8 + 1)], ReadOptions(corpus.schema))
            for file in self._files
        ]

    def prefixes(self) -> Prefixes:
        """What all rows have in common. Local files are mapped; others are read into memory."""
        tables = [self._schema.empty_table()]
        for file in self._files:
            with reading(file), pa.memory_map(file.path) if self._is_local else file.open() as data:
                tables.append(pa.ipc.open_stream(data).read_all())
        return Sequences(pa.concat_tables(tables), self._options).find_prefixes()


def _write(
    shard: Shard, schema: pa.Schema, column: str, options: Options, path: Target, tick: Tick
) -> Tally:
    reader = ShardReader(shard, column, tick)
    with table_writer(path, schema) as writer:
        # `scan` checks the rows here, where an error can still name the source file.
        for window in scan(reader, options):
            writer.write_table(window.table)
    return reader.ledger.tally()
