"""Running a job: into one file, a folder, or the two folders of a holdout."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from arrowpack.errors import Arg, ArrowpackError, ExistsError, warn
from arrowpack.formats.parquet import require_writable
from arrowpack.jobs.pack.advice import warn_of_windows
from arrowpack.jobs.pack.folder import write_folder
from arrowpack.jobs.pack.stages import Reading, choose_split
from arrowpack.jobs.pack.work import Work, write_packs
from arrowpack.jobs.spec import JobSpec
from arrowpack.notes import SPLIT_CHATS
from arrowpack.report import Report, deliver_report, summed
from arrowpack.storage.claim import claimed
from arrowpack.storage.destination import another_job, make_room_for_splits, require_same_settings
from arrowpack.storage.folders import UNFINISHED
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import digest, inputs_of
from arrowpack.storage.packed import PackedOutput, has_splits
from arrowpack.storage.settings import SPLITS
from arrowpack.storage.sources import find_files
from arrowpack.storage.target import Target


def run_job(spec: JobSpec) -> Report:
    files = find_files(spec.sources)
    inputs = inputs_of(files)  # before any is read, so that a later change shows
    settings, runner, limit = spec.settings(), spec.runner(), spec.max_bad_rows
    corpus = Reading(files, settings, runner, limit).tokens()
    return write_output(spec, Work(corpus, inputs, settings, runner, spec.overwrite))


def write_output(spec: JobSpec, work: Work) -> Report:
    corpus, settings, path = work.corpus, work.settings, spec.destination
    require_writable(corpus.roles(settings.options).packed)
    if spec.holdout is not None:
        report, path = _write_splits(work, path, spec.holdout), path.child(SPLITS[0])
    else:
        report = _write_file(work, path) if path.is_one_file else write_folder(work, path)
    work.require_few_bad_rows(report)  # a finished job may have had a higher limit
    shards = len(corpus.shards(settings.shard_size))
    warn_of_windows(PackedOutput.open(path), shards)
    deliver_report(report, settings.options, None)
    return report


def _write_splits(work: Work, folder: Target, share: float) -> Report:
    reports: list[Report] = []
    with claimed(folder, inside=True) as claim:
        make_room_for_splits(folder, work.overwrite)
        # New rules could put a row of a finished split into the other one too.
        rechecks = bool(work.settings.old_release) and not all(
            _is_whole(folder.child(one)) for one in SPLITS
        )
        saved = claim.scratch if work.settings.text else None
        try:
            for name in SPLITS:
                settings = replace(work.settings, holdout=share, split=name)
                corpus = choose_split(work.corpus, settings, saved)
                has_split = any(SPLIT_CHATS in report.notes for report in reports)
                split = replace(work, corpus=corpus, settings=settings, has_split_chats=has_split)
                reports.append(write_folder(split, folder.child(name), rechecks))
        except ArrowpackError:
            if not has_splits(folder):  # nothing was kept
                folder.child(UNFINISHED).remove()
            raise
        folder.mark_finished()
    total = summed(reports, work.settings.options)
    for name, report in zip(SPLITS, reports, strict=True):
        if total.packs and not report.packs:
            warn(
                f"{folder.child(name)} has no packs: ",
                Arg("holdout", share),
                f" gave it none of the {total.sequences:,} sequences. Choose another share.",
            )
    return total


def _is_whole(folder: Target) -> bool:
    with suppress(ArrowpackError):
        return not any(PackedOutput.open(folder).damage())
    return False


def _write_file(work: Work, path: Target) -> Report:
    """The packs that a folder would hold, in the same order."""
    inputs = digest([item.to_json() for item in work.inputs])
    with claimed(path, inside=False) as claim:
        work.runner.claim = claim
        if path.exists() and (report := _earlier_report(work, path, inputs)):
            return report
        partitioning = work.partition(claim.scratch)
        parts, rows = partitioning.parts(range(len(partitioning.keys))), work.input_rows()
        schema = work.schema(inputs=inputs, **({"input_rows": rows} if rows else {}))
        size = sum(part.size for part in parts)
        with work.runner.stage("Packing", size) as tick, path.create() as file:
            report = write_packs(file, schema, parts, partial(work.total, partitioning), tick)
            claim.require_held()
        return report


def _earlier_report(work: Work, path: Target, inputs: str) -> Report | None:
    """The report in an existing file if this same job wrote it; None if it may be replaced."""
    earlier = read_footer(path)
    if earlier is None:
        raise ExistsError(
            f"{path} exists, and arrowpack didn't write it. Move it, or choose another name."
        )
    if work.overwrite:
        return None
    require_same_settings(path, work.settings, earlier.settings)
    if earlier.inputs != inputs:
        raise another_job(path, "its inputs were different, or have changed")
    return earlier.report
