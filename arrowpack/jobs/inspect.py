"""What `arrowpack inspect` finds out: the lengths of a corpus, and what each choice would cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from arrowpack.core.planning.budgets import Budgets
from arrowpack.core.planning.groups import Groups
from arrowpack.core.planning.pack_plan import plan_packs
from arrowpack.core.planning.pieces import count_cuts
from arrowpack.errors import InvalidValueError
from arrowpack.jobs.inputs import Inputs
from arrowpack.jobs.inspect_tokens import token_corpus
from arrowpack.jobs.options import DEFAULT_SHARD_SIZE
from arrowpack.jobs.pack.tokenise import tokenised
from arrowpack.jobs.prepare import for_text
from arrowpack.jobs.reading.lengths import measure
from arrowpack.jobs.reading.shards import shards_of
from arrowpack.jobs.runner import Runner
from arrowpack.options import MAX_SEQ_LENGTH, STRATEGIES, Options
from arrowpack.report import BudgetUse, Report
from arrowpack.sources.listing import Location, find_files, parse_sources
from arrowpack.storage.packed import PackedOutput, has_splits
from arrowpack.storage.settings import SPLITS, Settings
from arrowpack.text.options import TextOptions
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints

PERCENTILES = (0, 25, 50, 75, 90, 99, 99.9, 100)
_BINS = 16


@dataclass(frozen=True)
class Outcome:
    """The result of one `seq_length` and strategy, with the corpus planned as a whole."""

    seq_length: int
    strategy: str
    packs: int
    lower_bound: int
    efficiency: float
    padding: int
    tokens_dropped: int
    sequences_cut: int
    budgets: dict[str, BudgetUse]


@dataclass(frozen=True)
class Bin:
    shortest: int
    longest: int
    sequences: int


@dataclass(frozen=True)
class Inspection:
    column: str
    sequences: int
    sequences_empty: int
    tokens: int
    percentiles: dict[str, int]
    """Of the sequences that aren't empty."""
    histogram: list[Bin]
    outcomes: list[Outcome]


@dataclass(frozen=True)
class StoredJob:
    path: str
    options: dict[str, Any]
    report: Report


def stored_jobs(source: Sequence[Location]) -> list[StoredJob]:
    """If the source is the output of a job: that job, or those of its two splits."""
    [first, *others] = parse_sources(source)
    paths = [first.child(name) for name in SPLITS] if has_splits(first) else [first]
    outputs = [] if others else filter(None, map(PackedOutput.find, paths))
    return [StoredJob(str(job.source), job.settings.to_json(), job.report) for job in outputs]


def inspect_files(
    source: Sequence[Location],
    seq_lengths: Sequence[int],
    strategies: Sequence[str],
    given: dict[str, Any],
    runner: Runner,
    tokenizer: str | None = None,
    text: TextOptions | None = None,
    max_bad_rows: int = 0,
) -> Inspection:
    """`given` holds the options that affect a plan. With a `tokenizer`, the rows are text."""
    for size, name in product(seq_lengths or [MAX_SEQ_LENGTH], strategies or ["bfd"]):
        options = Options.parse(size, name, given)  # fail before reading anything
    options = replace(options, align=1)  # align would require a pad value
    named = [name for name in (options.column, options.group_by) if name is not None]
    named = list(dict.fromkeys([*named, *dict(options.budgets), *options.carry]))
    columns = tuple(named) if options.column and tokenizer is None else None
    sources = parse_sources(source)
    settings = Settings(options, None, DEFAULT_SHARD_SIZE, columns)
    encoder = None
    if tokenizer is None:
        corpus = token_corpus(sources, max_bad_rows, settings, runner)
    else:
        inputs = Inputs(find_files(sources, as_text=True), max_bad_rows)
        text = text or TextOptions()
        loaded = Tokenizer.load(tokenizer, text.revision, text.trust_remote_code)
        rows, encoder = inputs.text(settings, runner, loaded, text, {})
        corpus, group_by = tokenised(rows, encoder), for_text(options, encoder).group_by
        given, options = {**given, "group_by": group_by}, replace(options, group_by=group_by)
    shards = shards_of(corpus, DEFAULT_SHARD_SIZE, options, runner)
    # Sequences that don't fit are an outcome here, not an error.
    measuring = replace(options, overflow="drop") if options.budgets else options
    lengths, groups, budgets, *_ = measure(corpus, shards, measuring, runner)

    non_empty = lengths[lengths > 0]
    percentiles = {}
    if len(non_empty):
        marks = np.percentile(non_empty, PERCENTILES, method="inverted_cdf").tolist()
        percentiles = {f"{share:g}": mark for share, mark in zip(PERCENTILES, marks, strict=True)}
    strategies = strategies or [name for name in STRATEGIES if _applies(name, given)]

    def parse(size: int, strategy: str) -> Options:
        parsed = Options.parse(size, strategy, given)
        return parsed if encoder is None else for_text(parsed, encoder)

    outcomes = [
        _outcome(lengths, groups, budgets, name, parse(size, name))
        for size in dict.fromkeys(seq_lengths or _likely_sizes(percentiles, given.get("align", 1)))
        for name in dict.fromkeys(strategies)
    ]
    return Inspection(
        corpus.roles(options).column,
        len(lengths),
        len(lengths) - len(non_empty),
        int(lengths.sum()),
        percentiles,
        _histogram(non_empty),
        outcomes,
    )


def _likely_sizes(percentiles: dict[str, int], least: int) -> list[int]:
    """The powers of two that hold 90% and 99% of the sequences, and the next one up."""
    if not percentiles:
        return []
    many, most = (1 << (percentiles[share] - 1).bit_length() for share in ("90", "99"))
    return sorted({min(max(size, least), MAX_SEQ_LENGTH) for size in (many, most, 2 * most)})


def _applies(strategy: str, given: dict[str, Any]) -> bool:
    if strategy == "balanced":  # it makes no fewer packs than tight
        return False
    try:
        Options.parse(MAX_SEQ_LENGTH, strategy, given)
    except InvalidValueError:
        return False
    return True


def _outcome(
    lengths: Ints, groups: Groups | None, budgets: Budgets | None, strategy: str, options: Options
) -> Outcome:
    if budgets is not None and any(budgets.are_counts):
        options = replace(options, overflow="drop")  # since they can't be truncated
    plan = plan_packs(lengths, options, groups, budgets)
    report = replace(count_cuts(lengths, plan.pieces, options, budgets), packs=len(plan))
    return Outcome(
        options.seq_length,
        strategy,
        report.packs,
        plan.lower_bound() if plan.lower_bound else 0,
        report.efficiency,
        report.packs * options.seq_length - report.tokens_out,
        report.tokens_dropped,
        report.sequences_truncated + report.sequences_split + report.sequences_dropped,
        report.budgets,
    )


def _histogram(lengths: Ints) -> list[Bin]:
    """Bins grow by a constant factor, since lengths have a long tail."""
    if not len(lengths):
        return []
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(int))
    counts = np.histogram(lengths, edges)[0].tolist()
    return list(map(Bin, edges[:-1].tolist(), (edges[1:] - 1).tolist(), counts))
