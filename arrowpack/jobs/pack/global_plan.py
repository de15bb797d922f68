"""`window="all"`: one plan for the whole corpus, applied through temporary files.

The corpus is read twice: for its lengths, and then to spill each piece to the part that the plan
puts it in. A part is small enough to load and assemble. Text is first tokenised into temporary
files, so that it is tokenised only once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.assemble import Assembly
from arrowpack.core.columns.index import as_arrow
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.trained import count_trained
from arrowpack.core.pack import cutting_report, without_untrained_packs
from arrowpack.core.planning.budgets import Budgets
from arrowpack.core.planning.pack_plan import PackPlan, plan_packs
from arrowpack.core.planning.pieces import count_cuts
from arrowpack.errors import InvalidValueError
from arrowpack.jobs.pack.parts import Part
from arrowpack.jobs.reading.corpus import Corpus, ReadOptions, Shard
from arrowpack.jobs.reading.ledger import Tally
from arrowpack.jobs.reading.lengths import measure
from arrowpack.jobs.reading.scan import scan
from arrowpack.jobs.reading.shard_reader import Reader
from arrowpack.jobs.reading.shards import shards_of
from arrowpack.jobs.runner import Runner, Task
from arrowpack.jobs.spill import Segment, bucket_edges, by_bucket, load, spill, table_writer
from arrowpack.notes import LEFT_OUT_PACKS
from arrowpack.options import DEFAULT_WINDOW, Options
from arrowpack.report import OnReport, Report, summed
from arrowpack.sources.base import Tick, Unit
from arrowpack.storage.manifest import Input, digest
from arrowpack.storage.settings import Settings
from arrowpack.storage.target import Target
from arrowpack.util.arrays import Ints


class GlobalPlan:
    def __init__(self, corpus: Corpus, settings: Settings, scratch: Target, runner: Runner) -> None:
        self._options = options = settings.options
        self._column, self._scratch, self._runner = corpus.roles(options).column, scratch, runner
        self._shards = shards_of(corpus, settings.shard_size, options, runner)
        self._tallies: list[Tally] = []
        if settings.text is not None:
            self._shards, self._tallies = _tokenise_to_disk(
                self._shards, corpus.schema, options, scratch, runner
            )
        self._lengths, groups, self._budgets, self._firsts, wide = measure(
            corpus, self._shards, options, runner, sizes=True
        )
        self._plan = plan = plan_packs(self._lengths, options, groups, self._budgets)

        # A part is held in memory, so it is smaller than a shard, which is only streamed.
        limit = min(settings.shard_size, 2 * DEFAULT_WINDOW)
        extra = np.zeros(len(plan), np.int64)
        if wide is not None:
            rows, lengths = plan.pieces.rows, plan.pieces.lengths
            extra = plan.totals(wide[0][rows] + wide[1][rows] * lengths)
        tokens = plan.fills(options)
        if plan.pieces.budgets is not None:
            tokens = tokens + plan.totals(plan.pieces.budgets.tokens())
        self._edges = bucket_edges(tokens, np.diff(plan.offsets), extra, limit)
        sha256 = hashlib.sha256()
        for array in (plan.order, plan.offsets, self._edges):
            sha256.update(array.data)
        job = settings.identity(), sha256.hexdigest()
        self.keys = [digest(*job, number) for number in range(len(self._edges) - 1)]
        self._cutting = summed([], options)

    def origins(self, inputs: Mapping[str, Input]) -> list[str]:
        """Any part may hold rows of any file."""
        return [digest([item.to_json() for item in inputs.values()])] * len(self.keys)

    def parts(self, numbers: Sequence[int]) -> list[Part]:
        plan, options = self._plan, self._options
        positions = np.empty_like(plan.order)
        positions[plan.order] = np.arange(len(positions))
        bounds = np.searchsorted(plan.pieces.rows, self._firsts)
        edges, wanted = plan.offsets[self._edges], frozenset(numbers)

        tasks, tokens_before = [], 0
        for number, shard in enumerate(self._shards):
            first, stop = self._firsts[number : number + 2].tolist()
            lengths, own = self._lengths[first:stop], positions[bounds[number] : bounds[number + 1]]
            shard = replace(shard, first_row=first)
            sizes = _sizes(lengths, self._budgets and self._budgets.take(slice(first, stop)))
            work = _ShardSpill(shard, options, self._column, sizes, own, tokens_before)
            tokens_before += int(options.aligned(lengths).sum())
            path = self._scratch.child(f"{number}.arrows")
            tasks.append(Task(partial(work.run, path, edges, wanted), shard.size))
        results = self._runner.run("Sorting", tasks)

        self._cutting = summed((report for _, report in results), options)
        segments = by_bucket((segment for some, _ in results for segment in some), len(self.keys))
        parts: list[Part] = []
        for number in numbers:
            offsets = plan.offsets[self._edges[number] : self._edges[number + 1] + 1]
            tokens = int(plan.output_offsets[offsets[-1]] - plan.output_offsets[offsets[0]])
            parts.append(_SpilledPart(segments[number], offsets - offsets[0], options, tokens))
        return parts

    def total(self, reports: Sequence[Report]) -> Report:
        written = summed(reports, self._options)
        report = replace(self._cutting, packs=written.packs)
        for tally in self._tallies:
            report = tally.applied_to(report)
        if LEFT_OUT_PACKS in written.notes:
            return replace(
                report,
                tokens_out=written.tokens_out,
                tokens_trained=written.tokens_trained,
                notes=report.notes | written.notes,
            )
        bound = self._plan.lower_bound
        return replace(report, lower_bound=bound() if bound else None)


def _sizes(lengths: Ints, budgets: Budgets | None) -> Ints:
    return lengths if budgets is None else budgets.beside(lengths)


@dataclass(frozen=True)
class _ShardSpill:
    """One shard's share of the plan."""

    shard: Shard
    options: Options
    column: str
    sizes: Ints
    """Of its rows, as they were planned."""
    positions: Ints
    """Of its pieces, among all pieces of the output."""
    tokens_before: int

    def run(
        self, path: Target, edges: Ints, wanted: frozenset[int], tick: Tick
    ) -> tuple[list[Segment], Report]:
        reports: list[Report] = []
        reader = Reader(self.shard, self.column, tick)
        segments = spill(path, self._sorted_pieces(reader, reports.append), edges, wanted)
        return segments, reader.ledger.tally().applied_to(summed(reports, self.options))

    def _sorted_pieces(
        self, reader: Reader, on_report: OnReport
    ) -> Iterator[tuple[pa.Table, Ints]]:
        sizes, positions = self.sizes, self.positions  # of what is not yet read
        for first_row, _, sequences, pieces in scan(
            reader, self.options, DEFAULT_WINDOW, self.tokens_before
        ):
            planned, sizes = np.split(sizes, [len(sequences.lengths)])
            found = _sizes(sequences.lengths, sequences.budgets)
            self._require_unchanged(np.array_equal(planned, found))
            own, positions = np.split(positions, [len(pieces.rows)])
            on_report(cutting_report(sequences, pieces))
            order = np.argsort(own)
            for batch in sequences.in_batches(pieces.take(order)):
                some = pieces.take(order[batch])
                numbers = as_arrow(some.rows + first_row)
                yield sequences.extract(some).append_column("", numbers), own[order[batch]]
        self._require_unchanged(not len(sizes))

    def _require_unchanged(self, unchanged: bool) -> None:
        if not unchanged:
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
        planned = PackPlan(sequences.whole(), order, self.offsets)
        plan, left_out = without_untrained_packs(sequences, planned)
        for batch in Assembly(sequences, plan, numbers).batches():
            share = self.size * len(batch) / len(plan)
            tick(share, round(share))
            yield batch
        kept = count_cuts(sequences.lengths, plan.pieces, self.options, sequences.budgets)
        kept = replace(kept, sequences=0, packs=len(planned))  # its rows are pieces
        kept = replace(kept, tokens_trained=count_trained(sequences, plan.pieces))
        on_report(left_out.applied_to(kept))


def _tokenise_to_disk(
    shards: Sequence[Shard], schema: pa.Schema, options: Options, scratch: Target, runner: Runner
) -> tuple[list[Shard], list[Tally]]:
    paths = [scratch.child(f"tokens-{number}.arrows") for number in range(len(shards))]
    tasks = [
        Task(partial(_write_tokens, shard, schema, options, path), shard.size)
        for shard, path in zip(shards, paths, strict=True)
    ]
    tallies = runner.run("Tokenising", tasks)
    files = [file for path in paths for file in path.files()]
    units = [Unit(file, file.size // 8 + 1) for file in files]
    return [Shard.of([unit], ReadOptions(schema)) for unit in units], tallies


def _write_tokens(
    shard: Shard, schema: pa.Schema, options: Options, path: Target, tick: Tick
) -> Tally:
    reader = Reader(shard, "input_ids", tick)
    with table_writer(path, schema) as writer:
        # `scan` checks the rows here, where an error can still name the source file.
        for window in scan(reader, options):
            writer.write_table(window.table)
    return reader.ledger.tally()
