"""Proving from the data that an output holds each kept piece of its source exactly once.

Both sides are read in full, and each piece gets a digest of all its columns. The two multisets
must be equal. Only the options in the manifest are trusted; the rest of it is checked.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from arrowpack.core.columns.names import LOSS_MASKS
from arrowpack.errors import InvalidValueError
from arrowpack.jobs.inputs import Inputs
from arrowpack.jobs.pack.holdout import choose_split
from arrowpack.jobs.pack.tokenise import stored_options, stored_tokenizer, tokenised
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.shards import shards_of
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.verify.matcher import SOURCE, Matcher
from arrowpack.jobs.verify.sides import Fact, OutputSide, SourceSide
from arrowpack.report import LEFT_OUT_PACKS, Report
from arrowpack.sources.base import File
from arrowpack.sources.listing import Location, Source, find_files, parse_sources
from arrowpack.storage.pack_reader import PackReader
from arrowpack.storage.packed_output import PackedOutput, UnfinishedError, has_splits, unfinished
from arrowpack.storage.settings import SPLITS
from arrowpack.storage.target import MANIFEST
from arrowpack.util.arrays import Ints
from arrowpack.util.threads import in_background

_MAX_SHOWN = 5
_FIRST_MASKS = {"labels", "completion_mask", "assistant_masks"}
"""The reports of release 0.3 and earlier count no other loss mask."""


@dataclass
class Verification:
    """What `verify` found. The output is right if there are no problems."""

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
    **given: Any,
) -> Verification:
    """Compare a job's output with its source. A holdout's two splits are both checked.

    `given` has the options of tokenising that a job doesn't fix, such as `engine`.
    """
    folder = Source.parse(destination)
    folders = [folder.child(name) for name in SPLITS] if has_splits(folder) else [folder]
    if len(folders) > 1 and not all(folder.child(MANIFEST).exists() for folder in folders):
        return Verification([str(unfinished(folder))])
    try:
        outputs = list(map(PackedOutput.open, folders))
    except UnfinishedError as error:
        return Verification([str(error)])
    total = Verification()
    if len(outputs) > 1:
        for name, output in zip(SPLITS, outputs, strict=True):
            if difference := output.settings.difference(replace(outputs[0].settings, split=name)):
                total.problems.append(f"{output.source} is from another job: {difference}.")
    skipped = outputs[0].report.rows_skipped
    for output in map(_naming_its_column, outputs):
        files = find_files(parse_sources(source), output.settings.text is not None)
        corpus = _source_of(output, Inputs(files, skipped), runner, tokenizer, given)
        for name, value in vars(_verify(corpus, output, runner)).items():
            setattr(total, name, getattr(total, name) + value)
    return total


def _naming_its_column(packed: PackedOutput) -> PackedOutput:
    """Put the job's token column in its options, because this release might choose another."""
    if not (parts := packed.files()):
        return packed
    column = packed.token_column(PackReader(parts).schema)
    options = replace(packed.settings.options, column=column)
    return replace(packed, settings=replace(packed.settings, options=options))


def _source_of(
    packed: PackedOutput,
    inputs: Inputs,
    runner: Runner,
    tokenizer: str | None,
    given: Mapping[str, Any],
) -> Corpus:
    settings = packed.settings
    if isinstance(settings.transform, str):
        raise InvalidValueError(
            f"{packed.source} was tokenised by release 0.1.0, which didn't record its tokenizer's "
            "content. To verify it, prepare it again."
        )
    if settings.text is None:
        return choose_split(inputs.tokens(settings, runner.scan), settings)
    text = stored_options(settings, **given)
    loaded = stored_tokenizer(settings, tokenizer, given.get("revision"), text.trust_remote_code)
    rows, encoder = inputs.text(settings, runner.scan, loaded, text, settings.text)
    return choose_split(tokenised(rows, encoder, settings), settings)


