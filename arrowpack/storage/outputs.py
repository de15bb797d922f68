"""From the files, folders and globs that the user named to packed outputs, in a fixed order.

    packed/                   a parent folder
      week-1/                 a job's folder: one output
      week-2.parquet          a job's single file: one output
      saved/0.parquet         saved from `pack`: one output for each file
      README.md, job.log      ignored

Nothing that may hold rows is left out in silence, and no packs are given twice.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import PurePosixPath

import pyarrow.fs as pafs

from arrowpack.errors import FileError, InvalidValueError, MissingFileError, first_few
from arrowpack.sources import TABLES, format_of
from arrowpack.sources.folders import UNFINISHED, refuse_mixed_splits, refuse_tables
from arrowpack.sources.listing import Location, Source
from arrowpack.sources.locations import WILDCARD, Listing, matches
from arrowpack.sources.parquet import Parquet
from arrowpack.sources.selection import may_hold_rows
from arrowpack.storage.claim import SCRATCH
from arrowpack.storage.manifest import PART, checksum_of
from arrowpack.storage.packed_output import PackedOutput, unfinished
from arrowpack.storage.saved_packs import SavedPacks, is_packed
from arrowpack.storage.settings import SPLITS, TRAIN, VALIDATION
from arrowpack.storage.target import MANIFEST, TASKS
from arrowpack.util.threads import map_in_order, map_on_new_threads

Locations = Location | Iterable[Location]

_FILE_IN_PROGRESS = re.compile(rf"\.(.+\.parquet){re.escape(SCRATCH)}", re.IGNORECASE)
_SPARK_IN_PROGRESS = "_temporary"


def open_outputs(sources: Sequence[Source]) -> list[PackedOutput]:
    """`find_outputs` for a reader that takes nothing but packs."""
    if outputs := find_outputs(sources):
        return outputs
    raise _not_packed(sources[0])


def find_outputs(sources: Sequence[Source], all_splits: bool = False) -> list[PackedOutput]:
    """The packed outputs, in the order of `sources`, and by name within each source.

    The list is empty if the first source holds no packs in Parquet. A folder or glob that has
    validation data beside other data is refused, unless `all_splits` is set.
    """

    def outputs_in(source: Source) -> list[PackedOutput]:
        if outputs := _outputs_in(source, all_splits):
            return outputs
        raise _not_packed(source)

    outputs = _outputs_in(sources[0], all_splits)
    if not outputs:
        return []
    outputs.extend(chain.from_iterable(map_on_new_threads(outputs_in, sources[1:])))
    _refuse_repeats(outputs)
    # Spark writes files without rows, whose columns say nothing about the options.
    return [packed for packed in outputs if packed.report.packs or not packed.is_saved] or outputs


def require_one_dataset(outputs: Sequence[PackedOutput]) -> None:
    """Refuse a copy of an output, and validation data beside other data.

    `find_outputs` checks this within each source. A reader that joins its sources checks them all.
    """
    _refuse_copies(outputs)
    held_out = [packed for packed in outputs if packed.settings.split == VALIDATION]
    others = [packed for packed in outputs if packed.settings.split != VALIDATION]
    if held_out and others:
        raise InvalidValueError(
            f"{held_out[0].source} is validation data, which shouldn't be mixed with "
            f"{others[0].source}. Leave one of them out."
        )


def _outputs_in(source: Source, all_splits: bool) -> list[PackedOutput]:
    kind = source.file_type()
    if kind == pafs.FileType.File:
        output = _output_of_file(source)
        return [] if output is None else [output]
    if kind == pafs.FileType.Directory:
        if (output := PackedOutput.of_folder(source)) is not None:
            return [output]
        return _FolderWalk(source, source, None).outputs(all_splits)
    if not WILDCARD.search(source.path):
        raise MissingFileError(f"There is no file or folder {source}.")
    base, pattern = source.glob()
    return _FolderWalk(source, replace(source, path=base), pattern).outputs(all_splits)


def _output_of_file(file: Source) -> PackedOutput | None:
    if not _is_parquet(file):
        return None
    return PackedOutput.of_file(file) or SavedPacks.of_file(file)


def _is_parquet(file: Source) -> bool:
    return format_of(file.path, [Parquet()]) is not None


class _FolderWalk:
    """Finds the outputs below `base`: all of them, or those in what matches `pattern`.

    It goes down one level at a time, so it needn't list the parts of a job's folder.
    """

    def __init__(self, source: Source, base: Source, pattern: str | None) -> None:
        self._source = source
        self._base = base
        self._pattern = pattern
        self._jobs: list[PackedOutput] = []
        self._files: list[Source] = []
        """The files that aren't in the folder of one of those jobs."""
        self._seen: list[str] = []
        """All paths that were listed, hidden ones too."""
        folders = [base]
        while folders:
            folders = list(chain.from_iterable(map_in_order(self._visit, folders)))

    def outputs(self, all_splits: bool) -> list[PackedOutput]:
        self._files.sort(key=_in_order)
        files = self._without_whole_jobs(self._files)
        parquet = list(filter(_is_parquet, files))
        if not self._jobs and not (parquet and is_packed(parquet[0])):
            return []
        markers = self._base.table_markers(self._base.path)
        refuse_tables([*self._seen, *markers], [file.path for file in parquet])
        of_files = list(filter(None, map_in_order(_output_of_file, parquet)))
        outputs = sorted([*self._jobs, *of_files], key=lambda packed: _in_order(packed.source))
        self._refuse_parts_without_manifest(of_files)
        self._refuse_other_data(outputs, files)
        if not all_splits:
            self._refuse_splits(outputs)
        _refuse_copies(outputs)
        return outputs

    def _visit(self, folder: Source) -> list[Source]:
        """Note the job or the files in a folder. Returns the folders to visit next."""
        if self._is_wanted(folder) and (job := PackedOutput.of_folder(folder)) is not None:
            self._jobs.append(job)
            return []
        try:
            infos = folder.listed(folder.path, recursive=False)
        except OSError as error:
            raise FileError(f"Can't list {folder}: {error}") from None
        self._seen.extend(info.path for info in infos)
        self._refuse_unfinished(folder, {info.base_name for info in infos})
        folders = []
        for info in infos:
            if info.base_name.startswith((".", "_")):
                continue
            child = folder.child(info.base_name)
            if info.type == pafs.FileType.Directory:
                if self._may_hold_wanted(child):
                    folders.append(child)
            elif self._is_wanted(child):
                if info.type != pafs.FileType.File:
                    raise MissingFileError(f"{child} is a broken link, or isn't a regular file.")
                self._files.append(child)
        return folders

    def _name(self, path: Source) -> str:
        return path.path[len(self._base.path) + 1 :]

    def _is_wanted(self, path: Source) -> bool:
        """Whether the source names this path, or a folder that holds it."""
        if self._pattern is None:
            return True
        name = PurePosixPath(self._name(path))
        enclosing = [name, *name.parents][:-1]
        return any(matches(self._pattern, str(candidate)) for candidate in enclosing)

    def _may_hold_wanted(self, folder: Source) -> bool:
        steps = (self._pattern or "**").split("/")
        for step, name in zip(steps, self._name(folder).split("/"), strict=False):
            if "**" in step:
                break
            if not matches(step, name):
                return False
        return True

    def _refuse_unfinished(self, folder: Source, names: set[str]) -> None:
        has_job = SCRATCH in names or TASKS in names
        has_just_started = has_job and names.isdisjoint([MANIFEST, *SPLITS])
        if has_just_started or UNFINISHED in names or _SPARK_IN_PROGRESS in names:
            PackedOutput.of_folder(folder)  # a manifest can say what is missing
            raise unfinished(folder)
        for found in filter(None, map(_FILE_IN_PROGRESS.fullmatch, sorted(names))):
            if found[1] not in names and self._is_wanted(folder.child(found[1])):
                raise unfinished(folder.child(found[1]))

    def _without_whole_jobs(self, files: list[Source]) -> list[Source]:
        """Where a glob matches all parts of a job, that job takes their place."""
        left = []
        by_folder = sorted(files, key=lambda file: file.parent.path)
        for _, group in groupby(by_folder, lambda file: file.parent.path):
            siblings = list(group)
            names = {file.name for file in siblings if _is_parquet(file)}
            job = None
            if self._pattern is not None and any(map(PART.fullmatch, names)):
                job = PackedOutput.of_folder(siblings[0].parent)
            if job is None:
                left += siblings
                continue
            parts = {part.name for part in job.parts}
            job.refuse_strays(names - parts)
            if names == parts:
                self._jobs.append(job)
            else:
                job.require_intact(names=())
                left += siblings
        return left

    def _refuse_parts_without_manifest(self, outputs: Sequence[PackedOutput]) -> None:
        for packed in outputs:
            folder = packed.source.parent
            if packed.is_part and self._is_wanted(folder):
                raise MissingFileError(
                    f"{folder} has parts of a job, but no {MANIFEST}, so some may be missing. Copy "
                    f"that file too. To read the parts that are there, name '{folder}/*.parquet'."
                )

    def _refuse_other_data(self, outputs: Sequence[PackedOutput], files: list[Source]) -> None:
        packed = {output.source.path for output in outputs}
        data = [file for file in files if file.path not in packed and format_of(file.path, TABLES)]
        others = [self._name(file) for file in data if may_hold_rows(file.files()[0])]
        if others:
            wanted = self._names(outputs)
            sources = self._listing([*wanted, *others]).sources_for(wanted, others)
            raise InvalidValueError(
                f"{self._source} has packs, and data files that aren't packs in Parquet: "
                f"{first_few(others)}. Move those away, or name {sources} as the source."
            )

    def _refuse_splits(self, outputs: Sequence[PackedOutput]) -> None:
        names = self._names(outputs)
        if tuple(names) == SPLITS:
            raise InvalidValueError(
                f"{self._source} holds the splits {' and '.join(SPLITS)}. Name the folder of one."
            )
        listing = self._listing(names)
        training = self._names(packed for packed in outputs if packed.settings.split != VALIDATION)
        if 0 < len(training) < len(names):
            sources = listing.sources_for(training, names, [f"*/{TRAIN}", f"**/{TRAIN}"])
            raise InvalidValueError(
                f"{self._source} has validation data, which shouldn't be mixed with training data. "
                f"For the training data, name {sources} as the source."
            )
        refuse_mixed_splits(listing, names)

    def _names(self, outputs: Iterable[PackedOutput]) -> list[str]:
        return [self._name(packed.source) for packed in outputs]

    def _listing(self, names: Sequence[str]) -> Listing:
        """For advice: a glob must match nothing that was seen but the names that it stands for."""
        seen = {path[len(self._base.path) + 1 :] for path in self._seen}
        visible = {name for name in seen if not PurePosixPath(name).name.startswith((".", "_"))}
        return Listing(str(self._source), str(self._base), visible - set(names))


