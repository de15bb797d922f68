"""What `arrowpack inspect` finds out: the lengths of a corpus, and what each choice would cost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from arrowpack.core.columns.names import LOSS_MASKS
from arrowpack.core.columns.tokens import TOKENISE_FIRST
from arrowpack.core.planning.pack_plan import plan_packs
from arrowpack.core.planning.pieces import count_cuts
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.errors import (
    LEAVE_OUT,
    Arg,
    ArrowpackError,
    InvalidValueError,
    NotTokenisedError,
    Placeholder,
)
from arrowpack.jobs.first_jobs import FirstJobs
from arrowpack.jobs.inputs import Inputs
from arrowpack.jobs.options import DEFAULT_SHARD_SIZE, ID_FILE_OPTIONS, TEXT_FILE_OPTIONS
from arrowpack.jobs.pack.tokenise import tokenised
from arrowpack.jobs.prepare import for_text
from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.lengths import Measured, measure
from arrowpack.jobs.reading.shard_reader import ShardReader, scan
from arrowpack.jobs.reading.shards import shards_of
from arrowpack.jobs.reading.staged import StagedCorpus
from arrowpack.jobs.runner import Runner
from arrowpack.options import MAX_SEQ_LENGTH, STRATEGIES, Options
from arrowpack.report import BudgetUse, Report
from arrowpack.sources.base import File
from arrowpack.sources.listing import Location, Source, find_files, parse_sources
from arrowpack.storage.outputs import find_outputs
from arrowpack.storage.settings import Settings
from arrowpack.storage.target import Target
from arrowpack.text.options import TextOptions
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints
from arrowpack.util.declare import checked

PERCENTILES = (0, 25, 50, 75, 90, 99, 99.9, 100)
_BINS = 16
_PASS_TOKENIZER = (
    " To see the lengths of text or chats, pass ",
    Arg("tokenizer", Placeholder("NAME")),
)


@dataclass(frozen=True)
class Outcome:
    """The result of one `seq_length` and strategy, with the corpus planned as a whole."""

    seq_length: int
    strategy: str
    """For tree packs, `"tree"`."""
    packs: int
    lower_bound: int
    efficiency: float
    padding: int
    tokens_dropped: int
    sequences_cut: int
    budgets: dict[str, BudgetUse]
    tokens_shared: int


@dataclass(frozen=True)
class Sharing:
    """What tree packs could share among the first sequences of the corpus."""

    sequences: int
    share: float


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
    """The percentiles of the lengths, without empty sequences."""
    histogram: list[Bin]
    outcomes: list[Outcome]
    sharing: Sharing | None
    """None if tree packs are among the outcomes, or can't hold these rows."""


@dataclass(frozen=True)
class StoredJob:
    path: str
    options: dict[str, Any] | None
    """None for packs that the user saved. Their report has only what the packs show."""
    report: Report


def stored_jobs(source: Sequence[Location]) -> list[StoredJob]:
    """If the sources are packed: each of their outputs, in the order in which they are read."""
    jobs = []
    for packed in find_outputs(parse_sources(source), all_splits=True):
        options = None if packed.is_saved else packed.settings.to_json()
        jobs.append(StoredJob(str(packed.source), options, packed.report))
    return jobs


def inspect_files(
    source: Sequence[Location],
    seq_lengths: Sequence[int],
    strategies: Sequence[str],
    given: dict[str, Any],
    runner: Runner,
    tokenizer: str | None = None,
    text: TextOptions | None = None,
    max_bad_rows: int = 0,
    of_files: Mapping[str, Any] | None = None,
) -> Inspection:
    """Measure the rows, and plan them for each `seq_length` and strategy.

    `given` holds the options that affect a plan. With a `tokenizer`, the rows are text.
    `of_files` holds the options of flat files, or of text files.
    """
    shares_prefixes = Options.parse(MAX_SEQ_LENGTH, "bfd", given).share_prefixes
    given = {**given, "share_prefixes": False}
    for size, name in product(seq_lengths or [MAX_SEQ_LENGTH], strategies or ["bfd"]):
        options = Options.parse(size, name, given)  # fail before reading anything
    of_files = _file_options(of_files or {}, tokenizer is not None)
    sources = parse_sources(source)
    files = _token_files(sources) if tokenizer is None else find_files(sources, as_text=True)
    if tokenizer is None and (first_jobs := FirstJobs.of(files, None)):
        given |= first_jobs.options(options)
        options = Options.parse(size, name, given)
        of_files["repacked"] = first_jobs.record()
    inputs = Inputs(files, max_bad_rows)
    options = replace(options, align=1)  # align would require a pad value
    named = [name for name in (options.column, options.group_by) if name is not None]
    named = list(dict.fromkeys([*named, *dict(options.budgets), *options.carry]))
    reads_all = tokenizer is not None or shares_prefixes or not options.column
    columns = None if reads_all else tuple(named)
    settings = Settings(options, None, DEFAULT_SHARD_SIZE, columns, **of_files)
    encoder = None
    if tokenizer is None:
        corpus = _token_corpus(inputs, settings, runner)
    else:
        text = text or TextOptions()
        loaded = Tokenizer.load(tokenizer, text.revision, text.trust_remote_code)
        rows, encoder = inputs.text(settings, runner.scan, loaded, text, {})
        corpus = tokenised(rows, encoder)
        group_by = for_text(options, encoder).group_by
        given = {**given, "group_by": group_by}
        options = replace(options, group_by=group_by)
    shards = shards_of(corpus, DEFAULT_SHARD_SIZE, options, runner)
    # Sequences that don't fit are an outcome here, not an error.
    measuring = replace(options, overflow="drop") if options.budgets else options
    if shares_prefixes:
        measured, prefixes = _measure_with_prefixes(corpus, shards, measuring, runner)
    else:
        measured, prefixes = measure(corpus, shards, measuring, runner), None
    lengths = measured.lengths

    non_empty = lengths[lengths > 0]
    percentiles = {}
    if len(non_empty):
        marks = np.percentile(non_empty, PERCENTILES, method="inverted_cdf").tolist()
        percentiles = {f"{share:g}": mark for share, mark in zip(PERCENTILES, marks, strict=True)}
    strategies = strategies or [name for name in STRATEGIES if _applies(name, given)]

    def parse(size: int, strategy: str) -> Options:
        parsed = Options.parse(size, strategy, given)
        return parsed if encoder is None else for_text(parsed, encoder)

    outcomes = []
    for size in dict.fromkeys(seq_lengths or _likely_sizes(percentiles, given.get("align", 1))):
        if prefixes is not None:
            outcomes.append(_outcome(measured, "tree", parse(size, "bfd"), prefixes))
        for name in dict.fromkeys(strategies):
            outcomes.append(_outcome(measured, name, parse(size, name)))
    return Inspection(
        corpus.roles(options).column,
        len(lengths),
        len(lengths) - len(non_empty),
        int(lengths.sum()),
        percentiles,
        _histogram(non_empty),
        outcomes,
        None if shares_prefixes else _sharing_at_start(corpus, shards[0], options),
    )


