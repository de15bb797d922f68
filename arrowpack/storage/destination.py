"""Where a job may write, and what it may replace there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow.fs as pafs

from arrowpack.errors import (
    NO_SHUFFLE,
    Arg,
    ArrowpackError,
    ExistsError,
    FileError,
    InvalidValueError,
    NewerFormatError,
    first_few,
)
from arrowpack.report import Report
from arrowpack.sources import TABLES, format_of
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.listing import Source
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import PART, Manifest
from arrowpack.storage.settings import SPLITS, TRAIN, VALIDATION, Settings
from arrowpack.storage.target import MANIFEST, TICKETS, Target


def require_usable(sources: Sequence[Source], destination: Target) -> None:
    """Refuse a destination that overlaps a source, or is a file or folder of the wrong kind."""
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
    if _has_manifest(destination.parent) and not destination.exists():
        raise InvalidValueError(
            f"The destination {destination} is inside the output of a job, where readers would "
            f"not find it. Choose a destination beside {destination.parent}."
        )
    is_folder = destination.file_type() == pafs.FileType.Directory
    wants_folder = not destination.is_one_file
    if is_folder != wants_folder and destination.exists():
        found = "a folder" if is_folder else "a file"
        wanted = "a folder" if wants_folder else "a file"
        raise ExistsError(
            f"{destination} is {found}, but this job writes {wanted}. Choose another destination. "
            "One that ends in .parquet is a file, and any other is a folder."
        )


def _has_manifest(folder: Source) -> bool:
    try:
        return folder.child(MANIFEST).exists()
    except FileError:  # the user may have no right to look there
        return False


def earlier_job(destination: Target) -> Manifest | None:
    """The job at the destination. Of one file, only the settings are known."""
    with suppress(ArrowpackError):
        if destination.is_one_file:
            footer = read_footer(destination)
            return None if footer is None else Manifest(footer.settings, [])
        return Manifest.load(destination) or Manifest.load(destination.child(TRAIN))
    return None


def resume_or_start(folder: Target, job: Manifest, overwrite: bool) -> Manifest:
    """Return the folder's manifest if it is for this same job. Otherwise start `job` there."""
    earlier, resumes = find_earlier(folder, job, overwrite)
    if earlier is not None and resumes:
        _take_from_tasks(folder, earlier)
        return earlier
    discard(folder, earlier)
    folder.mark_unfinished()
    job.save(folder)
    folder.child(TICKETS).remove()  # of a task that started at the same moment
    return job


def _take_from_tasks(folder: Target, manifest: Manifest) -> None:
    """If tasks share the job, make it the job of one process. Tasks that still run then stop."""
    if manifest.tasks is not None:
        manifest.tasks = None
        manifest.save(folder)
        folder.child(TICKETS).remove()


def find_earlier(folder: Target, job: Manifest, overwrite: bool) -> tuple[Manifest | None, bool]:
    """The folder's manifest, and whether `job` resumes it. Raises if `job` can't write there."""
    earlier = _load(folder, overwrite)
    refuse_foreign_files(folder, _other_names(folder, earlier), overwrite)
    if earlier is None or overwrite or _replaces_failed_job(job, earlier):
        return earlier, False
    _require_same_job(folder, job, earlier)
    return earlier, True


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
        raise _other_inputs(path, "its inputs were different, or have changed")
    return earlier.report


def make_room_for_splits(folder: Target, overwrite: bool) -> None:
    """Prepare the folder that holds the two splits of a holdout."""
    earlier = _load(folder, overwrite)
    if earlier is not None and not (overwrite or earlier.failed):
        raise another_job(folder, "it had no holdout")
    refuse_foreign_files(folder, _other_names(folder, earlier) - set(SPLITS), overwrite)
    if earlier is not None or folder.child(MANIFEST).exists():
        discard(folder, earlier)
    if overwrite or not all(is_finished(folder.child(name)) for name in SPLITS):
        folder.mark_unfinished()
    if overwrite:
        # Now, so that a new training set never stands beside an old validation set.
        validation = folder.child(VALIDATION)
        discard(validation, _load(validation, overwrite))


def is_finished(folder: Source) -> bool:
    manifest = Manifest.read(folder)
    return manifest is not None and manifest.report is not None


def _load(folder: Target, overwrite: bool) -> Manifest | None:
    """The folder's manifest. With `overwrite`, a damaged manifest counts as none."""
    try:
        return Manifest.load(folder)
    except InvalidValueError as error:
        if not overwrite or isinstance(error, NewerFormatError):
            raise
        return None


def _other_names(folder: Target, manifest: Manifest | None) -> set[str]:
    return folder.sizes().keys() - set(_written_parts(folder, manifest))


