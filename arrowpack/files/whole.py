"""`window="all"`: one plan for the whole corpus, applied through the disk.

The corpus is read twice: for its lengths, and then to spill each piece to the part that the plan
puts it in. A part is small enough to load and assemble.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from arrowpack.columns.assemble import Assembly
from arrowpack.columns.index import wrap
from arrowpack.columns.sequences import Sequences
from arrowpack.errors import InvalidValueError, counting_rows_from
from arrowpack.files.corpus import Corpus, Shard
from arrowpack.files.lengths import measure
from arrowpack.files.manifest import Settings, digest
from arrowpack.files.parts import Part
from arrowpack.files.reader import Reader
from arrowpack.files.runner import Runner, Task, Tick
from arrowpack.files.shards import shards_of
from arrowpack.files.spill import Segment, bucket_edges, by_bucket, load, spill
from arrowpack.jit import Ints
from arrowpack.options import Options
from arrowpack.planning.layout import Layout, lay_out
from arrowpack.planning.pieces import Pieces
from arrowpack.report import OnReport, Report, summed
from arrowpack.table import report_on
from arrowpack.windows import DEFAULT_WINDOW, windows


class AsAWhole:
    def __init__(self, corpus: Corpus, settings: Settings, scratch: Path, runner: Runner) -> None:
        self._options = options = settings.options
        self._column, self._scratch, self._runner = corpus.roles(options).column, scratch, runner
        self._shards = shards_of(corpus, settings.shard_size, options, runner)
        lengths, groups, self._firsts = measure(corpus, self._shards, options, runner)
        self._layout = layout = lay_out(lengths, options, groups)

        # A part is held in memory, so it is smaller than a shard, which is only streamed.
        limit = min(settings.shard_size, 2 * DEFAULT_WINDOW)
        self._edges = bucket_edges(layout.fills(options), np.diff(layout.offsets), limit)
        plan = hashlib.sha256()
        for array in (layout.order, layout.offsets, self._edges):
            plan.update(array.data)
        job = settings.to_json(), plan.hexdigest()
        self.keys = [digest(*job, number) for number in range(len(self._edges) - 1)]
        self._cutting = Report(seq_length=options.seq_length)

    def parts(self, numbers: Sequence[int]) -> list[Part]:
        layout, options = self._layout, self._options
        positions = np.empty_like(layout.order)
        positions[layout.order] = np.arange(len(positions))
        bounds = np.searchsorted(layout.pieces.rows, self._firsts)
        edges, wanted = layout.offsets[self._edges], frozenset(numbers)

        tasks = []
        for number, shard in enumerate(self._shards):
            mine = slice(bounds[number], bounds[number + 1])
            rows = range(self._firsts[number], self._firsts[number + 1])
            work = _Spilling(
                shard, options, self._column, rows, layout.pieces.take(mine), positions[mine]
            )
            path = self._scratch / f"{number}.arrows"
            tasks.append(Task(partial(work.run, path, edges, wanted), shard.size))
        results = self._runner.run("Sorting", tasks)

        self._cutting = summed((report for _, report in results), options.seq_length)
        segments = by_bucket((one for some, _ in results for one in some), len(self.keys))
        parts: list[Part] = []
        for number in numbers:
            offsets = layout.offsets[self._edges[number] : self._edges[number + 1] + 1]
            tokens = int(layout.places[offsets[-1]] - layout.places[offsets[0]])
            parts.append(_SpilledPart(segments[number], offsets - offsets[0], options, tokens))
        return parts

    def total(self, reports: Sequence[Report]) -> Report:
        prove, packs = self._layout.lower_bound, sum(report.packs for report in reports)
        return replace(self._cutting, packs=packs, lower_bound=prove() if prove else None)


@dataclass(frozen=True)
class _Spilling:
    """One shard's share of the plan. `rows` and `pieces` count rows across the corpus."""

    shard: Shard
    options: Options
    column: str
    rows: range
    pieces: Pieces
    positions: Ints

    def run(
        self, path: Path, edges: Ints, wanted: frozenset[int], tick: Tick
    ) -> tuple[list[Segment], Report]:
        reports: list[Report] = []
        with Reader(replace(self.shard, first_row=self.rows.start), self.column, tick) as tables:
            segments = spill(path, self._sorted(tables, reports.append), edges, wanted)
        return segments, summed(reports, self.options.seq_length)

    def _sorted(self, tables: Reader, on_report: OnReport) -> Iterator[tuple[pa.Table, Ints]]:
        first = self.rows.start
        for table, _ in windows(tables, self.options, DEFAULT_WINDOW):
            start, stop = np.searchsorted(self.pieces.rows, [first, first + len(table)])
            order = start + np.argsort(self.positions[start:stop])
            numbered = self.pieces.take(order)
            pieces = numbered._replace(rows=numbered.rows - first)
            with counting_rows_from(first):
                sequences = Sequences(table, self.options)
            self._require((pieces.starts + pieces.lengths <= sequences.lengths[pieces.rows]).all())
            on_report(report_on(sequences, pieces))
            rows = sequences.extract(pieces).append_column("", wrap(numbered.rows))
            yield rows, self.positions[order]
            first += len(table)
        self._require(first == self.rows.stop)

    def _require(self, as_planned: bool | np.bool_) -> None:
        if not as_planned:
            raise InvalidValueError(
                f"{self.shard.units[0].file.name} or a file after it changed while it was being "
                "packed. Start again once it is complete."
            )


@dataclass(frozen=True)
class _SpilledPart:
    segments: list[Segment]
    offsets: Ints
    options: Options
    size: int

    def batches(self, tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]:
        if not self.segments:
            return
        table, order = load(self.segments)
        last = table.num_columns - 1
        numbers = table.column(last).to_numpy().astype(np.int64)
        sequences = Sequences(table.remove_column(last), self.options)
        layout = Layout.of(Pieces.whole(sequences.lengths), order, self.offsets)
        for batch in Assembly(sequences, layout, numbers).batches():
            share = self.size * len(batch) / len(layout)
            tick(share, round(share))
            yield batch
        capacity, tokens = self.options.seq_length, self.size
        on_report(
            Report(seq_length=capacity, packs=len(layout), tokens_in=tokens, tokens_out=tokens)
        )
