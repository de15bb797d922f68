"""The two sides of `verify`. Each reads its files, and gives the digests that must match."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.digest import combined, digest_rows, keys_of, starts_group
from arrowpack.core.columns.index import as_arrow
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.trained import count_trained, has_target
from arrowpack.core.pack import cutting_report
from arrowpack.core.planning.pieces import Pieces
from arrowpack.errors import InvalidValueError
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.shard_reader import ShardReader, scan
from arrowpack.jobs.verify.matcher import OUTPUT, SOURCE
from arrowpack.jobs.verify.pack_rules import broken_rules
from arrowpack.options import Options
from arrowpack.report import summed
from arrowpack.sources.base import File, Tick
from arrowpack.storage.pack_reader import PackReader
from arrowpack.storage.settings import Settings
from arrowpack.util.arrays import Ints, ranges


class Fact(Enum):
    """What a digest states about a piece."""

    PIECE = auto()
    """This piece is there."""
    NEIGHBOUR = auto()
    """It follows the piece before it in its group."""
    ORDER = auto()
    """It has this number among all pieces, or among the full-length pieces of its sequence."""


class Digests(NamedTuple):
    pieces: int
    """How many pieces its side has read so far."""
    fact: Fact
    entries: tuple[int, Ints, int, Ints, Ints]
    """The arguments of `Matcher.add`."""


def _is_in_input_order(options: Options) -> bool:
    return options.keeps_order and options.seed is None


def _joins_pieces(options: Options) -> bool:
    return options.overflow == "split" and options.row_index is not None


def _pairs(digests: Ints) -> Ints:
    """A digest of each piece together with the piece before it."""
    return combined([np.roll(digests, 1), digests])


class SourceSide:
    """Reads the source, and cuts its rows into the pieces that the output must hold."""

    def __init__(self, corpus: Corpus, settings: Settings) -> None:
        self._corpus = corpus
        self._settings = settings
        self.report = summed([], settings.options)
        """The report that packing the source gives, without the number of packs."""
        self.without_target: list[Ints] = []
        """The digests of the pieces that a job may leave out."""

    def read(self, shards: Sequence[Shard], tick: Tick) -> Iterator[Digests]:
        options = self._settings.options
        numbers = {file: number for number, file in enumerate(self._corpus.files)}
        count = tokens_before = 0
        for shard in shards:
            if self._settings.window is not None:
                tokens_before = 0  # each shard was a stream of its own
            shard = replace(shard, read_options=replace(shard.read_options, checked=True))
            reader = ShardReader(shard, self._corpus.roles(options).column, tick)
            for first, _, sequences, pieces in scan(reader, options, tokens_before=tokens_before):
                for fact, digests, selected in self._facts(sequences, pieces, first, count):
                    for file, which, rows in reader.ledger.origins(selected.rows + first):
                        entries = (
                            SOURCE,
                            digests[which],
                            numbers[file],
                            rows,
                            selected.starts[which],
                        )
                        yield Digests(count, fact, entries)
                count += len(pieces.rows)
                tokens_before += int(options.aligned(sequences.lengths).sum())
                self.report += cutting_report(sequences, pieces)
            self.report = reader.ledger.tally().applied_to(self.report)

    def _facts(
        self, sequences: Sequences, pieces: Pieces, first: int, count: int
    ) -> Iterator[tuple[Fact, Ints, Pieces]]:
        options = self._settings.options
        batch_digests = []
        for batch in sequences.in_batches(pieces):
            rows = sequences.extract(pieces.take(batch))
            if options.row_index is not None:
                rows = rows.append_column(options.row_index, as_arrow(pieces.rows[batch] + first))
            batch_digests.append(digest_rows(rows))
        digests = np.concatenate(batch_digests)
        yield Fact.PIECE, digests, pieces
        if options.needs_targets:
            self.without_target.append(digests[~has_target(sequences, pieces)])
        if sequences.groups is not None:
            follows = np.flatnonzero(np.diff(sequences.groups.ids[pieces.rows], prepend=-1) == 0)
            yield Fact.NEIGHBOUR, _pairs(digests)[follows], pieces.take(follows)
        if _is_in_input_order(options):
            yield Fact.ORDER, combined([digests, count + np.arange(len(digests))]), pieces
        elif _joins_pieces(options):
            full = np.flatnonzero(pieces.lengths == options.max_piece_length)
            ranks = pieces.starts[full] // options.max_piece_length
            yield Fact.ORDER, combined([digests[full], ranks]), pieces.take(full)


class OutputSide:
    """Reads the packs, counts them, and checks them against the job's options."""

    def __init__(self, output: PackReader, source: Corpus, options: Options) -> None:
        self._output = output
        self._options = options
        self._roles = source.roles(options)
        if output.schema.names != self._roles.packed.names:
            raise InvalidValueError(
                f"{output.files[0].name} has the columns {output.schema.names}, but packing "
                f"{source.files[0].name} gives {self._roles.packed.names}."
            )
        self.problems: list[str] = []
        self.units = output.units()
        self.packs = dict.fromkeys(output.files, 0)
        self.pieces = self.tokens = self.tokens_shared = self.tokens_trained = 0
        self._order = _SplitOrder(options.max_piece_length)

    def read(self, tick: Tick) -> Iterator[Digests]:
        numbers = {file: number for number, file in enumerate(self._output.files)}
        violations: dict[tuple[File, str], str] = {}
        for batch in self._output.batches(self.units, tick=tick):
            file, first, table = batch
            packed = self._as_packed(table, file)
            with batch.locating_errors():
                packs = Packs(packed)
            pieces = packs.pieces(packs.unpacked_schema())
            sequences = Sequences(pieces.select(self._roles.pieces.names), self._options)
            if self._options.needs_targets:
                self.tokens_trained += count_trained(sequences, sequences.whole())
            for rule, row in broken_rules(packed, packs, sequences):
                violations.setdefault((file, rule), f"{file.name}: row {first + row} {rule}.")
            rows = np.repeat(np.arange(first, first + len(table)), packs.counts)
            indices = ranges(np.zeros_like(packs.counts), packs.counts)
            for fact, digests, which in self._facts(packs, pieces, indices):
                entries = OUTPUT, digests, numbers[file], rows[which], indices[which]
                yield Digests(self.pieces + len(rows), fact, entries)
            self.packs[file] += len(table)
            self.pieces += len(rows)
            self.tokens += int(packs.fills.sum() + packs.shared.sum())
            self.tokens_shared += int(packs.shared.sum())
        self.problems += violations.values()
        if self._order.would_join_wrongly:
            self.problems.append("The end of a split sequence is stored before its other pieces.")

    def _facts(
        self, packs: Packs, pieces: pa.Table, indices: Ints
    ) -> Iterator[tuple[Fact, Ints, Ints]]:
        options = self._options
        digests = digest_rows(pieces)
        every = np.arange(len(pieces))
        yield Fact.PIECE, digests, every
        if options.group_by is not None:
            is_group_start = starts_group(keys_of(pieces, options.group_by))
            follows = np.flatnonzero((indices > 0) & ~is_group_start)
            yield Fact.NEIGHBOUR, _pairs(digests)[follows], follows
        if _is_in_input_order(options):
            yield Fact.ORDER, combined([digests, self.pieces + every]), every
        elif _joins_pieces(options):
            full, ranks = self._order.ranks(packs.integers(options.row_index or ""), packs.lengths)
            yield Fact.ORDER, combined([digests[full], ranks]), full

    def _as_packed(self, table: pa.Table, file: File) -> pa.Table:
        """Cast the table to the source's types. Parquet stores seconds as milliseconds, say."""
        packed = self._roles.packed
        try:
            if table.schema != packed:
                table = table.cast(packed)
            return table.replace_schema_metadata(packed.metadata)
        except (pa.ArrowException, ValueError) as error:
            raise InvalidValueError(
                f"{file.name} doesn't have the source's types: {error}"
            ) from None


