"""How the tasks of one job share a folder, with no lock between them.

    .arrowpack.tasks/
      JOB/_arrowpack.json      the job, unfinished. JOB is a digest, so all its tasks write the same
      JOB/part-00000.json      a receipt with the part's checksum, so no other task reads the part
      tickets/JOB.TOKEN        one for each run of a task

Three rules make any order of events safe, on a disk and in an object store:

1. A task writes its ticket, and then looks at the other tickets. So of two jobs that start
   together, at least one sees the other, and withdraws.
2. A task writes its parts, and then lists the folder. So at least one task sees all parts.
3. Outside this folder, a task writes only what the finished job holds: parts, and the finished
   manifest. So a second write changes no byte. `UNFINISHED` is the exception: see `mark_until`.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

import msgspec
import pyarrow as pa

from arrowpack.errors import Arg, ExistsError, FileError
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.listing import Source
from arrowpack.storage.claim import Claim, remove_partial_files, scratch_root
from arrowpack.storage.destination import is_finished, refuse_foreign_files
from arrowpack.storage.manifest import Manifest, PartRecord, digest, digest_of_inputs, jobs_of_tasks
from arrowpack.storage.settings import SPLITS
from arrowpack.storage.target import MANIFEST, TASKS, TICKETS, Target
from arrowpack.util.fingerprint import version


class TaskFiles:
    """The files by which one run of a task works with the other tasks of `job`."""

    def __init__(self, folder: Target, job: Manifest) -> None:
        self._folder = folder
        self._job = job
        self._name = _name_of(job)
        self._notes = folder.child(TASKS).child(self._name)
        self._ticket = folder.child(TICKETS).child(f"{self._name}.{secrets.token_hex(8)}")
        # A run that fails may remove its marker to stop its workers, but its ticket must stay.
        marker = self._ticket.parent.child(f".{self._ticket.name}")
        self.claim = Claim(marker, self._notes, is_locked=False)

    def join(self) -> None:
        """Become a task of the folder's job, unless that is finished. Another job is refused."""
        if self.finished_job() is not None:
            return
        self._notes.make_folder()
        if not self._notes.child(MANIFEST).exists():
            self._job.save(self._notes)
        self._ticket.parent.make_folder()
        for file in (self.claim.marker, self._ticket):
            with file.create(durable=False):
                pass
        try:
            self.finished_job()
        except ExistsError:
            self.withdraw()
            raise
        mark_until(self._folder, lambda: is_finished(self._folder))

    def withdraw(self) -> None:
        """Give up the ticket. A folder with no tickets and no parts is free for another job."""
        self._ticket.remove()

    def finished_job(self) -> Manifest | None:
        """The folder's manifest, if the job is finished. Raises if the folder has another job."""
        folder = self._folder
        names = folder.sizes()  # first, so that the job of each listed part is found below
        earlier = Manifest.load(folder)
        if self._job.settings.split is not None:
            _require_no_plain_job(folder.parent)
        if earlier is None:
            refuse_foreign_files(folder, names)
            return None
        if earlier.report is not None:
            self._require_same(earlier)
        elif earlier.tasks is None:
            self._require_same(earlier)
            raise _refusal(folder, "it runs, or last ran, as one process")
        else:
            for name, other in jobs_of_tasks(folder).items():
                if name != self._name:
                    self._require_same(other)
                    raise _refusal(folder, _difference_of_tasks(self._job, other))
        refuse_foreign_files(folder, names.keys() - self._job.origins.keys())
        return None if earlier.report is None else earlier

    def _require_same(self, earlier: Manifest) -> None:
        job = self._job
        if difference := job.settings.difference(earlier.settings) or job.input_difference(earlier):
            raise _refusal(self._folder, difference)

    def add_receipt(self, record: PartRecord) -> None:
        with self._notes.child(_receipt_name(record.name)).create(durable=False) as file:
            file.write(msgspec.json.encode(record))

    def receipt(self, part: str) -> PartRecord | None:
        """None if the part's task was stopped before it wrote one."""
        with suppress(OSError, ValueError), self._notes.child(_receipt_name(part)).open() as file:
            return msgspec.json.decode(file.read(), type=PartRecord)
        return None


