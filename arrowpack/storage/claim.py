"""Making sure that one job at a time writes to a destination.

On a disk, the first job holds a lock, and a second is refused. An object store has no locks. There
the second job removes the first job's marker file, and the first stops when it sees that.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from arrowpack.errors import FileError
from arrowpack.sources.folders import UNFINISHED
from arrowpack.storage.manifest import PART, digest
from arrowpack.storage.target import MANIFEST, Target
from arrowpack.util.atomic import partial_files, writing

LOCK = ".arrowpack.lock"
SCRATCH = ".arrowpack.scratch"
_SECONDS_BETWEEN_REQUESTS = 2


@dataclass(frozen=True)
class Claim:
    """A job's right to write to its destination."""

    marker: Target
    """A file at the destination. The job's tasks stop when it is gone."""
    scratch: Target
    """An empty folder for this job's temporary files."""
    is_locked: bool
    """Whether a lock keeps other jobs out. If not, the job's own threads watch the marker too."""

    def require_held(self) -> None:
        if not self.marker.exists():
            raise FileError(
                f"{self.marker} isn't there: the job has stopped, another job has taken over its "
                "destination, or this worker doesn't see its destination."
            )

    def watcher(self) -> Callable[[], None]:
        """A `require_held` that can be called often, because it rarely asks an object store."""
        pause = _SECONDS_BETWEEN_REQUESTS if self.marker.scheme else 0
        next_check = 0.0

        def check() -> None:
            nonlocal next_check
            if time.monotonic() >= next_check:
                self.require_held()
                next_check = time.monotonic() + pause

        return check


@contextmanager
def claimed(destination: Target, inside: bool) -> Iterator[Claim]:
    """Claim the destination until the block ends.

    The claim's files are `inside` a destination that is written part by part. Otherwise they are
    beside it, and their names start with the destination's name.
    """
    if inside:
        folder = destination
        prefix = ""
    else:
        folder = destination.parent
        prefix = f".{destination.name}"
    with ExitStack() as stack:
        if not destination.scheme:
            stack.enter_context(_locked(destination, folder.child(prefix + LOCK), inside))
        run_folder = stack.enter_context(_folder_for_run(folder.child(prefix + SCRATCH)))
        scratch = run_folder
        if destination.scratch is not None:
            root = scratch_root(destination, destination.scratch)
            scratch = stack.enter_context(_folder_for_run(root))
        marker = run_folder.child("running")
        with marker.create(durable=False):
            pass
        yield Claim(marker, scratch, is_locked=not destination.scheme)


def scratch_root(destination: Target, scratch: Target) -> Target:
    """The destination's own place in the user's folder for temporary files."""
    return scratch.child(f"{SCRATCH}-{digest(str(destination))}")


@contextmanager
def _folder_for_run(parent: Target) -> Iterator[Target]:
    """Empty `parent`, and make a temporary folder in it.

    The folder has a new name, so that a job that is still stopping can't write into it.
    """
    folder = parent.child(secrets.token_hex(4))
    parent.remove()
    try:
        folder.make_folder()
        yield folder
    finally:
        with suppress(OSError):
            folder.remove()
            if not parent.sizes():
                parent.remove()


@contextmanager
def _locked(destination: Target, lock_file: Target, inside: bool) -> Iterator[None]:
    """Hold the lock file, and remove the destination's half-written files.

    The lock is the operating system's where it has one, so a killed job leaves no lock behind.
    """
    folder = Path(lock_file.path).parent
    is_new_folder = not folder.exists()
    lock = FileLock(lock_file.path)
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            remedy = "Wait for it, or stop it first."
            if isinstance(lock, SoftFileLock):  # this file system has no flock
                remedy += f" If that job was killed, delete {lock.lock_file}."
            raise FileError(f"Another job is writing to {destination}. {remedy}") from None

    try:
        with writing(destination):
            remove_partial_files(destination, inside)
        yield
    finally:
        with suppress(OSError):
            remove_partial_files(destination, inside)
            Path(lock.lock_file).unlink()
        lock.release()
        if is_new_folder:
            with suppress(OSError):
                folder.rmdir()  # only if nothing was written


def remove_partial_files(destination: Target, inside: bool) -> None:
    """Remove the half-written files that a kill left in a local destination, or beside it."""
    path = Path(destination.path)
    for partial, name in partial_files(path if inside else path.parent):
        if inside:
            is_ours = bool(PART.fullmatch(name)) or name in (MANIFEST, UNFINISHED)
        else:  # other jobs may use the parent too
            is_ours = name == destination.name
        if is_ours:
            partial.unlink(missing_ok=True)
