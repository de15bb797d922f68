"""`window="all"`: one plan for the whole corpus, applied through temporary files.

The corpus is read twice: for its lengths, and then to spill each piece to the part that the plan
puts it in. A part is small enough to load and assemble. Text is first tokenised into temporary
files, so that it is tokenised only once. Tree packs find their prefixes in such files too.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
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
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack.parts import Part, PartContent
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.lengths import Measured, measure
from arrowpack.jobs.reading.shard_reader import ShardReader, scan
from arrowpack.jobs.reading.shards import shards_of
from arrowpack.jobs.reading.staged import StagedCorpus
from arrowpack.jobs.reading.stages import Tally
from arrowpack.jobs.runner import Task
from arrowpack.jobs.spill import Segment, bucket_edges, by_bucket, load, spill
from arrowpack.options import DEFAULT_WINDOW, Options
from arrowpack.report import LEFT_OUT_PACKS, OnReport, Report, summed
from arrowpack.sources.base import Tick
from arrowpack.storage.manifest import digest, digest_of_inputs, part_name
from arrowpack.storage.settings import Settings
from arrowpack.storage.target import Target
from arrowpack.util.arrays import Ints


class GlobalPlan:
    """A `PartPlan` that divides one plan for all rows into parts of adjacent packs."""

    def __init__(self, job: Job, corpus: Corpus, scratch: Target) -> None:
        settings = job.settings
        options = settings.options
        self._options = options
        self._column = corpus.roles(options).column
        self._scratch = scratch
        self._runner = job.runner
        self._cutting = summed([], options)
        """The report of cutting all rows into pieces. `contents` fills it in."""

        self._shards = shards_of(corpus, settings.shard_size, options, job.runner)
        self._tallies: list[Tally] = []
        prefixes = None
        if settings.text is not None or options.share_prefixes:
            staged = StagedCorpus(corpus, self._shards, options, scratch, job.runner)
            self._shards = staged.shards
            self._tallies = staged.tallies
            prefixes = staged.prefixes() if options.share_prefixes else None
        measured = measure(corpus, self._shards, options, job.runner, with_bytes=True)
        self._measured = measured._replace(groups=None, extra_bytes=None)  # to free their memory
        self._plan = plan_packs(
            measured.lengths, options, measured.groups, measured.budgets, prefixes
        )
        self._edges = _part_edges(self._plan, measured, settings)

        sha256 = hashlib.sha256()
        for array in (self._plan.order, self._plan.offsets, self._edges):
            sha256.update(array.data)
        identity = settings.identity(), sha256.hexdigest()
        origin = digest_of_inputs(job.inputs.recorded)  # any part may hold rows of any file
        count = len(self._edges) - 1
        self.parts = [
            Part(number, part_name(number, count), digest(*identity, number), origin)
            for number in range(count)
        ]

    def contents(self, parts: Sequence[Part]) -> list[PartContent]:
        """Read the corpus again, and write the pieces of these parts to temporary files."""
        tasks = self._spill_tasks(frozenset(part.number for part in parts))
        results = self._runner.run("Sorting", tasks)
        self._cutting = summed((report for _, report in results), self._options)
        all_segments = (segment for segments, _ in results for segment in segments)
        buckets = by_bucket(all_segments, len(self.parts))
        return [self._content(part.number, buckets[part.number]) for part in parts]

    def _spill_tasks(self, wanted: frozenset[int]) -> list[Task]:
        """One task for each shard. `wanted` has the numbers of the parts to make."""
        plan = self._plan
        measured = self._measured
        positions = np.empty_like(plan.order)
        positions[plan.order] = np.arange(len(positions))
        first_pieces = np.searchsorted(plan.pieces.rows, measured.firsts)
        piece_edges = plan.offsets[self._edges]

        tasks = []
        tokens_before = 0
        for number, shard in enumerate(self._shards):
            first, stop = measured.firsts[number : number + 2].tolist()
            lengths = measured.lengths[first:stop]
            budgets = measured.budgets and measured.budgets.take(slice(first, stop))
            work = _ShardSpill(
                shard=replace(shard, first_row=first),
                options=self._options,
                column=self._column,
                sizes=_sizes(lengths, budgets),
                positions=positions[first_pieces[number] : first_pieces[number + 1]],
                tokens_before=tokens_before,
            )
            path = self._scratch.child(f"{number}.arrows")
            tasks.append(Task(partial(work.run, path, piece_edges, wanted), shard.size))
            tokens_before += int(self._options.aligned(lengths).sum())
        return tasks

    def _content(self, number: int, segments: list[Segment]) -> PartContent:
        plan = self._plan
        offsets = plan.offsets[self._edges[number] : self._edges[number + 1] + 1]
        tokens = int(plan.output_offsets[offsets[-1]] - plan.output_offsets[offsets[0]])
        shared = None if plan.shared is None else plan.shared[plan.order[offsets[0] : offsets[-1]]]
        return _SpilledPart(segments, offsets - offsets[0], shared, self._options, tokens)

    def total(self, reports: Sequence[Report]) -> Report:
        written = summed(reports, self._options)
        report = replace(self._cutting, packs=written.packs, tokens_shared=written.tokens_shared)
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


def _part_edges(plan: PackPlan, measured: Measured, settings: Settings) -> Ints:
    """The first pack of each part, and then the number of packs."""
    extra_bytes = np.zeros(len(plan), np.int64)
    if measured.extra_bytes is not None:
        per_row, per_token = measured.extra_bytes
        rows = plan.pieces.rows
        extra_bytes = plan.totals(per_row[rows] + per_token[rows] * plan.pieces.lengths)
    tokens = plan.fills(settings.options)
    if plan.pieces.budgets is not None:
        tokens = tokens + plan.totals(plan.pieces.budgets.tokens())
    if plan.shared is not None:  # a part's pieces are loaded as whole sequences
        tokens = tokens + plan.totals(plan.shared)
    # A part is held in memory, so it is smaller than a shard, which is only streamed.
    limit = min(settings.shard_size, 2 * DEFAULT_WINDOW)
    return bucket_edges(tokens, np.diff(plan.offsets), extra_bytes, limit)


def _sizes(lengths: Ints, budgets: Budgets | None) -> Ints:
    return lengths if budgets is None else budgets.beside(lengths)


@dataclass(frozen=True)
class _ShardSpill:
    """The task that writes the pieces of one shard to the buckets of their parts."""

    shard: Shard
    options: Options
    column: str
    sizes: Ints
    """The size of each row of the shard, as it was planned."""
    positions: Ints
    """The position of each piece of the shard, among all pieces of the output."""
    tokens_before: int

    def run(
        self, path: Target, edges: Ints, wanted: frozenset[int], tick: Tick
    ) -> tuple[list[Segment], Report]:
        reports: list[Report] = []
        reader = ShardReader(self.shard, self.column, tick)
        segments = spill(path, self._sorted_pieces(reader, reports.append), edges, wanted)
        return segments, reader.ledger.tally().applied_to(summed(reports, self.options))

    def _sorted_pieces(
        self, reader: ShardReader, on_report: OnReport
    ) -> Iterator[tuple[pa.Table, Ints]]:
        unread_sizes = self.sizes
        unread_positions = self.positions
        for first_row, _, sequences, pieces in scan(
            reader, self.options, DEFAULT_WINDOW, self.tokens_before
        ):
            planned, unread_sizes = np.split(unread_sizes, [len(sequences.lengths)])
            found = _sizes(sequences.lengths, sequences.budgets)
            self._require_unchanged(np.array_equal(planned, found))
            positions, unread_positions = np.split(unread_positions, [len(pieces.rows)])
            on_report(cutting_report(sequences, pieces))
            order = np.argsort(positions)
            for batch in sequences.in_batches(pieces.take(order)):
                taken = pieces.take(order[batch])
                row_numbers = as_arrow(taken.rows + first_row)
                table = sequences.extract(taken).append_column("", row_numbers)
                yield table, positions[order[batch]]
        self._require_unchanged(len(unread_sizes) == 0)

    def _require_unchanged(self, unchanged: bool) -> None:
        if not unchanged:
            raise InvalidValueError(
                f"{self.shard.units[0].file.name} or a file after it changed while it was being "
                "packed. Start again once it is complete."
            )


@dataclass(frozen=True)
class _SpilledPart:
    """The content of a part: its pieces in temporary files, and the offsets of its packs."""

    segments: list[Segment]
    offsets: Ints
    shared: Ints | None
    """For tree packs, what each piece shares, in the order of the output."""
    options: Options
    size: int

    def batches(self, tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]:
        if not self.segments:
            return
        table, order = load(self.segments)
        last = table.num_columns - 1
        numbers = table.column(last).to_numpy().astype(np.int64)
        sequences = Sequences(table.remove_column(last), self.options)
        shared = None if self.shared is None else self.shared[np.argsort(order)]
        planned = PackPlan(sequences.whole(), order, self.offsets, shared=shared)
        plan, left_out = without_untrained_packs(sequences, planned)
        for batch in Assembly(sequences, plan, numbers).batches():
            share = self.size * len(batch) / len(plan)
            tick(share, round(share))
            yield batch
        kept = count_cuts(sequences.lengths, plan.pieces, self.options, sequences.budgets)
        kept = replace(kept, sequences=0, packs=len(planned))  # its rows are pieces
        kept = replace(kept, tokens_shared=planned.tokens_shared)
        kept = replace(kept, tokens_trained=count_trained(sequences, plan.pieces))
        on_report(left_out.applied_to(kept))