def _measure_with_prefixes(
    corpus: Corpus, shards: Sequence[Shard], options: Options, runner: Runner
) -> tuple[Measured, Prefixes]:
    with TemporaryDirectory(prefix="arrowpack-") as folder:
        staged = StagedCorpus(corpus, shards, options, Target.of(folder, None), runner)
        return measure(corpus, staged.shards, options, runner), staged.prefixes()


def _sharing_at_start(corpus: Corpus, shard: Shard, options: Options) -> Sharing | None:
    """It reads one window again, and only if a loss mask lets the rows share anything."""
    if options.budgets or LOSS_MASKS.keys().isdisjoint(corpus.schema.names):
        return None
    try:
        window = next(scan(ShardReader(shard, None, lambda *_: None), options), None)
    except ArrowpackError:  # in a column that the lengths don't need. Packing will report it.
        return None
    if window is None:
        return None
    lengths = window.sequences.lengths
    shared = window.sequences.find_prefixes().most_shared()
    return Sharing(len(lengths), shared / max(int(lengths.sum()), 1))


def _file_options(given: Mapping[str, Any], is_text: bool) -> dict[str, Any]:
    declared = TEXT_FILE_OPTIONS if is_text else ID_FILE_OPTIONS
    for name in sorted(given.keys() - declared.keys()):
        problem = " can't be used with " if is_text else " needs "
        raise InvalidValueError(Arg(name), problem, Arg("tokenizer"), ".")
    return checked(declared, given)


def _token_corpus(inputs: Inputs, settings: Settings, runner: Runner) -> Corpus:
    """The corpus when no tokenizer is given. If the rows are text, the error asks for one."""
    try:
        corpus = inputs.tokens(settings, runner.scan)
        corpus.roles(settings.options)
    except NotTokenisedError as error:
        at = error.parts.index(TOKENISE_FIRST)
        advice = _tokenizer_advice(settings.options.column)
        raise NotTokenisedError(*error.parts[:at], *advice, *error.parts[at + 1 :]) from None
    except InvalidValueError as error:
        if error.parts[-len(LEAVE_OUT) :] != LEAVE_OUT:
            raise
        # Rows of text may differ in their types, which only rows of tokens must not.
        raise InvalidValueError(*error.parts, *_PASS_TOKENIZER, ".") from None
    return corpus


def _tokenizer_advice(column: str | None) -> tuple[str | Arg, ...]:
    if column is None:
        return *_PASS_TOKENIZER, "."
    return (
        *_PASS_TOKENIZER,
        " and ",
        Arg("text_column", column),
        " in place of ",
        Arg("column"),
        ".",
    )


def _token_files(sources: Sequence[Source]) -> list[File]:
    try:
        return find_files(sources)
    except ArrowpackError as error:
        try:
            find_files(sources, as_text=True)
        except ArrowpackError:
            raise error from None
    raise NotTokenisedError(
        "The source has text or CSV files, which hold no token ids.", *_PASS_TOKENIZER, "."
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
    measured: Measured, strategy: str, options: Options, prefixes: Prefixes | None = None
) -> Outcome:
    lengths, groups, budgets, *_ = measured
    if budgets is not None and any(budgets.are_counts):
        options = replace(options, overflow="drop")  # since they can't be truncated
    plan = plan_packs(lengths, options, groups, budgets, prefixes)
    report = count_cuts(lengths, plan.pieces, options, budgets)
    report = replace(report, packs=len(plan), tokens_shared=plan.tokens_shared)
    return Outcome(
        options.seq_length,
        strategy,
        report.packs,
        plan.lower_bound() if plan.lower_bound else 0,
        report.efficiency,
        report.packs * options.seq_length - plan.tokens,
        report.tokens_dropped,
        report.sequences_truncated + report.sequences_split + report.sequences_dropped,
        report.budgets,
        report.tokens_shared,
    )


def _histogram(lengths: Ints) -> list[Bin]:
    """Count the lengths in bins that grow by a constant factor, since lengths have a long tail."""
    if not len(lengths):
        return []
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(int))
    counts = np.histogram(lengths, edges)[0].tolist()
    return list(map(Bin, edges[:-1].tolist(), (edges[1:] - 1).tolist(), counts))
