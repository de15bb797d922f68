"""The default way to divide a job: each shard is packed as a stream, into one part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from arrowpack.core.stream import pack_windows
from arrowpack.jobs.pack.parts import Part
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.shard_reader import Reader
from arrowpack.jobs.reading.shards import shards_of
from arrowpack.jobs.runner import Runner
from arrowpack.options import Options
from arrowpack.report import OnReport, Report, summed
from arrowpack.sources.base import Tick
from arrowpack.storage.manifest import Input, digest
from arrowpack.storage.settings import Settings
from arrowpack.util.threads import stopped_by


class Windowed:
    def __init__(self, corpus: Corpus, settings: Settings, window: int, runner: Runner) -> None:
        self._options = options = settings.options
        column = corpus.roles(options).column
        shards = shards_of(corpus, settings.shard_size, options, runner)
        self._parts = [
            _ShardPart(shard, options, column, window, len(shards) == 1) for shard in shards
        ]
        job = settings.identity()
        self.keys = [
            digest(job, number, [(unit.file.size, unit.group) for unit in shard.units])
            for number, shard in enumerate(shards)
        ]

    def origins(self, inputs: Mapping[str, Input]) -> list[str]:
        return [
            digest(
                [(inputs[unit.file.name].to_json(), unit.group) for unit in shard.units],
                *(shard.first_row, shard.skip, shard.rows),
                *filter(None, [shard.first_sequence]),
            )
            for shard in (part.shard for part in self._parts)
        ]

    def parts(self, numbers: Sequence[int]) -> list[Part]:
        return [self._parts[number] for number in numbers]

    def total(self, reports: Sequence[Report]) -> Report:
        return summed(reports, self._options)


@dataclass(frozen=True)
class _ShardPart:
    shard: Shard
    options: Options
    column: str
    window: int
    is_only: bool

    @property
    def size(self) -> int:
        return self.shard.size

    def batches(self, tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]:
        reports: list[Report] = []
        with Reader(self.shard, self.column, tick) as tables, stopped_by(lambda: tick(0, 0)):
            first_row = tables.first_row
            for batch in pack_windows(
                tables, self.options, self.window, reports.append, first_row, self.is_only
            ):
                tick(0, 0)
                yield batch
        on_report(tables.ledger.tally().applied_to(summed(reports, self.options)))