def _verify(corpus: Corpus, packed: PackedOutput, runner: Runner) -> Verification:
    settings = packed.settings
    problems = [str(error) for error in packed.damage()]
    problems += [
        f"{packed.source}/{name} isn't a part of this job, but other programs would read it as one."
        for name in packed.strays()
    ]
    if not (parts := packed.files()):
        return Verification(problems)
    output = PackReader(parts)  # changed parts are read too, to find the wrong rows
    expected = SourceSide(corpus, settings)
    found = OutputSide(output, corpus, settings.options)

    shards = shards_of(corpus, settings.shard_size, settings.options, runner)
    matchers = {fact: Matcher() for fact in Fact}
    with runner.progress(
        "Verifying", sum(unit.size for unit in corpus.units + found.units)
    ) as tick:
        # Read both sides at the same pace. Most digests then match at once, and memory stays low.
        sides = [in_background(side, 2) for side in (expected.read(shards, tick), found.read(tick))]
        for digests in heapq.merge(*sides, key=lambda digests: digests.pieces):
            matchers[digests.fact].add(*digests.entries)
    left_out = expected.without_target if LEFT_OUT_PACKS in packed.report.notes else []
    unmatched = list(_unmatched(matchers, corpus, output, left_out))
    problems += [*found.problems, *unmatched]
    if unmatched and settings.old_release:
        problems.append(
            f"Release {settings.old_release} wrote {packed.source}. It read some rows in another "
            "way than this release does. If that is the cause, prepare it again."
        )

    report = replace(expected.report, packs=sum(found.packs.values()), tokens_out=found.tokens)
    report = replace(report, tokens_shared=found.tokens_shared)
    if settings.options.needs_targets:
        report = replace(report, tokens_trained=found.tokens_trained)
    later_masks = (LOSS_MASKS.keys() - _FIRST_MASKS) & set(output.schema.names)
    if settings.has_early_defaults and later_masks:
        stored = packed.report
        report = replace(report, tokens_trained=stored.tokens_trained)
        report = replace(report, sequences_untrained=stored.sequences_untrained)
    problems += _false_counts(packed, report, found.packs)
    return Verification(problems, found.pieces, report.packs, report.tokens_in, report.tokens_out)


def _unmatched(
    matchers: Mapping[Fact, Matcher], corpus: Corpus, output: PackReader, left_out: list[Ints]
) -> Iterator[str]:
    """Describe what only one side has. `left_out` has the digests that the output may lack."""
    absent, extra = matchers[Fact.PIECE].cancel()
    missing = absent[~np.isin(absent[:, 0], np.concatenate(left_out))] if left_out else absent
    for file, row, piece in _first_places(extra):
        yield (
            f"{output.files[file].name}: piece {piece} of row {row} isn't in the source, or is "
            "packed more often than it occurs there."
        )
    for file, row, start in _first_places(missing):
        yield (
            f"{corpus.files[file].name}: the piece of row {row} that starts at token {start} isn't "
            "in the output."
        )
    if max(len(missing), len(extra)) > _MAX_SHOWN:
        yield f"In all, {len(missing):,} pieces are missing and {len(extra):,} are extra."
    if len(absent):
        return  # an absent piece would show below too
    for file, row, _ in _first_places(matchers[Fact.NEIGHBOUR].cancel()[SOURCE]):
        yield (
            f"{corpus.files[file].name}: row {row} doesn't follow the row before it in its group, "
            "in one pack."
        )
    for file, row, start in _first_places(matchers[Fact.ORDER].cancel()[SOURCE]):
        yield (
            f"{corpus.files[file].name}: the piece of row {row} that starts at token {start} is "
            "stored out of order."
        )


def _false_counts(packed: PackedOutput, report: Report, packs: Mapping[File, int]) -> Iterator[str]:
    """Describe each stored count that differs from the data's `report` and `packs`."""
    for name, stored in vars(packed.report).items():
        if name == "lower_bound":
            if stored is not None and stored > report.packs:
                yield f"The stored report has lower_bound {stored:,}, but there are fewer packs."
        elif name == "budgets":
            for column in stored | report.budgets:
                said = stored.get(column)
                real = report.budgets.get(column)
                if said != real:
                    yield f"The stored report has {said} for {column!r}, but the data has {real}."
        elif name == "bad_rows":
            for listed_row, bad in zip(stored, report.bad_rows, strict=False):
                if listed_row.row != bad.row:
                    yield f"The job didn't skip this row of {bad.file}: {bad.cause}"
        elif name == "row_formats" and stored and stored != report.row_formats:
            yield f"The stored report has the rows {stored}, but the data has {report.row_formats}."
        elif isinstance(stored, int | float) and stored != (found := getattr(report, name)):
            if name == "sequences_untrained" and report.sequences_split and stored < found:
                continue  # releases before 0.3 counted whole sequences
            yield f"The stored report has {name} {stored:,}, but the data has {found:,}."
    listed = {part.name: part.packs for part in packed.parts}
    for file, found in packs.items():
        if (stored := listed.get(file.path.rpartition("/")[2], found)) != found:
            yield f"The manifest lists {stored:,} packs for {file.name}, but it has {found:,}."


def _first_places(entries: Ints) -> list[list[int]]:
    """The file, row and piece of the first few entries of a `Matcher`, in that order."""
    indices = entries[:, 1:]
    return list(indices[np.lexsort(indices.T[::-1])[:_MAX_SHOWN]].tolist())
