"""Proving from the data that an output holds each kept piece of its source exactly once.

Both sides are read in full, and each piece gets a digest of all its columns. The two multisets
must be equal. Only the options in the manifest are trusted; the rest of it is checked.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from arrowpack.columns.digest import combined, digest_rows
from arrowpack.columns.index import as_arrow
from arrowpack.columns.keys import keys_of, starts_group
from arrowpack.columns.packs import Packs
from arrowpack.columns.sequences import Sequences
from arrowpack.errors import InvalidValueError, counting_rows_from
from arrowpack.formats.base import File
from arrowpack.jobs.corpus import Corpus, Shard
from arrowpack.jobs.reader import Reader
from arrowpack.jobs.runner import Runner, Tick
from arrowpack.jobs.scan import scan
from arrowpack.jobs.shards import shards_of
from arrowpack.jobs.text import TextStep
from arrowpack.jobs.verify.matcher import OUTPUT, SOURCE, Matcher
from arrowpack.jobs.verify.rules import broken_rules
from arrowpack.planning.pieces import Pieces
from arrowpack.storage.packed import PackedOutput, UnfinishedError
from arrowpack.storage.settings import Settings
from arrowpack.storage.sources import Location, find_files, parse_sources
from arrowpack.util.arrays import Ints, ranges
from arrowpack.util.threads import in_background

_MAX_SHOWN = 5


@dataclass
class Verification:
    problems: list[str] = field(default_factory=list)
    pieces: int = 0
    packs: int = 0
    tokens_in: int = 0
    tokens_out: int = 0


def verify(
    source: Sequence[Location],
    destination: Location,
    runner: Runner,
    tokenizer: str | None = None,
    engine: str = "auto",
) -> Verification:
    try:
        packed = PackedOutput.open(destination)
    except UnfinishedError as error:
        return Verification([str(error)])
    settings, stored = packed.settings, packed.report
    result = Verification([str(error) for error in packed.damage(checksums=True)])
    if isinstance(settings.transform, str):
        raise InvalidValueError(
            f"{packed.source} was tokenised by release 0.1.0, which didn't record its tokenizer's "
            "content. To verify it, prepare it again."
        )
    files = find_files(parse_sources(source))
    text = TextStep.from_settings(settings, files, tokenizer, engine) if settings.text else None
    corpus = Corpus.open(files, settings.columns, text)
    output = Corpus.open(packed.files())
    check = _Check(corpus, output, settings, result)

    shards = shards_of(corpus, settings.shard_size, settings.options, runner)
    with runner.stage("Verifying", sum(unit.size for unit in corpus.units + output.units)) as tick:
        # Read both sides at the same pace. Most digests then match at once, and memory stays low.
        sides = in_background(check.source(shards, tick), 2), in_background(check.output(tick), 2)
        matchers = Matcher(), Matcher()
        for _, which, entries in heapq.merge(*sides, key=lambda step: step[0]):
            matchers[which].add(*entries)
    missing, extra = matchers[_PIECES].cancel()

    if not len(missing):
        for file, row, _ in _first(matchers[_NEIGHBOURS].cancel()[SOURCE]):
            result.problems.append(
                f"{corpus.files[file].name}: row {row} doesn't follow the row before it in its "
                "group, in one pack."
            )
    for file, row, piece in _first(extra):
        result.problems.append(
            f"{output.files[file].name}: piece {piece} of row {row} isn't in the source, or is "
            "packed more often than it occurs there."
        )
    for file, row, start in _first(missing):
        result.problems.append(
            f"{corpus.files[file].name}: the piece of row {row} that starts at token {start} isn't "
            "in the output."
        )
    if max(len(missing), len(extra)) > _MAX_SHOWN:
        result.problems.append(
            f"In all, {len(missing):,} pieces are missing and {len(extra):,} aren't in the source."
        )
    for name in ("packs", "tokens_in", "tokens_out"):
        if getattr(stored, name) != getattr(result, name):
            result.problems.append(
                f"The stored report has {name} {getattr(stored, name):,}, but the data has "
                f"{getattr(result, name):,}."
            )
    return result


def _first(entries: Ints) -> list[list[int]]:
    indices = entries[:, 1:]
    return list(indices[np.lexsort(indices.T[::-1])[:_MAX_SHOWN]].tolist())


# The number of pieces that a side has given so far, a matcher, and the arguments of its `add`.
_Step = tuple[int, int, tuple[int, Ints, int, Ints, Ints]]
_PIECES, _NEIGHBOURS = 0, 1  # the second has each piece that continues a group, with the one before


def _pairs(digests: Ints) -> Ints:
    return combined([np.roll(digests, 1), digests])


class _Check:
    def __init__(
        self, corpus: Corpus, output: Corpus, settings: Settings, result: Verification
    ) -> None:
        self._corpus, self._output = corpus, output
        self._settings, self._result = settings, result
        self._roles = corpus.roles(settings.options)
        if output.schema.names != self._roles.packed.names:
            raise InvalidValueError(
                f"{output.files[0].name} has the columns {output.schema.names}, but packing "
                f"{corpus.files[0].name} gives {self._roles.packed.names}."
            )

    def source(self, shards: Sequence[Shard], tick: Tick) -> Iterator[_Step]:
        options, result = self._settings.options, self._result
        numbers = {file: number for number, file in enumerate(self._corpus.files)}
        count = tokens_before = 0
        for shard in shards:
            if self._settings.window is not None:
                tokens_before = 0  # each shard was a stream of its own
            reader = Reader(shard, self._roles.column, tick)
            for first, _, sequences, pieces in scan(reader, options, tokens_before=tokens_before):
                for matcher, digests, some in self._expected(sequences, pieces, first):
                    for file, which, rows in reader.origins(some.rows + first):
                        entries = digests[which], numbers[file], rows, some.starts[which]
                        yield count, matcher, (SOURCE, *entries)
                count += len(pieces.rows)
                tokens_before += int(options.aligned(sequences.lengths).sum())
                result.tokens_in += int(sequences.lengths.sum())

    def _expected(
        self, sequences: Sequences, pieces: Pieces, first: int
    ) -> Iterator[tuple[int, Ints, Pieces]]:
        rows, row_index = sequences.extract(pieces), self._settings.options.row_index
        if row_index is not None:
            rows = rows.append_column(row_index, as_arrow(pieces.rows + first))
        digests = digest_rows(rows)
        yield _PIECES, digests, pieces
        if sequences.groups is not None:
            follows = np.flatnonzero(np.diff(sequences.groups.ids[pieces.rows], prepend=-1) == 0)
            yield _NEIGHBOURS, _pairs(digests)[follows], pieces.take(follows)

    def output(self, tick: Tick) -> Iterator[_Step]:
        options, result = self._settings.options, self._result
        for number, (file, shard) in enumerate(self._output.by_file()):
            first, violations = 0, dict[str, str]()
            with Reader(shard, None, tick) as reader:
                for table in reader:
                    packed = self._as_packed(table, file)
                    with counting_rows_from(first):
                        packs = Packs(packed)
                    pieces = packs.pieces(packs.unpacked_schema())
                    for rule, row in broken_rules(packed, packs, pieces, self._roles, options):
                        violations.setdefault(rule, f"{file.name}: row {first + row} {rule}.")
                    digests = digest_rows(pieces)
                    rows = np.repeat(np.arange(first, first + len(table)), packs.counts)
                    indices = ranges(np.zeros_like(packs.counts), packs.counts)
                    first += len(table)
                    result.packs += len(table)
                    result.pieces += len(digests)
                    result.tokens_out += int(packs.fills.sum())
                    yield result.pieces, _PIECES, (OUTPUT, digests, number, rows, indices)
                    if options.group_by is not None:
                        follows = (indices > 0) & ~starts_group(keys_of(pieces, options.group_by))
                        entries = _pairs(digests)[follows], number, rows[follows], indices[follows]
                        yield result.pieces, _NEIGHBOURS, (OUTPUT, *entries)
            result.problems += violations.values()

    def _as_packed(self, table: pa.Table, file: File) -> pa.Table:
        """Parquet stores some types as others, such as seconds as milliseconds."""
        packed = self._roles.packed
        try:
            return (
                table if table.schema == packed else table.cast(packed)
            ).replace_schema_metadata(packed.metadata)
        except (pa.ArrowException, ValueError) as error:
            raise InvalidValueError(
                f"{file.name} doesn't have the source's types: {error}"
            ) from None
