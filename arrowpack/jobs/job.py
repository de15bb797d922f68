"""`Job`: the inputs, the settings and the runner that a caller's arguments give, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

from arrowpack.errors import Arg, InvalidValueError, NewerFormatError
from arrowpack.jobs.first_jobs import FirstJobs
from arrowpack.jobs.inputs import Inputs
from arrowpack.jobs.options import (
    DEFAULT_SHARD_SIZE,
    ID_FILE_OPTIONS,
    JOB_OPTIONS,
    TEXT_FILE_OPTIONS,
    ArrayTask,
    JobOptions,
)
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.surveys import SharedSurveys
from arrowpack.options import OPTIONS, Options
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.listing import Location, find_files, parse_sources
from arrowpack.storage.destination import earlier_job, require_usable
from arrowpack.storage.manifest import Manifest, inputs_of, refuse_unidentified
from arrowpack.storage.settings import CURRENT_RULES, Settings
from arrowpack.storage.target import TASKS, Target
from arrowpack.util.declare import checked, require_known


@dataclass(frozen=True)
class Job:
    """One call of `pack` or `prepare`.

    The inputs and the settings decide the output. The runner decides only the speed.
    """

    inputs: Inputs
    settings: Settings
    runner: Runner
    destination: Target
    overwrite: bool
    earlier: Manifest | None
    """The job at the destination, which this one would continue."""
    task: ArrayTask | None = None
    """Which share of the parts this process makes. None means all."""

    @classmethod
    def parse(
        cls,
        source: Location | Iterable[Location],
        destination: Location,
        seq_length: SupportsIndex,
        strategy: str,
        given: Mapping[str, Any],
        is_text: bool = False,
    ) -> Job:
        """Check the arguments, and list the source files. No row is read yet.

        `given` holds job options, packing options, and the options of flat or text files.
        """
        file_options = TEXT_FILE_OPTIONS if is_text else ID_FILE_OPTIONS
        require_known(given, OPTIONS | JOB_OPTIONS | file_options)
        of_files = checked(
            file_options, {name: given[name] for name in given if name in file_options}
        )
        packing = {name: given[name] for name in given if name in OPTIONS}
        others = {name: given[name] for name in given if name in JOB_OPTIONS}
        options = Options.for_reading_in_order(seq_length, strategy, packing)
        job_options = JobOptions(**checked(JOB_OPTIONS, others))
        sources = parse_sources(source)
        target = Target.of(destination, job_options.scratch)
        options.require_one_plan(job_options.window)
        task = job_options.task
        if task is not None:
            _require_separate_parts(job_options, target)
            target = replace(target, is_shared=True)
        if target.is_one_file:
            _require_one_writer(job_options, target)
        require_usable(sources, target)

        files = find_files(sources, is_text)
        if task is not None:
            refuse_unidentified(files)
        earlier = None if job_options.overwrite else earlier_job(target)
        settings = replace(_settings(options, job_options, earlier), **of_files)
        if not is_text and (first_jobs := FirstJobs.of(files, job_options.columns)):
            first_jobs.require_usable_row_index()
            packing |= first_jobs.options(options)
            options = Options.for_reading_in_order(seq_length, strategy, packing)
            settings = replace(settings, options=options, repacked=first_jobs.record())
        inputs = Inputs(files, job_options.max_bad_rows, inputs_of(files, settings))
        runner = Runner(job_options.workers, job_options.executor, job_options.progress)
        if task is not None and (earlier is None or target.child(UNFINISHED).exists()):
            runner.surveys = SharedSurveys(target.child(TASKS).child("surveys"), task.number)
        return cls(inputs, settings, runner, target, job_options.overwrite, earlier, task)


def _settings(options: Options, job_options: JobOptions, earlier: Manifest | None) -> Settings:
    shard_size = job_options.shard_size or max(DEFAULT_SHARD_SIZE, 4 * (job_options.window or 0))
    settings = Settings(
        options, job_options.window, shard_size, job_options.columns, holdout=job_options.holdout
    )
    if earlier is None:
        return settings
    stored = earlier.settings
    if stored.rules > CURRENT_RULES:
        raise NewerFormatError(
            "A later release of arrowpack began the job at the destination. Upgrade arrowpack, or ",
            *("start again with ", Arg("overwrite", True), "."),
        )
    # A finished job of an older release is recognised only under the rules of that release.
    return replace(settings, splits_files=stored.splits_files, rules=stored.rules)


def _require_separate_parts(job_options: JobOptions, destination: Target) -> None:
    task = Arg("task")
    if destination.is_one_file:
        raise InvalidValueError(task, f" needs a folder, but {destination} is one file. Name one.")
    if job_options.window is None:
        raise InvalidValueError(
            *(Arg("window", "all"), " makes one plan for all rows, so it can't be used with "),
            *(task, ". Leave one of the two out."),
        )
    if job_options.overwrite:
        raise InvalidValueError(
            *(Arg("overwrite", True), " can't be used with ", task, ": each task would remove "),
            f"the parts of the others. Leave it out, and remove {destination} before they start.",
        )


def _require_one_writer(job_options: JobOptions, file: Target) -> None:
    if job_options.executor is not None:
        raise InvalidValueError(
            f"{file} is one file, which only one process can write. Give a cluster or an executor "
            "a folder as its destination."
        )
    if job_options.holdout is not None:
        raise InvalidValueError(
            Arg("holdout"), f" writes two folders, but {file} is one file. Name a folder."
        )