def _name_of(job: Manifest) -> str:
    """A digest of all that decides the bytes of the parts, and which task makes which."""
    inputs = digest_of_inputs(job.inputs)
    return digest(job.settings.to_json(), inputs, job.origins, job.tasks, version(), pa.__version__)


def _receipt_name(part: str) -> str:
    return part.removesuffix(".parquet") + ".json"


def _difference_of_tasks(job: Manifest, earlier: Manifest) -> str:
    """How two jobs differ that have the same settings and inputs."""
    if job.tasks != earlier.tasks:
        return f"it has {earlier.tasks} tasks, not {job.tasks}"
    return "its tasks have another version of arrowpack or pyarrow, or another tokenizer name"


def _refusal(folder: Target, difference: str) -> ExistsError:
    return ExistsError(
        f"{folder} holds the output of another job: {difference}. To start again, remove the "
        "folder, or choose another destination. To finish that job in one process, even after a "
        "fix to an input, run its command without ",
        Arg("task"),
        ".",
    )


def _require_no_plain_job(parent: Target) -> None:
    if Manifest.load(parent) is not None:
        raise _refusal(parent, "it had no holdout")


def mark_until(folder: Target, is_done: Callable[[], bool]) -> None:
    """Mark the folder as unfinished, unless it is done.

    Other tasks may do the whole job between the look and the write. So a second look follows.
    """
    if folder.child(UNFINISHED).exists() or is_done():
        return
    folder.mark_unfinished()
    if is_done():
        folder.mark_finished()


def tidy(folder: Target) -> None:
    """Remove what tasks left in a finished folder. One that still runs then stops, with success."""
    folder.mark_finished()
    if not folder.scheme:
        with suppress(OSError):
            remove_partial_files(folder, inside=True)


@contextmanager
def sharing_splits(parent: Target) -> Iterator[Target]:
    """Join the folder that holds the splits of a holdout. Yields a scratch folder for this run."""

    def is_done() -> bool:
        return all(is_finished(parent.child(name)) for name in SPLITS)

    _require_no_plain_job(parent)
    refuse_foreign_files(parent, parent.sizes().keys() - set(SPLITS))
    root = parent.child(TASKS) if parent.scratch is None else scratch_root(parent, parent.scratch)
    scratch = root.child(secrets.token_hex(8))
    with ending_when(is_done):
        mark_until(parent, is_done)
        if not is_done():
            scratch.make_folder()
    try:
        yield scratch
    finally:
        with suppress(OSError):
            scratch.remove()
    if is_done():
        tidy(parent)
        with suppress(OSError):
            root.remove()


@contextmanager
def ending_when(is_done: Callable[[], bool]) -> Iterator[None]:
    """Ignore a failed read or write if another task has finished the job, and removed the files."""
    try:
        yield
    except FileError as error:
        if isinstance(error, ExistsError) or not is_done():
            raise


def _missing_tasks(folder: Source) -> list[int] | None:
    """The tasks whose parts aren't all there, in either split of a holdout.

    None if no tasks share a job in the folder.
    """
    job = Manifest.load(folder)
    jobs = [(folder, job)]
    if job is None or job.settings.split is not None:
        parent = folder if job is None else folder.parent
        jobs = [(split, Manifest.load(split)) for split in map(parent.child, SPLITS)]
    tasks = next((job.tasks for _, job in jobs if job is not None and job.tasks), None)
    if tasks is None:
        return None
    missing = set[int]()
    for place, job in jobs:
        if job is None:  # no task has got to this split
            return list(range(tasks))
        present = place.sizes()
        parts = enumerate(sorted(job.origins))
        missing |= {number % tasks for number, name in parts if name not in present}
    return sorted(missing)


def what_is_missing(folder: Source) -> str | None:
    """What the user must do to finish the job of the folder's tasks, if it has any."""
    missing = _missing_tasks(folder)
    if missing is None:
        return None
    if not missing:
        return "All parts are there. If no task is running, run any one again to finish it."
    return f"These tasks are still running, or must be run: {as_ranges(missing)}"


def as_ranges(numbers: Iterable[int]) -> str:
    """Ascending numbers, as `sbatch --array` takes them.

    >>> as_ranges([0, 2, 3, 4, 9])
    '0,2-4,9'
    """
    ranges = []
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *others = (number for _, number in run)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    return ",".join(ranges)