def refuse_foreign_files(folder: Target, names: Iterable[str], overwrite: bool = False) -> None:
    """Refuse what may be other data. `names` are what the folder holds besides the job's parts.

    A README, a log or a hidden file stops nothing.
    """
    others = sorted(
        name for name in names if name != UNFINISHED and not name.startswith((".", "_"))
    )
    if any(name in SPLITS and holds_job(folder.child(name)) for name in others):
        raise ExistsError(
            f"{folder} holds the output of a job with ",
            Arg("holdout"),
            ". Remove it, or choose another destination.",
        )
    # Even with overwrite: readers would read another Parquet file as a part of the output.
    foreign = [name for name in others if name.endswith(".parquet")]
    if not overwrite:
        foreign = [name for name in others if name in foreign or _may_be_data(folder.child(name))]
    if foreign:
        raise ExistsError(
            f"{folder} holds files that arrowpack didn't write: {first_few(foreign)}. Move them, "
            "or choose an empty folder."
        )


def _may_be_data(path: Target) -> bool:
    """Whether this is a file of rows, or a folder that has one. A `.json` may be a report."""
    if path.file_type() == pafs.FileType.Directory:
        return any(_may_be_data(path.child(name)) for name in path.sizes())
    return format_of(path.name, TABLES) is not None and not path.name.endswith(".json")


def holds_job(folder: Source) -> bool:
    """Whether a job has written this folder, or has begun to."""
    return folder.child(MANIFEST).exists() or folder.child(TICKETS).exists()


def _replaces_failed_job(job: Manifest, earlier: Manifest) -> bool:
    """Whether another job follows one that bad input stopped. The fix may be another option."""
    if not earlier.failed:
        return False
    has_other_settings = job.settings.difference(earlier.settings) is not None
    return has_other_settings or not _share_an_input(job, earlier)


def _require_same_job(folder: Target, job: Manifest, earlier: Manifest) -> None:
    """Refuse other settings or inputs. An unfinished job resumes if only some inputs differ."""
    _require_same_settings(folder, job.settings, earlier.settings)
    difference = job.input_difference(earlier)
    is_finished = earlier.report is not None
    if difference and (is_finished or not _share_an_input(job, earlier)):
        raise _other_inputs(folder, difference)


def _share_an_input(job: Manifest, earlier: Manifest) -> bool:
    """Whether an input is unchanged. An equal name alone may be that of another corpus."""
    return not set(job.inputs).isdisjoint(earlier.inputs)


def _require_same_settings(destination: Target, now: Settings, earlier: Settings) -> None:
    if (difference := now.difference(earlier)) is None:
        return
    seed = earlier.options.seed
    with_earlier_seed = replace(now, options=replace(now.options, seed=seed))
    if with_earlier_seed.difference(earlier):
        raise another_job(destination, difference)
    raise ExistsError(
        f"{destination} holds the output of this job in another order: {difference}. Pass ",
        NO_SHUFFLE if seed is None else Arg("seed", seed),
        " to keep that order and the finished work. Or pass ",
        Arg("overwrite", True),
        " to start again.",
    )


def _other_inputs(destination: Target, difference: str) -> ExistsError:
    kind = "file" if destination.is_one_file else "folder"
    return ExistsError(
        *another_job(destination, difference).parts,
        f" To add data, pack only the new files into a new {kind} beside this one. Every reader "
        "takes both, as a list or by their parent folder.",
    )


def another_job(destination: Target, difference: str) -> ExistsError:
    return ExistsError(
        f"{destination} holds the output of another job: {difference}. Pass ",
        Arg("overwrite", True),
        " to replace it, or choose another destination.",
    )


def discard(folder: Target, manifest: Manifest | None) -> None:
    """Remove what arrowpack wrote. The remaining files never look like a finished job."""
    if manifest is not None:
        _take_from_tasks(folder, manifest)
    if manifest is not None and manifest.report is not None:
        folder.mark_unfinished()
        replace(manifest, report=None).save(folder)
    remove_parts(folder, manifest, keep=())
    folder.child(MANIFEST).remove()
    folder.child(UNFINISHED).remove()


def remove_parts(folder: Target, manifest: Manifest | None, keep: Sequence[str]) -> None:
    for name in _written_parts(folder, manifest, keep):
        folder.child(name).remove()


def _written_parts(folder: Target, manifest: Manifest | None, but: Sequence[str] = ()) -> list[str]:
    """The names of the parts that arrowpack wrote in the folder.

    A part may have been finished after the manifest was last saved. Its footer then identifies it.
    """
    names = folder.sizes()
    if manifest is None and MANIFEST not in names:
        return []
    listed = {*manifest.parts, *manifest.origins} if manifest else set()
    return [
        name
        for name in sorted(names.keys() - but)
        if PART.fullmatch(name) and (name in listed or read_footer(folder.child(name)))
    ]
