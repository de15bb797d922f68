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
            stack.enter_context(_locked(Path(destination.path), Path(folder.path or "/"), prefix))
        run_folder = stack.enter_context(_folder_for_run(folder.child(prefix + SCRATCH)))
        scratch = run_folder
        if destination.scratch is not None:
            name = f"{SCRATCH}-{digest(str(destination))}"
            scratch = stack.enter_context(_folder_for_run(destination.scratch.child(name)))
        marker = run_folder.child("running")
        with marker.create(durable=False):
            pass
        yield Claim(marker, scratch)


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
def _locked(destination: Path, folder: Path, prefix: str) -> Iterator[None]:
    """Hold a lock file in `folder`, and remove the destination's half-written files.

    The lock is the operating system's where it has one, so a killed job leaves no lock behind.
    """
    is_new_folder = not folder.exists()
    lock = FileLock(folder / (prefix + LOCK))
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            remedy = "Wait for it, or stop it first."
            if isinstance(lock, SoftFileLock):  # this file system has no flock
                remedy += f" If that job was killed, delete {lock.lock_file}."
            raise FileError(f"Another job is writing to {destination}. {remedy}") from None

    def remove_partial_files() -> None:
        for path, name in partial_files(folder):
            if prefix:  # the folder is the destination's parent, which other jobs may use too
                is_ours = name == destination.name
            else:
                is_ours = bool(PART.fullmatch(name)) or name in (MANIFEST, UNFINISHED)
            if is_ours:
                path.unlink(missing_ok=True)

    try:
        with writing(destination):
            remove_partial_files()
        yield
    finally:
        with suppress(OSError):
            remove_partial_files()
            Path(lock.lock_file).unlink()
        lock.release()
        if is_new_folder:
            with suppress(OSError):
                folder.rmdir()  # only if nothing was written
