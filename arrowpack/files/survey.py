"""What `arrowpack inspect` finds out: the lengths of a corpus, and what each choice would cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from arrowpack.errors import InvalidValueError
from arrowpack.files.corpus import Corpus
from arrowpack.files.job import DEFAULT_SHARD_SIZE
from arrowpack.files.lengths import measure
from arrowpack.files.runner import Runner
from arrowpack.files.shards import shards_of
from arrowpack.files.sources import Location, find_files, parse_sources
from arrowpack.jit import Ints
from arrowpack.options import MAX_SEQ_LENGTH, STRATEGIES, Options
from arrowpack.planning.groups import Groups
from arrowpack.planning.layout import lay_out
from arrowpack.planning.pieces import account

PERCENTILES = (0, 25, 50, 75, 90, 99, 99.9, 100)
_BINS = 16


@dataclass(frozen=True)
class Outcome:
    """Of one `seq_length` and strategy, with the corpus planned as a whole."""

    seq_length: int
    strategy: str
    packs: int
    lower_bound: int
    efficiency: float
    padding: int
    tokens_dropped: int
    sequences_cut: int


@dataclass(frozen=True)
class Bin:
    shortest: int
    longest: int
    sequences: int


@dataclass(frozen=True)
class Survey:
    column: str
    sequences: int
    sequences_empty: int
    tokens: int
    percentiles: dict[str, int]
    """Of the sequences that aren't empty."""
    histogram: list[Bin]
    outcomes: list[Outcome]


def survey(
    source: Sequence[Location],
    seq_lengths: Sequence[int],
    strategies: Sequence[str],
    given: dict[str, Any],
    runner: Runner,
) -> Survey:
    """`given` holds the options that bear on a plan."""
    for size, name in product(seq_lengths or [MAX_SEQ_LENGTH], strategies or ["bfd"]):
        reading = Options.parse(size, name, given)  # refused now, not after all is read
    reading = replace(reading, align=1)  # which would ask for a pad value
    named = [name for name in (reading.column, reading.group_by) if name is not None]
    corpus = Corpus.open(find_files(parse_sources(source)), named if reading.column else None)
    shards = shards_of(corpus, DEFAULT_SHARD_SIZE, reading, runner)
    lengths, groups, _ = measure(corpus, shards, reading, runner)

    filled = lengths[lengths > 0]
    percentiles = {}
    if len(filled):
        marks = np.percentile(filled, PERCENTILES, method="inverted_cdf").tolist()
        percentiles = {f"{share:g}": mark for share, mark in zip(PERCENTILES, marks, strict=True)}
    strategies = strategies or [name for name in STRATEGIES if _applies(name, given)]
    outcomes = [
        _outcome(lengths, groups, name, Options.parse(size, name, given))
        for size in dict.fromkeys(seq_lengths or _likely_sizes(percentiles, given.get("align", 1)))
        for name in dict.fromkeys(strategies)
    ]
    return Survey(
        corpus.roles(reading).column,
        len(lengths),
        len(lengths) - len(filled),
        int(lengths.sum()),
        percentiles,
        _histogram(filled),
        outcomes,
    )


def _likely_sizes(percentiles: dict[str, int], least: int) -> list[int]:
    """The powers of two that hold 90% and 99% of the sequences, and the next one up."""
    if not percentiles:
        return []
    many, most = (1 << (percentiles[share] - 1).bit_length() for share in ("90", "99"))
    return sorted({min(max(size, least), MAX_SEQ_LENGTH) for size in (many, most, 2 * most)})


def _applies(strategy: str, given: dict[str, Any]) -> bool:
    try:
        Options.parse(MAX_SEQ_LENGTH, strategy, given)
    except InvalidValueError:
        return False
    return True


def _outcome(lengths: Ints, groups: Groups | None, strategy: str, options: Options) -> Outcome:
    layout = lay_out(lengths, options, groups)
    report = replace(account(lengths, layout.pieces, options), packs=len(layout))
    return Outcome(
        options.seq_length,
        strategy,
        report.packs,
        layout.lower_bound() if layout.lower_bound else 0,
        report.efficiency,
        report.packs * options.seq_length - report.tokens_out,
        report.tokens_dropped,
        report.sequences_truncated + report.sequences_split + report.sequences_dropped,
    )


def _histogram(lengths: Ints) -> list[Bin]:
    """Bins grow by a constant factor, since lengths have a long tail."""
    if not len(lengths):
        return []
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(int))
    counts = np.histogram(lengths, edges)[0].tolist()
    return list(map(Bin, edges[:-1].tolist(), (edges[1:] - 1).tolist(), counts))
