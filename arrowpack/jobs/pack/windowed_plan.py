"""The default plan of a job: each shard is packed as a stream, into one part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from arrowpack.core.stream import pack_windows
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack.parts import Part, PartContent
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.shard_reader import ShardReader
from arrowpack.jobs.reading.shards import shards_of
from arrowpack.options import Options
from arrowpack.report import OnReport, Report, summed
from arrowpack.sources.base import Tick
from arrowpack.storage.manifest import Input, digest, part_name
from arrowpack.util.threads import stopped_by


class WindowedPlan:
    """A `PartPlan` in which no part depends on another."""

    def __init__(self, job: Job, corpus: Corpus, window: int) -> None:
        self._options = job.settings.options
        self._window = window
        self._column = corpus.roles(self._options).column
        self._shards = shards_of(corpus, job.settings.shard_size, self._options, job.runner)

        identity = job.settings.identity()
        names = (file.name for file in job.inputs.files)
        inputs = dict(zip(names, job.inputs.recorded, strict=True))
        self.parts: list[Part] = []
        for number, shard in enumerate(self._shards):
            name = part_name(number, len(self._shards))
            key = digest(identity, number, [(unit.file.size, unit.group) for unit in shard.units])
            self.parts.append(Part(number, name, key, _origin(shard, inputs)))

    def contents(self, parts: Sequence[Part]) -> list[PartContent]:
        is_only_shard = len(self._shards) == 1
        shards = [self._shards[part.number] for part in parts]
        return [
            _StreamedShard(shard, self._options, self._column, self._window, is_only_shard)
            for shard in shards
        ]

    def total(self, reports: Sequence[Report]) -> Report:
        return summed(reports, self._options)


def _origin(shard: Shard, inputs: Mapping[str, Input]) -> str:
    units = [(inputs[unit.file.name].to_json(), unit.group) for unit in shard.units]
    place = [shard.first_row, shard.skip, shard.rows]
    if shard.first_sequence:
        place.append(shard.first_sequence)
    return digest(units, *place)


@dataclass(frozen=True)
class _StreamedShard:
    """The content of a part: one shard, which is read, planned and copied a window at a time."""

    shard: Shard
    options: Options
    column: str
    window: int
    is_only_shard: bool

    @property
    def size(self) -> int:
        return self.shard.size

    def batches(self, tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]:
        def stop_if_cancelled() -> None:
            tick(0, 0)

        reports: list[Report] = []
        with ShardReader(self.shard, self.column, tick) as reader, stopped_by(stop_if_cancelled):
            batches = pack_windows(
                reader,
                self.options,
                self.window,
                reports.append,
                reader.first_row,
                self.is_only_shard,
            )
            for batch in batches:
                stop_if_cancelled()
                yield batch
        on_report(reader.ledger.tally().applied_to(summed(reports, self.options)))
