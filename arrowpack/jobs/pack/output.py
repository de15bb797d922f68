"""Writing a job's output: into one file, a folder, or the two folders of a holdout."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from arrowpack.errors import Arg, ArrowpackError, ExistsError, warn
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack import writing
from arrowpack.jobs.pack.advice import TO_PACK_AGAIN, warn_of_windows
from arrowpack.jobs.pack.folder import write_folder
from arrowpack.jobs.pack.holdout import choose_split
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.notes import SPLIT_CHATS
from arrowpack.report import Report, deliver_report, summed
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.parquet import require_writable
from arrowpack.storage.claim import claimed
from arrowpack.storage.destination import another_job, make_room_for_splits, require_same_settings
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import digest
from arrowpack.storage.packed import PackedOutput, has_splits
from arrowpack.storage.settings import SPLITS
from arrowpack.storage.target import Target


def pack_tokens(job: Job) -> Report:
    options = replace(job.settings.options, cuts_by_default=False)
    job = replace(job, settings=replace(job.settings, options=options))
    return write_output(job, job.inputs.tokens(job.settings, job.runner))


def write_output(job: Job, corpus: Corpus) -> Report:
    settings, path = job.settings, job.destination
    require_writable(corpus.roles(settings.options).packed)
    _refuse_work_of_old_release(job)
    if settings.holdout is not None:
        report = _write_splits(job, corpus)
        path = path.child(SPLITS[0])
    elif path.is_one_file:
        report = _write_file(job, corpus)
    else:
        report = write_folder(job, corpus)
    writing.require_few_bad_rows(job, report)  # a finished job may have had a higher limit
    _refuse_earlier_cuts(job, report)
    shards = len(corpus.shards(settings.shard_size))
    warn_of_windows(PackedOutput.open(path), shards)
    deliver_report(report, settings.options, None, TO_PACK_AGAIN)
    return report


def _refuse_work_of_old_release(job: Job) -> None:
    """It read some rows in another way, so none of its parts may stand beside a new one."""
    release, outputs = job.settings.old_release, [job.destination]
    if has_splits(job.destination):
        outputs = [job.destination.child(name) for name in SPLITS]
    if release is not None and not all(map(_is_whole, outputs)):
        why = f"release {release} began it, and only that release can finish or repair it"
        raise another_job(job.destination, why)


def _refuse_earlier_cuts(job: Job, report: Report) -> None:
    """Parts that cut nothing are the same with `truncate` and without, so one job has both."""
    dropped = report.tokens_dropped + sum(use.total_dropped for use in report.budgets.values())
    options = job.settings.options
    if dropped and options.overflow is None and not options.cuts_by_default:
        raise ExistsError(
            f"An earlier run truncated rows in {job.destination}, and dropped {dropped:,} tokens.",
            *(" To accept that, pass ", Arg("overflow", "truncate"), "."),
            *(" Or pass ", Arg("overwrite", True), " with another ", Arg("overflow"), "."),
        )


def _write_splits(job: Job, corpus: Corpus) -> Report:
    folder = job.destination
    reports: list[Report] = []
    with claimed(folder, inside=True) as claim:
        make_room_for_splits(folder, job.overwrite)
        saved = claim.scratch if job.settings.text else None
        try:
            for name in SPLITS:
                settings = replace(job.settings, split=name)
                split = replace(job, settings=settings, destination=folder.child(name))
                rows = choose_split(corpus, settings, saved)
                has_split_chats = any(SPLIT_CHATS in report.notes for report in reports)
                reports.append(write_folder(split, rows, has_split_chats))
        except ArrowpackError:
            if not has_splits(folder):  # nothing was kept
                folder.child(UNFINISHED).remove()
            raise
        folder.mark_finished()
    total = summed(reports, job.settings.options)
    for name, report in zip(SPLITS, reports, strict=True):
        if total.packs and not report.packs:
            warn(
                f"{folder.child(name)} has no packs: ",
                Arg("holdout", job.settings.holdout),
                f" gave it none of the {total.sequences:,} sequences. Choose another share.",
                *TO_PACK_AGAIN,
            )
    return total


def _is_whole(folder: Target) -> bool:
    with suppress(ArrowpackError):
        return not any(PackedOutput.open(folder).damage())
    return False


def _write_file(job: Job, corpus: Corpus) -> Report:
    """The packs that a folder would hold, in the same order."""
    path = job.destination
    inputs = digest([item.to_json() for item in job.inputs.recorded])
    with claimed(path, inside=False) as claim:
        job.runner.claim = claim
        if path.exists() and (report := _earlier_report(job, path, inputs)):
            return report
        partitioning = writing.partition(job, corpus, claim.scratch)
        parts = partitioning.parts(range(len(partitioning.keys)))
        identity: dict[str, object] = {"inputs": inputs}
        if rows := writing.input_rows(job, corpus):
            identity["input_rows"] = rows
        schema = writing.packed_schema(job, corpus, **identity)
        total = partial(writing.checked_total, job, partitioning)
        size = sum(part.size for part in parts)
        with job.runner.alone("Packing", size) as tick, path.create() as file:
            report = writing.write_packs(file, schema, parts, total, tick)
            claim.require_held()
        return report


def _earlier_report(job: Job, path: Target, inputs: str) -> Report | None:
    """The report in an existing file if this same job wrote it; None if it may be replaced."""
    earlier = read_footer(path)
    if earlier is None:
        raise ExistsError(
            f"{path} exists, and arrowpack didn't write it. Move it, or choose another name."
        )
    if job.overwrite:
        return None
    require_same_settings(path, job.settings, earlier.settings)
    if earlier.inputs != inputs:
        raise another_job(path, "its inputs were different, or have changed")
    return earlier.report