class _SplitOrder:
    """Follows the rule by which `unpack` joins the pieces of a sequence."""

    def __init__(self, full_length: int) -> None:
        self._full_length = full_length
        self._rows = self._counts = np.empty(0, np.int64)  # the rows that had a full piece, sorted
        self._last = np.array([[-1], [full_length]])
        self._is_ascending = True
        self._ends_early = False

    @property
    def would_join_wrongly(self) -> bool:
        """If row numbers never fall, `unpack` joins all pieces in their stored order."""
        return self._is_ascending and self._ends_early

    def ranks(self, rows: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """The full-length pieces, and for each, how many such pieces of its row came before."""
        both = np.concatenate([self._last, [rows, lengths]], axis=1)
        steps = np.diff(both[0])
        self._last = both[:, -1:]
        self._is_ascending &= bool((steps >= 0).all())
        self._ends_early |= bool(((steps == 0) & (both[1, :-1] < self._full_length)).any())

        full = np.flatnonzero(lengths == self._full_length)
        found, inverse, counts = np.unique(rows[full], return_inverse=True, return_counts=True)
        ranks = np.empty_like(full)
        at = np.searchsorted(self._rows, found)
        is_new = np.append(self._rows, -1)[at] != found
        self._rows = np.insert(self._rows, at[is_new], found[is_new])
        self._counts = np.insert(self._counts, at[is_new], 0)
        at = np.searchsorted(self._rows, found)
        ranks[np.argsort(inverse, kind="stable")] = ranges(self._counts[at], counts)
        self._counts[at] += counts
        return full, ranks
