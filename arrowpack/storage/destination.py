"""Where a job may write, and what it may replace there."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from arrowpack.errors import (
    Arg,
    ArrowpackError,
    ExistsError,
    FileError,
    InvalidValueError,
    NewerFormatError,
    first_few,
)
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import MANIFEST, PART, Manifest
from arrowpack.storage.sources import Location, Source
from arrowpack.util.atomic import partial_files, writing

_LOCK, _SCRATCH = ".arrowpack.lock", ".arrowpack.scratch"
_held: set[int | None] = set()


def _forget_locks() -> None:
    """A forked worker would otherwise keep the lock after the job is killed."""
    with suppress(OSError), open(os.devnull, "rb") as nothing:  # noqa: PTH123
        for descriptor in filter(None, _held):
            os.dup2(nothing.fileno(), descriptor)  # which closes it, but keeps its number taken
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)


def is_one_file(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def local_path(location: Location) -> Path:
    if re.match(r"(?!file:)[\w+.-]+://", str(location)):
        raise InvalidValueError(
            f"{location} isn't on a local or mounted file system. Output needs one, for its locks "
            "and atomic renames: write there, and copy the result."
        )
    return Path(Source.parse(location).path)


def require_apart(sources: Sequence[Source], destination: Path) -> None:
    written = destination if is_one_file(destination) else destination / "part-00000.parquet"
    for source in sources:
        if source.covers(written):
            raise InvalidValueError(
                f"The destination {destination} is inside the source {source}, so the output would "
                "be read as input. Choose a destination outside it."
            )
        if not source.scheme and Path(source.path).resolve().is_relative_to(destination.resolve()):
            raise InvalidValueError(
                f"The source {source} is inside the destination {destination}. Choose a "
                "destination of its own."
            )


@contextmanager
def locked(destination: Path, inside: bool) -> Iterator[Path]:
    """Lock the destination, and yield an empty scratch folder on the same disk.

    Both are `inside` a destination that is written part by part, and otherwise beside it.
    The lock is the operating system's where it has one, so a killed job leaves none behind.
    """
    folder, prefix = (destination, "") if inside else (destination.parent, f".{destination.name}")
    if destination.exists() and destination.is_dir() == is_one_file(destination):
        found, wanted = ("a folder", "a file") if destination.is_dir() else ("a file", "a folder")
        raise ExistsError(f"{destination} is {found}, but this job writes {wanted}.")
    made, scratch = not folder.exists(), folder / (prefix + _SCRATCH)
    lock = FileLock(folder / (prefix + _LOCK))
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            remedy = "Wait for it, or stop it first."
            if isinstance(lock, SoftFileLock):  # this file system has no flock
                remedy += f" If that job was killed, delete {lock.lock_file}."
            raise FileError(f"Another job is writing to {destination}. {remedy}") from None
    held = lock._context.lock_file_fd
    _held.add(held)

    def clean_up() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        for path, name in partial_files(folder):
            ours = PART.fullmatch(name) or name == MANIFEST if inside else name == destination.name
            if ours:
                path.unlink(missing_ok=True)

    try:
        with writing(destination):
            clean_up()
            scratch.mkdir()
        yield scratch
    finally:
        with suppress(OSError):
            clean_up()
            Path(lock.lock_file).unlink()
        _held.discard(held)
        lock.release()
        if made:
            with suppress(OSError):
                folder.rmdir()  # only if nothing was written


def splits_files(destination: Path) -> bool:
    """As the job that is already there does, if there is one."""
    with suppress(ArrowpackError):
        if not is_one_file(destination) and (earlier := Manifest.load(Source.parse(destination))):
            return earlier.settings.splits_files
    return True


def resume_or_start(folder: Path, job: Manifest, overwrite: bool) -> Manifest:
    """Return the folder's manifest if it is for this same job. Otherwise start `job` there."""
    try:
        earlier = Manifest.load(Source.parse(folder))
    except InvalidValueError as error:
        if not overwrite or isinstance(error, NewerFormatError):
            raise
        earlier = None
    ours = {MANIFEST, _LOCK, _SCRATCH, *(path.name for path in _own_parts(folder, earlier))}
    others = sorted(path.name for path in folder.iterdir() if path.name not in ours)
    # Even with overwrite: readers would read another Parquet file as a part of the output.
    if foreign := [name for name in others if not overwrite or name.endswith(".parquet")]:
        raise ExistsError(
            f"{folder} holds files that arrowpack didn't write: {first_few(foreign)}. Move them, "
            "or choose an empty folder."
        )
    if earlier is None or overwrite or _is_replaced(earlier, job, folder):
        discard(folder, earlier)
        job.save(folder)
        return job
    return earlier


def _is_replaced(earlier: Manifest, job: Manifest, folder: Path) -> bool:
    """Whether `job` starts again. An unfinished job resumes even if some inputs have changed."""
    options, inputs = job.settings.difference(earlier.settings), job.input_difference(earlier)
    shares_input = {one.path for one in job.inputs} & {one.path for one in earlier.inputs}
    if earlier.failed and (options or not shares_input):
        return True  # the remedy for bad input may be another option
    if difference := options or (inputs if earlier.report or not shares_input else None):
        raise another_job(folder, difference)
    return False


def another_job(destination: Path, difference: str) -> ExistsError:
    return ExistsError(
        f"{destination} holds the output of another job: {difference}. Pass ",
        Arg("overwrite", True),
        " to replace it, or choose another destination.",
    )


def discard(folder: Path, manifest: Manifest | None) -> None:
    """Remove what arrowpack wrote. The remaining files never look like a finished job."""
    if manifest is not None and manifest.report is not None:
        replace(manifest, report=None).save(folder)
    remove_parts(folder, manifest, keep=())
    (folder / MANIFEST).unlink(missing_ok=True)


def remove_parts(folder: Path, manifest: Manifest | None, keep: Sequence[str]) -> None:
    kept = set(keep)
    for path in _own_parts(folder, manifest):
        if path.name not in kept:
            path.unlink()


def _own_parts(folder: Path, manifest: Manifest | None) -> list[Path]:
    """A part may have been finished after the manifest was last saved; its footer shows that."""
    if not (folder / MANIFEST).exists():
        return []
    listed = manifest.parts if manifest else {}
    return [
        path
        for path in folder.iterdir()
        if PART.fullmatch(path.name) and (path.name in listed or read_footer(path))
    ]
