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

LOCK, SCRATCH = ".arrowpack.lock", ".arrowpack.scratch"
_SECONDS_BETWEEN_REQUESTS = 2


@dataclass(frozen=True)
class Claim:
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
        """`require_held`, for calling often."""
        pause, next_check = _SECONDS_BETWEEN_REQUESTS * bool(self.marker.scheme), 0.0

        def check() -> None:
            nonlocal next_check
            if time.monotonic() >= next_check:
                self.require_held()
                next_check = time.monotonic() + pause

        return check


@contextmanager
def claimed(destination: Target, inside: bool) -> Iterator[Claim]:
    """The claim's files are `inside` a destination that is written part by part, else beside it."""
    folder, prefix = (destination, "") if inside else (destination.parent, f".{destination.name}")
    with ExitStack() as stack:
        if not destination.scheme:
            stack.enter_context(_locked(Path(destination.path), Path(folder.path or "/"), prefix))
        scratch = own = stack.enter_context(_own_folder(folder.child(prefix + SCRATCH)))
        if destination.scratch is not None:
            name = f"{SCRATCH}-{digest(str(destination))}"
            scratch = stack.enter_context(_own_folder(destination.scratch.child(name)))
        with own.child("running").create(durable=False):
            pass
        yield Claim(own.child("running"), scratch)


@contextmanager
def _own_folder(shared: Target) -> Iterator[Target]:
    """It has a new name, so that a job that is still stopping can't write into it."""
    own = shared.child(secrets.token_hex(4))
    shared.remove()
    try:
        own.make_folder()
        yield own
    finally:
        with suppress(OSError):
            own.remove()
            if not shared.sizes():
                shared.remove()


@contextmanager
def _locked(destination: Path, folder: Path, prefix: str) -> Iterator[None]:
    """The lock is the operating system's where it has one, so a killed job leaves none behind."""
    made, lock = not folder.exists(), FileLock(folder / (prefix + LOCK))
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            remedy = "Wait for it, or stop it first."
            if isinstance(lock, SoftFileLock):  # this file system has no flock
                remedy += f" If that job was killed, delete {lock.lock_file}."
            raise FileError(f"Another job is writing to {destination}. {remedy}") from None

    def clean_up() -> None:
        for path, name in partial_files(folder):
            is_in_folder = PART.fullmatch(name) or name in (MANIFEST, UNFINISHED)
            if name == destination.name if prefix else is_in_folder:
                path.unlink(missing_ok=True)

    try:
        with writing(destination):
            clean_up()
        yield
    finally:
        with suppress(OSError):
            clean_up()
            Path(lock.lock_file).unlink()
        lock.release()
        if made:
            with suppress(OSError):
                folder.rmdir()  # only if nothing was written