def _in_order(source: Source) -> list[str]:
    return source.path.split("/")


def _not_packed(source: Source) -> MissingFileError | InvalidValueError:
    if source.file_type() == pafs.FileType.File:
        return InvalidValueError(
            f"{source} isn't packs in Parquet. Pack it first, with `arrowpack pack` or `prepare`."
        )
    return MissingFileError(
        f"{source} has no folder with {MANIFEST}, and no Parquet files that are all packs. Name "
        "the output of `arrowpack pack` or `prepare`."
    )


def _refuse_repeats(outputs: Sequence[PackedOutput]) -> None:
    """Refuse an output that is named twice, and a part that is named beside its folder."""
    folders = {str(packed.source) for packed in outputs if packed.parts}
    named = set()
    for packed in outputs:
        name = str(packed.source)
        if name in named or (packed.is_part and str(packed.source.parent) in folders):
            raise InvalidValueError(f"The sources hold {name} twice. Name it once.")
        named.add(name)


def _refuse_copies(outputs: Sequence[PackedOutput]) -> None:
    """Refuse the same packs in two places, as a backup or a link gives."""
    seen: dict[str, list[PackedOutput]] = {}
    for packed in outputs:
        if len(outputs) == 1 or not packed.report.packs:
            continue
        alike = seen.setdefault(packed.fingerprint, [])
        for other in alike:
            # The fingerprint of a single file doesn't cover its tokens.
            if packed.parts or checksum_of(packed.part_file(0)) == checksum_of(other.part_file(0)):
                raise InvalidValueError(
                    f"{other.source} and {packed.source} hold the same packs, which would be read "
                    "twice. Move one of them away, or name only one."
                )
        alike.append(packed)
