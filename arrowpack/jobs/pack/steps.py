"""The steps of the file job, in order.

    1. list      the source files, and their rows as a `Corpus`    `Job.parse`, `open_tokens`
    2. plan      which parts the output has                        `WindowedPlan`, `GlobalPlan`
    3. make      each part that the destination doesn't have yet   `write_part`
    4. commit    check the totals, and mark the output finished    `OutputFolder.commit`

`_write_folder` is the usual case. One file holds the same parts in a row. A holdout is two folders.
One task of several makes only its share of the parts, and commits if the others are there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from arrowpack.jobs.job import Job
from arrowpack.jobs.opening import open_tokens
from arrowpack.jobs.options import ArrayTask
from arrowpack.jobs.pack import checks
from arrowpack.jobs.pack.folder import open_folder, open_splits
from arrowpack.jobs.pack.global_plan import GlobalPlan
from arrowpack.jobs.pack.holdout import choose_split
from arrowpack.jobs.pack.parts import FinishedPart, Part, PartPlan, write_packs, write_part
from arrowpack.jobs.pack.shared_folder import SharedFolder
from arrowpack.jobs.pack.windowed_plan import WindowedPlan
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.shards import rows_of_files
from arrowpack.jobs.runner import Task
from arrowpack.report import SPLIT_CHATS, Report, deliver_report, summed
from arrowpack.sources.parquet import require_writable
from arrowpack.storage.claim import claimed
from arrowpack.storage.destination import is_finished, report_of_same_file
from arrowpack.storage.footer import with_job
from arrowpack.storage.input_names import InputNames, with_full_names
from arrowpack.storage.manifest import digest_of_inputs
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.storage.settings import SPLITS, TRAIN, VALIDATION
from arrowpack.storage.target import Target
from arrowpack.storage.tasks import sharing_splits


def pack_tokens(job: Job) -> Report:
    """Run the job on files that hold token ids."""
    options = replace(job.settings.options, cuts_by_default=False)
    job = replace(job, settings=replace(job.settings, options=options))
    return pack_corpus(job, open_tokens(job))


def pack_corpus(job: Job, corpus: Corpus) -> Report:
    """Pack the listed rows into the job's destination, or return the report of the finished job.

    The report of one task of several is that of its own parts.
    """
    settings = job.settings
    require_writable(corpus.roles(settings.options).packed)
    checks.refuse_work_of_old_release(job)
    checks.refuse_tokenising_to_plan(job, corpus)

    output = job.destination
    if settings.holdout is not None:
        report = _write_splits(job, corpus)
        output = output.child(TRAIN)
    elif output.is_one_file:
        report = _write_file(job, corpus)
    else:
        report = _write_folder(job, corpus)

    # An earlier run may have finished the job, and have allowed more than this run does.
    checks.require_few_bad_rows(job, report)
    checks.refuse_earlier_truncation(job, report)

    if job.task is None or is_finished(output):
        shards = corpus.shards(settings.shard_size)
        checks.warn_of_windows(PackedOutput.open(output), len(shards))
    deliver_report(report, settings.options, None, checks.TO_PACK_AGAIN)
    return with_full_names(report, job.inputs.files)


def _write_folder(job: Job, corpus: Corpus) -> Report:
    """Write a folder of parts, or resume it."""
    if job.task is not None:
        return _write_share(job, corpus, job.task)

    with open_folder(job) as folder:
        if (report := folder.finished_report()) is not None:
            job.destination.mark_finished()  # the earlier run may have stopped just before this
            return report

        plan = _plan_parts(job, corpus, folder.scratch)
        folder.begin(plan.parts, corpus.roles(job.settings.options).packed)

        missing = [part for part in plan.parts if not folder.has(part)]
        _make_parts(job, corpus, plan, missing, folder.add)

        report = checks.checked_total(job, plan, folder.reports(plan.parts))
        folder.commit(report, _input_rows(job, corpus, report))
        return report


def _write_share(job: Job, corpus: Corpus, task: ArrayTask) -> Report:
    """The same steps for one task of several. The report covers only its own parts."""
    assert job.settings.window is not None  # `Job.parse` refuses one plan for all rows
    plan = WindowedPlan(job, corpus, job.settings.window)
    own = plan.parts[task.number :: task.total]

    folder = SharedFolder(job, task.total, plan.parts, corpus.roles(job.settings.options).packed)
    with folder.joined():
        _make_parts(job, corpus, plan, folder.to_make(own), folder.add)

        if folder.can_commit():
            report = checks.checked_total(job, plan, folder.reports(plan.parts))
            folder.commit(report, _input_rows(job, corpus, report))
    return plan.total(folder.reports(own))


def _plan_parts(job: Job, corpus: Corpus, scratch: Target) -> PartPlan:
    if job.settings.window is None:
        return GlobalPlan(job, corpus, scratch)
    return WindowedPlan(job, corpus, job.settings.window)


def _make_parts(
    job: Job,
    corpus: Corpus,
    plan: PartPlan,
    parts: Sequence[Part],
    on_part: Callable[[FinishedPart], None],
) -> None:
    """Run one task for each part. `on_part` gets a part as soon as its file is complete."""
    options = job.settings.options
    packed_schema = corpus.roles(options).packed
    names = InputNames.of(job.inputs.files)
    tasks = []
    for part, content in zip(parts, plan.contents(parts), strict=True):
        path = job.destination.child(part.name)
        schema = with_job(packed_schema, job.settings, part=part.key)
        write = partial(write_part, content, path, schema, part.key, options, names)
        tasks.append(Task(write, content.size))
    job.runner.run("Packing", tasks, on_result=on_part)


def _write_file(job: Job, corpus: Corpus) -> Report:
    """Write one file, with the packs that a folder would hold, in the same order."""
    path = job.destination
    inputs = digest_of_inputs(job.inputs.recorded)
    with claimed(path, inside=False) as claim:
        job.runner.claim = claim
        if (report := report_of_same_file(path, job.settings, inputs, job.overwrite)) is not None:
            return report

        plan = _plan_parts(job, corpus, claim.scratch)
        contents = plan.contents(plan.parts)

        identity: dict[str, object] = {"inputs": inputs}
        if input_rows := _input_rows(job, corpus):
            identity["input_rows"] = input_rows
        schema = with_job(corpus.roles(job.settings.options).packed, job.settings, **identity)
        total = partial(checks.checked_total, job, plan)
        size = sum(content.size for content in contents)

        # The end of this block commits: it gives the file its name.
        with job.runner.on_this_thread("Packing", size) as tick, path.create() as file:
            report = write_packs(file, schema, contents, total, tick)
            claim.require_held()
        return report


def _write_splits(job: Job, corpus: Corpus) -> Report:
    """Write the two folders of a holdout, one after the other. The report covers both."""
    parent = job.destination
    reports: list[Report] = []
    with open_splits(job) if job.task is None else sharing_splits(parent) as scratch:
        saved = scratch if job.settings.text else None
        for name in SPLITS:
            settings = replace(job.settings, split=name)
            split_job = replace(job, settings=settings, destination=parent.child(name))
            reports.append(_write_folder(split_job, choose_split(corpus, settings, saved)))

    checks.warn_of_empty_splits(job)
    return summed(reports, job.settings.options)


def _input_rows(job: Job, corpus: Corpus, report: Report | None = None) -> list[tuple[str, int]]:
    """Each input file's number of rows. With them, `show` finds the file of a `row_index`."""
    if job.settings.options.row_index is None:
        return []
    reports = [] if report is None else [report]
    if job.settings.split == VALIDATION and corpus.adds_sequences:
        # The training split has the counts of both.
        reports.append(PackedOutput.open(job.destination.parent.child(TRAIN)).report)
    if any(SPLIT_CHATS in report.notes for report in reports):
        return []  # the number of a sequence doesn't tell its row
    names = InputNames.of(job.inputs.files)
    counted = rows_of_files(corpus, job.runner)
    return [(names.short(file.name), rows) for file, rows in counted.items()]
