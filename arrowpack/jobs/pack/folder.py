"""The folder that a job writes: which parts it has, and its manifest."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyarrow as pa

from arrowpack.errors import (
    ArrowpackError,
    InvalidTypeError,
    InvalidValueError,
    UnusableOutputError,
)
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack.parts import FinishedPart, Part, read_part
from arrowpack.jobs.runner import Runner, Task
from arrowpack.report import Report
from arrowpack.sources.base import Tick
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.parquet import stored_schema
from arrowpack.storage.claim import Claim, claimed
from arrowpack.storage.destination import (
    discard,
    find_earlier,
    make_room_for_splits,
    remove_parts,
    resume_or_start,
)
from arrowpack.storage.footer import with_job
from arrowpack.storage.manifest import PART, Manifest, PartRecord
from arrowpack.storage.packed_output import has_splits
from arrowpack.storage.target import TASKS, Target

_SAVE_INTERVAL_FACTOR = 20
"""Saves of the manifest are this many times as far apart as one save takes."""


@contextmanager
def open_folder(job: Job) -> Iterator[OutputFolder]:
    """Claim the job's folder, and find the parts that an earlier run left there.

    If bad input stops the job, the finished parts are kept for the next run.
    """
    path = job.destination
    new_manifest = Manifest(job.settings, list(job.inputs.recorded))
    if path.scheme or path.child(TASKS).exists():
        # A claim stops tasks, and a job in an object store. A job that is refused must not do so.
        find_earlier(path, new_manifest, job.overwrite)
    with claimed(path, inside=True) as claim:
        job.runner.claim = claim
        manifest = resume_or_start(path, new_manifest, job.overwrite)
        try:
            yield OutputFolder(job, claim, manifest, _intact_parts(path, manifest, job.runner))
        except (InvalidValueError, InvalidTypeError) as error:
            has_parts = any(map(PART.fullmatch, path.sizes()))
            if isinstance(error, UnusableOutputError) or not has_parts:
                discard(path, manifest)
                raise
            path.mark_unfinished()
            replace(manifest, report=None, failed=True).save(path)
            kept = " The finished parts are kept: after the fix, run the same command again."
            raise type(error)(*error.parts, kept) from None


@contextmanager
def open_splits(job: Job) -> Iterator[Target]:
    """Claim the folder that holds the two splits of a holdout. Yields a scratch folder."""
    parent = job.destination
    with claimed(parent, inside=True) as claim:
        make_room_for_splits(parent, job.overwrite)
        try:
            yield claim.scratch
        except ArrowpackError:
            if not has_splits(parent):  # nothing was kept
                parent.child(UNFINISHED).remove()
            raise
        parent.mark_finished()


class OutputFolder:
    """A claimed folder. Call `begin`, then `add` for each new part, then `commit`."""

    def __init__(
        self, job: Job, claim: Claim, manifest: Manifest, finished: dict[str, FinishedPart]
    ) -> None:
        self.scratch = claim.scratch
        self._job = job
        self._path = job.destination
        self._claim = claim
        self._manifest = manifest
        self._finished = finished
        self._columns: list[str] = []
        self._next_save = 0.0

    def finished_report(self) -> Report | None:
        """The report of an earlier run, if that run finished and all its parts are intact."""
        if self._finished.keys() != self._manifest.parts.keys():
            return None
        return self._manifest.report

    def begin(self, parts: Sequence[Part], packed_schema: pa.Schema) -> None:
        """Mark the folder as unfinished, and remove each part that the plan can't use."""
        manifest = self._manifest
        schema = stored_schema(with_job(packed_schema, self._job.settings))
        self._finished = self._reusable(parts, schema)
        self._columns = schema.names

        manifest.report = None
        self._path.mark_unfinished()
        remove_parts(self._path, manifest, keep=list(self._finished))
        manifest.inputs = list(self._job.inputs.recorded)
        manifest.origins = {part.name: part.origin for part in parts}
        manifest.failed = False
        self._save()

    def _reusable(self, parts: Sequence[Part], schema: pa.Schema) -> dict[str, FinishedPart]:
        """The parts of an earlier run that have the planned key, origin and schema."""
        earlier = self._manifest
        now = Manifest(self._job.settings, list(self._job.inputs.recorded))
        has_same_inputs = now.input_difference(earlier) is None
        reusable = {}
        for part in parts:
            found = self._finished.get(part.name)
            if found is None or found.key != part.key:
                continue
            if part.name in earlier.origins:
                has_same_origin = earlier.origins[part.name] == part.origin
            else:  # the manifest of a finished job lists no origins
                has_same_origin = has_same_inputs
            # A fix in one input file can change a column's type in all parts.
            if has_same_origin and schema.equals(found.schema):
                reusable[part.name] = found
        return reusable

    def has(self, part: Part) -> bool:
        return part.name in self._finished

    def add(self, part: FinishedPart) -> None:
        """Record a new part. If the manifest isn't saved now, the part's footer identifies it."""
        self._finished[part.record.name] = part
        if time.monotonic() >= self._next_save:
            self._save()

    def reports(self, parts: Sequence[Part]) -> list[Report]:
        return [self._finished[part.name].report for part in parts]

    def commit(self, report: Report, input_rows: list[tuple[str, int]]) -> None:
        """Mark the job as finished. From then on, readers accept the folder."""
        self._manifest.columns = self._columns
        self._manifest.input_rows = input_rows
        self._manifest.report = report
        self._save()
        self._path.mark_finished()

    def _save(self) -> None:
        started = time.monotonic()
        self._claim.require_held()
        self._manifest.parts = {name: part.record for name, part in self._finished.items()}
        self._manifest.save(self._path)
        self._next_save = started + _SAVE_INTERVAL_FACTOR * (time.monotonic() - started)


def _intact_parts(folder: Target, manifest: Manifest, runner: Runner) -> dict[str, FinishedPart]:
    """The complete parts in the folder, without those that differ from the manifest's record."""
    tasks = [
        Task(partial(_check_part, folder.child(name), size), size)
        for name, size in folder.sizes().items()
        if PART.fullmatch(name)
    ]
    return {
        part.record.name: part
        for part in runner.run("Checking", tasks)
        if part is not None and _agrees_with(manifest, part.record)
    }


def _agrees_with(manifest: Manifest, found: PartRecord) -> bool:
    listed = manifest.parts.get(found.name)
    if listed is None:  # the part was finished after the manifest was last saved
        return True
    return (listed.size, listed.sha256, listed.packs) == (found.size, found.sha256, found.packs)


def _check_part(path: Target, size: int, tick: Tick) -> FinishedPart | None:
    tick(size, 0)
    return read_part(path)
