"""Proving from the data that an output holds each kept piece of its source exactly once.

Both sides are read in full, and each piece gets a digest of all its columns. The two multisets
must be equal. Of the manifest only the options are taken on trust; its claims are checked.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from arrowpack.columns.digest import combined, digest_rows
from arrowpack.columns.index import wrap
from arrowpack.columns.keys import keys_of, starts_group
from arrowpack.columns.packs import Packs
from arrowpack.columns.rules import broken_rules
from arrowpack.columns.sequences import Sequences
from arrowpack.errors import InvalidValueError, MissingFileError, counting_rows_from
from arrowpack.files.corpus import Corpus, Shard
from arrowpack.files.destination import local_path
from arrowpack.files.ledger import OUTPUT, SOURCE, Ledger
from arrowpack.files.manifest import MANIFEST, Manifest, Settings
from arrowpack.files.output import read_job
from arrowpack.files.reader import Reader
from arrowpack.files.runner import Runner, Tick
from arrowpack.files.shards import shards_of
from arrowpack.files.sources import File, Location, find_files, parse_sources
from arrowpack.files.writer import checksum
from arrowpack.jit import Ints, ranges
from arrowpack.planning.pieces import Pieces, cut
from arrowpack.report import Report
from arrowpack.threads import in_background
from arrowpack.windows import SMALL_WINDOW, windows

_MOST_SHOWN = 5


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)
    pieces: int = 0
    packs: int = 0
    tokens_in: int = 0
    tokens_out: int = 0


def verify(source: Sequence[Location], destination: Location, runner: Runner) -> Verdict:
    verdict, path = Verdict(), local_path(destination)
    settings, claimed = _claims(path, verdict.problems)
    if claimed is None:
        verdict.problems.append(f"The job in {path} isn't finished. Run the same command again.")
        return verdict
    corpus = Corpus.open(find_files(parse_sources(source)), settings.columns)
    output = Corpus.open(find_files(parse_sources(path)))
    check = _Check(corpus, output, settings, verdict)

    shards = shards_of(corpus, settings.shard_size, settings.options, runner)
    with runner.stage("Verifying", sum(unit.size for unit in corpus.units + output.units)) as tick:
        # Read in step, the two sides mostly cancel at once, so the ledger stays small.
        sides = in_background(check.source(shards, tick), 2), in_background(check.output(tick), 2)
        ledgers = Ledger(), Ledger()
        for _, which, entries in heapq.merge(*sides, key=lambda step: step[0]):
            ledgers[which].add(*entries)
    missing, extra = ledgers[_PIECES].settle()

    if not len(missing):
        for file, row, _ in _first(ledgers[_NEIGHBOURS].settle()[SOURCE]):
            verdict.problems.append(
                f"{corpus.files[file].name}: row {row} doesn't follow the row before it in its "
                "group, in one pack."
            )
    for file, row, piece in _first(extra):
        verdict.problems.append(
            f"{output.files[file].name}: piece {piece} of row {row} isn't in the source, or is "
            "packed more often than it occurs there."
        )
    for file, row, start in _first(missing):
        verdict.problems.append(
            f"{corpus.files[file].name}: the piece of row {row} that starts at token {start} isn't "
            "in the output."
        )
    if max(len(missing), len(extra)) > _MOST_SHOWN:
        verdict.problems.append(
            f"In all, {len(missing):,} pieces are missing and {len(extra):,} are out of place."
        )
    for name in ("packs", "tokens_in", "tokens_out"):
        if getattr(claimed, name) != getattr(verdict, name):
            verdict.problems.append(
                f"The stored report has {name} {getattr(claimed, name):,}, but the data has "
                f"{getattr(verdict, name):,}."
            )
    return verdict


def _claims(path: Path, problems: list[str]) -> tuple[Settings, Report | None]:
    if not path.exists():
        raise MissingFileError(f"There is no file or folder {path}.")
    if not path.is_dir():
        if (job := read_job(path)) is None or job.report is None:
            raise InvalidValueError(f"{path} is damaged, or `arrowpack pack` didn't write it.")
        return job.settings, job.report
    if (manifest := Manifest.load(path)) is None:
        raise MissingFileError(f"{path} has no {MANIFEST}, so the options of its job are unknown.")
    for name, part in manifest.parts.items() if manifest.report else ():
        if not (path / name).exists():
            problems.append(f"{path / name} is missing.")
        elif checksum(path / name) != part.sha256:
            problems.append(f"{path / name} has changed since it was written.")
    return manifest.settings, manifest.report


def _first(entries: Ints) -> list[list[int]]:
    places = entries[:, 1:]
    return list(places[np.lexsort(places.T[::-1])[:_MOST_SHOWN]].tolist())


# The number of pieces that a side has given so far, a ledger, and the arguments of its `add`.
_Step = tuple[int, int, tuple[int, Ints, int, Ints, Ints]]
_PIECES, _NEIGHBOURS = 0, 1  # the second has each piece that continues a group, with the one before


def _pairs(digests: Ints) -> Ints:
    return combined([np.roll(digests, 1), digests])


class _Check:
    def __init__(
        self, corpus: Corpus, output: Corpus, settings: Settings, verdict: Verdict
    ) -> None:
        self._corpus, self._output = corpus, output
        self._settings, self._verdict = settings, verdict
        self._roles = corpus.roles(settings.options)
        if output.schema.names != self._roles.packed.names:
            raise InvalidValueError(
                f"{output.files[0].name} has the columns {output.schema.names}, but packing "
                f"{corpus.files[0].name} gives {self._roles.packed.names}."
            )

    def source(self, shards: Sequence[Shard], tick: Tick) -> Iterator[_Step]:
        options, verdict = self._settings.options, self._verdict
        numbers = {file: number for number, file in enumerate(self._corpus.files)}
        count = tokens_before = 0
        for shard in shards:
            if self._settings.window is not None:
                tokens_before = 0  # each shard was a stream of its own
            first = shard.first_row
            with Reader(shard, self._roles.column, tick) as reader:
                for table, _ in windows(reader, options, SMALL_WINDOW):
                    with counting_rows_from(first):
                        sequences = Sequences(table, options)
                        pieces = cut(sequences.lengths, options, sequences.groups, tokens_before)
                    for ledger, digests, some in self._expected(sequences, pieces, first):
                        for file, which, rows in reader.origins(some.rows + first):
                            entries = digests[which], numbers[file], rows, some.starts[which]
                            yield count, ledger, (SOURCE, *entries)
                    first += len(table)
                    count += len(pieces.rows)
                    tokens_before += int(options.aligned(sequences.lengths).sum())
                    verdict.tokens_in += int(sequences.lengths.sum())

    def _expected(
        self, sequences: Sequences, pieces: Pieces, first: int
    ) -> Iterator[tuple[int, Ints, Pieces]]:
        rows, row_index = sequences.extract(pieces), self._settings.options.row_index
        if row_index is not None:
            rows = rows.append_column(row_index, wrap(pieces.rows + first))
        digests = digest_rows(rows)
        yield _PIECES, digests, pieces
        if sequences.groups is not None:
            follows = np.flatnonzero(np.diff(sequences.groups.ids[pieces.rows], prepend=-1) == 0)
            yield _NEIGHBOURS, _pairs(digests)[follows], pieces.take(follows)

    def output(self, tick: Tick) -> Iterator[_Step]:
        options, verdict = self._settings.options, self._verdict
        for number, (file, shard) in enumerate(self._output.by_file()):
            first, complaints = 0, dict[str, str]()
            with Reader(shard, None, tick) as reader:
                for table in reader:
                    packed = self._as_packed(table, file)
                    with counting_rows_from(first):
                        packs = Packs(packed)
                    pieces = packs.pieces(packs.unpacked_schema())
                    for rule, row in broken_rules(packed, packs, pieces, self._roles, options):
                        complaints.setdefault(rule, f"{file.name}: row {first + row} {rule}.")
                    digests = digest_rows(pieces)
                    rows = np.repeat(np.arange(first, first + len(table)), packs.counts)
                    places = ranges(np.zeros_like(packs.counts), packs.counts)
                    first += len(table)
                    verdict.packs += len(table)
                    verdict.pieces += len(digests)
                    verdict.tokens_out += int(packs.fills.sum())
                    yield verdict.pieces, _PIECES, (OUTPUT, digests, number, rows, places)
                    if options.group_by is not None:
                        follows = (places > 0) & ~starts_group(keys_of(pieces, options.group_by))
                        entries = _pairs(digests)[follows], number, rows[follows], places[follows]
                        yield verdict.pieces, _NEIGHBOURS, (OUTPUT, *entries)
            verdict.problems += complaints.values()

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
