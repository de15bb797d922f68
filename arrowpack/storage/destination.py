"""Where a job may write, and what it may replace there."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow.fs as pafs

from arrowpack.errors import (
    NO_SHUFFLE,
    Arg,
    ArrowpackError,
    ExistsError,
    InvalidValueError,
    NewerFormatError,
    first_few,
)
from arrowpack.report import Report
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.listing import Source
from arrowpack.storage.claim import LOCK, SCRATCH
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import PART, Manifest
from arrowpack.storage.settings import SPLITS, Settings
from arrowpack.storage.target import MANIFEST, Target


def require_usable(sources: Sequence[Source], destination: Target) -> None:
    """It is apart from the sources, and is not a file where a folder is wanted, or the reverse."""
    written = destination if destination.is_one_file else destination.child("part-00000.parquet")
    for source in sources:
        if source.covers(written):
            raise InvalidValueError(
                f"The destination {destination} is inside the source {source}, so the output would "
                "be read as input. Choose a destination outside it."
            )
        if source.is_inside(destination):
            raise InvalidValueError(
                f"The source {source} is inside the destination {destination}. Choose a "
                "destination of its own."
            )
    is_folder = destination.file_type() == pafs.FileType.Directory
    if is_folder == destination.is_one_file and destination.exists():
        found, wanted = ("a folder", "a file") if is_folder else ("a file", "a folder")
        raise ExistsError(
            f"{destination} is {found}, but this job writes {wanted}. Choose another destination. "
            "One that ends in .parquet is a file, and any other is a folder."
        )


def earlier_job(destination: Target) -> Manifest | None:
    """The job at the destination. Of one file, only the settings are known."""
    with suppress(ArrowpackError):
        if destination.is_one_file:
            return Manifest(footer.settings, []) if (footer := read_footer(destination)) else None
        return Manifest.load(destination) or Manifest.load(destination.child(SPLITS[0]))
    return None


def resume_or_start(folder: Target, job: Manifest, overwrite: bool) -> Manifest:
    """Return the folder's manifest if it is for this same job. Otherwise start `job` there."""
    earlier, resumes = find_earlier(folder, job, overwrite)
    if earlier is not None and resumes:
        return earlier
    discard(folder, earlier)
    folder.mark_unfinished()
    job.save(folder)
    return job


def find_earlier(folder: Target, job: Manifest, overwrite: bool) -> tuple[Manifest | None, bool]:
    """The folder's manifest, and whether `job` resumes it. It refuses what `job` can't replace."""
    earlier = _load(folder, overwrite)
    _refuse_others(folder, [MANIFEST, *_own_parts(folder, earlier)], overwrite)
    return earlier, not (earlier is None or overwrite or _is_replaced(earlier, job, folder))


def report_of_same_file(
    path: Target, settings: Settings, inputs: str, overwrite: bool
) -> Report | None:
    """The report in the file, if this same job wrote it. None if the job may write the file.

    `inputs` is the digest of the job's inputs. The file of another job is refused.
    """
    if not path.exists():
        return None
    earlier = read_footer(path)
    if earlier is None:
        raise ExistsError(
            f"{path} exists, and arrowpack didn't write it. Move it, or choose another name."
        )
    if overwrite:
        return None
    _require_same_settings(path, settings, earlier.settings)
    if earlier.inputs != inputs:
        raise another_job(path, "its inputs were different, or have changed")
    return earlier.report


def make_room_for_splits(folder: Target, overwrite: bool) -> None:
    earlier = _load(folder, overwrite)
    if earlier is not None and not (overwrite or earlier.failed):
        raise another_job(folder, "it had no holdout")
    _refuse_others(folder, [MANIFEST, *_own_parts(folder, earlier), *SPLITS], overwrite)
    if folder.child(MANIFEST).exists():
        discard(folder, earlier)
    if overwrite or not all(_is_finished(folder.child(name)) for name in SPLITS):
        folder.mark_unfinished()
    if overwrite:
        # Now, so that a new training set never stands beside an old validation set.
        validation = folder.child(SPLITS[1])
        discard(validation, _load(validation, overwrite))


def _is_finished(folder: Target) -> bool:
    manifest = _load(folder, overwrite=False)
    return manifest is not None and manifest.report is not None


def _load(folder: Target, overwrite: bool) -> Manifest | None:
    try:
        return Manifest.load(folder)
    except InvalidValueError as error:
        if not overwrite or isinstance(error, NewerFormatError):
            raise
        return None


def _refuse_others(folder: Target, ours: Sequence[str], overwrite: bool) -> None:
    others = sorted(folder.sizes().keys() - {LOCK, SCRATCH, UNFINISHED, *ours})
    if any(name in SPLITS and folder.child(name).child(MANIFEST).exists() for name in others):
        raise ExistsError(
            f"{folder} holds the output of a job with ",
            Arg("holdout"),
            ". Remove it, or choose another destination.",
        )
    # Even with overwrite: readers would read another Parquet file as a part of the output.
    if foreign := [name for name in others if not overwrite or name.endswith(".parquet")]:
        raise ExistsError(
            f"{folder} holds files that arrowpack didn't write: {first_few(foreign)}. Move them, "
            "or choose an empty folder."
        )


def _is_replaced(earlier: Manifest, job: Manifest, folder: Target) -> bool:
    """Whether `job` starts again. An unfinished job resumes even if some inputs have changed."""
    shares_input = {item.path for item in job.inputs} & {item.path for item in earlier.inputs}
    is_other = job.settings.difference(earlier.settings) or not shares_input
    if earlier.failed and is_other:
        return True  # the remedy for bad input may be another option
    _require_same_settings(folder, job.settings, earlier.settings)
    difference = job.input_difference(earlier)
    if difference and (earlier.report or not shares_input):
        raise another_job(folder, difference)
    return False


def _require_same_settings(destination: Target, now: Settings, earlier: Settings) -> None:
    if (difference := now.difference(earlier)) is None:
        return
    seed = earlier.options.seed
    if replace(now, options=replace(now.options, seed=seed)).difference(earlier):
        raise another_job(destination, difference)
    raise ExistsError(
        f"{destination} holds the output of this job in another order: {difference}. Pass ",
        NO_SHUFFLE if seed is None else Arg("seed", seed),
        " to keep that order and the finished work. Or pass ",
        Arg("overwrite", True),
        " to start again.",
    )


def another_job(destination: Target, difference: str) -> ExistsError:
    return ExistsError(
        f"{destination} holds the output of another job: {difference}. Pass ",
        Arg("overwrite", True),
        " to replace it, or choose another destination.",
    )


def discard(folder: Target, manifest: Manifest | None) -> None:
    """Remove what arrowpack wrote. The remaining files never look like a finished job."""
    if manifest is not None and manifest.report is not None:
        folder.mark_unfinished()
        replace(manifest, report=None).save(folder)
    remove_parts(folder, manifest, keep=())
    folder.child(MANIFEST).remove()
    folder.child(UNFINISHED).remove()


def remove_parts(folder: Target, manifest: Manifest | None, keep: Sequence[str]) -> None:
    for name in _own_parts(folder, manifest, keep):
        folder.child(name).remove()


def _own_parts(folder: Target, manifest: Manifest | None, but: Sequence[str] = ()) -> list[str]:
    """A part may have been finished after the manifest was last saved; its footer shows that."""
    if MANIFEST not in (names := folder.sizes()):
        return []
    listed = {*manifest.parts, *manifest.origins} if manifest else set()
    return [
        name
        for name in sorted(names.keys() - but)
        if PART.fullmatch(name) and (name in listed or read_footer(folder.child(name)))
    ]
