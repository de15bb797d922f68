"""A folder that several tasks write at once. `storage/tasks.py` has the rules that they follow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack.parts import FinishedPart, Part, read_part
from arrowpack.report import Report
from arrowpack.storage.destination import is_finished
from arrowpack.storage.manifest import PART, Manifest
from arrowpack.storage.tasks import TaskFiles, ending_when, tidy
from arrowpack.util.threads import map_in_order


class SharedFolder:
    """One task's view of the folder. While `joined`, it may `add` its parts, and then `commit`."""

    def __init__(self, job: Job, tasks: int, parts: Sequence[Part], schema: pa.Schema) -> None:
        self._path = job.destination
        self._runner = job.runner
        self._parts = parts
        self._manifest = Manifest(
            job.settings,
            list(job.inputs.recorded),
            origins={part.name: part.origin for part in parts},
            columns=schema.names,
            tasks=tasks,
        )
        self._files = TaskFiles(self._path, self._manifest)
        self._finished: dict[str, FinishedPart] = {}

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Work as a task of the job. The block ends early if another task finishes the job."""
        with ending_when(self._is_finished):
            self._files.join()
        self._runner.claim = self._files.claim
        try:
            with ending_when(self._is_finished):
                yield
        except (InvalidValueError, InvalidTypeError):
            if not any(map(PART.fullmatch, self._path.sizes())):
                self._files.withdraw()  # the fix may be another option
            raise
        finally:
            self._runner.claim = None
        if self._files.finished_job() is not None:
            tidy(self._path)

    def _is_finished(self) -> bool:
        return is_finished(self._path)

    def to_make(self, parts: Sequence[Part]) -> list[Part]:
        """Those of the parts that no run has made. A task never changes a finished folder."""
        return [] if self._is_finished() else self._missing(parts)

    def add(self, part: FinishedPart) -> None:
        self._finished[part.record.name] = part
        self._files.add_receipt(part.record)

    def can_commit(self) -> bool:
        """Whether all parts of the job are there, and no other task has committed them."""
        has_all_names = self._path.sizes().keys() >= self._manifest.origins.keys()
        if not has_all_names or self._is_finished():
            return False
        if damaged := self._missing(self._parts):
            raise InvalidValueError(
                f"{self._path.child(damaged[0].name)} is damaged, or belongs to another job. "
                "Remove it, and run its task again."
            )
        return True

    def commit(self, report: Report, input_rows: list[tuple[str, int]]) -> None:
        """Write the finished manifest. Two tasks that do so at once write the same bytes."""
        parts = {name: part.record for name, part in self._finished.items()}
        finished = replace(self._manifest, parts=parts, report=report, input_rows=input_rows)
        self._files.claim.require_held()
        finished.save(self._path)

    def reports(self, parts: Sequence[Part]) -> list[Report]:
        """The reports of finished parts. In a finished folder, the parts must be as it lists."""
        damaged = self._missing(parts)
        if not damaged and (job := self._files.finished_job()) is not None:
            listed = job.parts.get
            damaged = [p for p in parts if self._finished[p.name].record != listed(p.name)]
        if damaged:
            raise InvalidValueError(
                f"{self._path.child(damaged[0].name)} is missing, or has changed since it was "
                "written. To make it again, run the command without ",
                Arg("task"),
                ".",
            )
        return [self._finished[part.name].report for part in parts]

    def _missing(self, parts: Sequence[Part]) -> list[Part]:
        """Look in the folder for the parts that this run doesn't know yet."""

        def read(part: Part) -> FinishedPart | None:
            return read_part(self._path.child(part.name), self._files.receipt(part.name))

        names = self._path.sizes().keys() - self._finished.keys()
        present = [part for part in parts if part.name in names]
        for part, found in zip(present, map_in_order(read, present), strict=True):
            if found is not None and found.key == part.key:
                self._finished[part.name] = found
        return [part for part in parts if part.name not in self._finished]
