"""From files, folders, globs and URIs to a list of data files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.errors import FileError, InvalidTypeError, InvalidValueError, MissingFileError
from arrowpack.sources import DOCUMENTS, FLAT_IDS, INDEXED_IDS, SHEETS, TABLES, format_of
from arrowpack.sources.base import CODECS, File, Format
from arrowpack.sources.folders import (
    refuse_caches,
    refuse_mixed_splits,
    refuse_tables,
    refuse_unfinished,
)
from arrowpack.sources.locations import (
    WILDCARD,
    Listing,
    listed_path,
    matches,
    open_uri,
    require_utf8,
    text_of,
    without_credentials,
)
from arrowpack.sources.selection import select_files

if TYPE_CHECKING:
    from typing_extensions import Self

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """A file, folder or glob that the user named, local or remote."""

    filesystem: pafs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def parse(cls, location: Location) -> Self:
        text = text_of(location)
        if "://" not in text:
            absolute = Path(os.path.abspath(text)).as_posix()  # noqa: PTH100
            return cls(pafs.LocalFileSystem(), require_utf8(absolute))
        filesystem, path = open_uri(require_utf8(text))
        is_local = isinstance(filesystem, pafs.LocalFileSystem)
        scheme = "" if is_local else text.split("://")[0] + "://"
        return cls(filesystem, path.rstrip("/"), scheme)

    def __str__(self) -> str:
        return self._shown(self.path)

    def _shown(self, path: str) -> str:
        # Some of fsspec's file systems keep the whole URL as the path.
        return self.scheme + without_credentials(path)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0])

    def child(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def exists(self) -> bool:
        return bool(self.file_type() != pafs.FileType.NotFound)

    def sizes(self) -> dict[str, int]:
        """The names in this folder, sorted, each with its size."""
        try:
            infos = self.listed(self.path, recursive=False)
            return {info.base_name: info.size or 0 for info in infos}
        except OSError as error:
            raise FileError(f"Can't list {self}: {error}") from None

    def file_type(self) -> pafs.FileType:
        try:
            return self.filesystem.get_file_info(self.path).type
        except OSError as error:
            raise FileError(f"Can't read {self}: {error}") from None

    def files(self, formats: Sequence[Format] = TABLES) -> list[File]:
        try:
            info = self.filesystem.get_file_info(self.path)
            if info.type == pafs.FileType.File:
                refuse_unfinished([str(self)])
                return [self._file(info, formats)]
            if info.type == pafs.FileType.Directory:
                found = self._in_folder(formats)
            elif WILDCARD.search(self.path):
                found = self._matching(formats)
            elif FLAT_IDS[0] in formats and replace(self, path=f"{self.path}.idx").exists():
                # Megatron's users name a corpus by the path before .bin and .idx.
                found = replace(self, path=f"{self.path}.bin").files(formats)
            else:
                raise MissingFileError(f"There is no file or folder {self}.")
        except FileError:
            raise
        except OSError as error:
            raise FileError(f"Can't list {self}: {error}") from None
        if not found:
            raise MissingFileError(
                f"There is no data file in {self}. {_suffix_advice(formats)} "
                "A description, such as a README, is read only if you name it."
            )
        return found

    def covers(self, other: Source) -> bool:
        """Whether a file at `other` would be read as part of this source."""
        if self.scheme != other.scheme:
            return False
        if self.file_type() != pafs.FileType.NotFound:
            return other.is_inside(self)
        base, pattern = self.glob()
        return _matches(pattern, other._resolved(), replace(self, path=base)._resolved())

    def is_inside(self, folder: Source) -> bool:
        inside = PurePosixPath(self._resolved()).is_relative_to(folder._resolved())
        return inside and self.scheme == folder.scheme

    def _resolved(self) -> str:
        return self.path if self.scheme else Path(self.path).resolve().as_posix()

    def _in_folder(self, formats: Sequence[Format]) -> list[File]:
        everything = self.listed(self.path, recursive=True)
        listed = {info.path[len(self.path) + 1 :]: info for info in _visible(everything, self.path)}
        if "dataset_dict.json" in listed:
            splits = sorted({name.split("/")[0] for name in listed if "/" in name})
            raise InvalidValueError(
                f"{self} holds the splits {', '.join(splits)}, which shouldn't be mixed. "
                "Name the folder of one of them."
            )
        if "state.json" in listed and "dataset_info.json" in listed:
            return self._saved_dataset(listed)
        return self._data(self.path, everything, [*listed.values()], formats)

    def _saved_dataset(self, listed: dict[str, pafs.FileInfo]) -> list[File]:
        """The files that a `save_to_disk` folder lists. The folder may also hold cache files."""
        state = f"{self}/state.json"
        try:
            with self.filesystem.open_input_file(listed["state.json"].path) as file:
                names = [str(item["filename"]) for item in json.loads(file.read())["_data_files"]]
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidValueError(f"{state} is damaged ({error!r}). Save it again.") from None
        for name in names:
            if name not in listed:
                raise MissingFileError(f"{state} lists {name}, which is missing.")
        return [self._file(listed[name]) for name in names]

    def _matching(self, formats: Sequence[Format]) -> list[File]:
        base, pattern = self.glob()
        everything = self.listed(base, recursive="/" in pattern or "**" in pattern)
        infos = [info for info in _visible(everything, base) if _matches(pattern, info.path, base)]
        return self._data(base, everything, infos, formats)

    def glob(self) -> tuple[str, str]:
        """The folder before the first wildcard, and the pattern below it."""
        base = WILDCARD.split(self.path)[0].rpartition("/")[0]
        return base, self.path[len(base) + 1 :]

    def listed(self, folder: str, recursive: bool) -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(folder or "/", allow_not_found=True, recursive=recursive)
        return sorted(self.filesystem.get_file_info(selector), key=listed_path)

    def _data(
        self,
        base: str,
        everything: list[pafs.FileInfo],
        infos: list[pafs.FileInfo],
        formats: Sequence[Format],
    ) -> list[File]:
        """The data files among `infos`. `everything` is all that was listed in `base`."""
        readable = [info.path for info in infos if format_of(info.path, formats)]
        folders = {path.rpartition("/")[0] for path in readable}
        beside = [info.path for info in everything if info.path.rpartition("/")[0] in folders]
        refuse_unfinished(map(self._shown, beside))
        refuse_tables([*(info.path for info in everything), *self.table_markers(base)], readable)
        refuse_caches(str(self), readable)

        listed = {info.path[len(base) + 1 :]: info for info in infos}
        visible = {info.path[len(base) + 1 :] for info in _visible(everything, base)}
        listing = Listing(str(self), self._shown(base), visible - listed.keys())
        by_path = {info.path: info for info in everything}

        def file(name: str) -> File:
            return self._file(listed[name], formats, by_path)

        names = select_files(listing, list(listed), formats, file)
        refuse_mixed_splits(listing, names)
        return list(map(file, names))

    def table_markers(self, folder: str) -> list[str]:
        """The paths that would show a Delta, Hudi or Iceberg table at or above this folder.

        A source may be a table's `data` folder, or one of its partitions.
        """
        while re.fullmatch("data|.+=.*", folder.rpartition("/")[2]):
            folder = folder.rpartition("/")[0]
        try:
            infos = self.filesystem.get_file_info([f"{folder}/_delta_log", f"{folder}/.hoodie"])
            infos += self.listed(f"{folder}/metadata", recursive=False)
        except OSError:  # the user may have no right to look there
            return []
        return [info.path for info in infos if info.type != pafs.FileType.NotFound]

    def _file(
        self,
        info: pafs.FileInfo,
        formats: Sequence[Format] = TABLES,
        listed: Mapping[str, pafs.FileInfo] | None = None,
    ) -> File:
        """One data file, with any index. `listed` has the files beside it, if those are known."""
        file_format = format_of(info.path, formats)
        if file_format is None:
            name = self._shown(info.path)
            raise InvalidValueError(f"The format of {name} is unknown. {_suffix_advice(formats)}")
        indexed = format_of(info.path, INDEXED_IDS)
        if indexed is None:
            return self._as_file(info, file_format)
        look_up = self.filesystem.get_file_info if listed is None else listed.get
        paths = indexed.companions(info.path)
        beside = filter(None, map(look_up, paths))
        found = [other for other in beside if other.type != pafs.FileType.NotFound]
        if not found:
            return self._as_file(info, file_format)
        if found[0].path != paths[0]:
            raise MissingFileError(
                f"{self._shown(paths[0])} is missing. {found[0].base_name} needs that index."
            )
        companions = tuple(self._as_file(other, indexed) for other in found)
        return replace(self._as_file(info, indexed), companions=companions)

    def _as_file(self, info: pafs.FileInfo, file_format: Format) -> File:
        name = self._shown(info.path)
        if info.type != pafs.FileType.File:
            raise MissingFileError(f"{name} is a broken link, or isn't a regular file.")
        return File(name, info.size, info.mtime_ns, file_format, info.path, self.filesystem)


def _visible(infos: list[pafs.FileInfo], folder: str) -> list[pafs.FileInfo]:
    return [
        info
        for info in infos
        if info.type != pafs.FileType.Directory
        and not re.search(r"/[._]|\.crc$", info.path[len(folder) :])
    ]


def _suffix_advice(formats: Sequence[Format]) -> str:
    """The sentences of an error that list the suffixes of these formats."""
    suffixes = ", ".join(suffix for kind in formats for suffix in kind.suffixes)
    codecs = ", ".join(CODECS)
    known = f"Data files end in: {suffixes}."
    if DOCUMENTS[0] in formats:
        return f"{known} JSON, CSV and text may also be compressed: {codecs}."
    if FLAT_IDS[0] in formats:
        known += " An index, such as .idx, is found beside its file, so don't name it."
    return f"{known} JSON may also be compressed: {codecs}. For text and CSV files, use prepare."


def parse_sources(given: Location | Iterable[Location]) -> list[Source]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    locations: list[Any] = [given] if is_one else list(cast(Iterable[Any], given))
    if not locations or not all(isinstance(item, str | os.PathLike) for item in locations):
        shown = without_credentials(repr(given))[:80]
        raise InvalidTypeError(f"A source is a path or URI, or a list of them, not {shown}.")
    return [Source.parse(location) for location in locations]


def find_files(sources: Sequence[Source], as_text: bool = False) -> list[File]:
    """The data files, in the order of `sources`, and by name within each source.

    `as_text` allows text and CSV files, in place of flat files of ids.
    """
    formats = [*TABLES, *DOCUMENTS, *SHEETS] if as_text else [*TABLES, *FLAT_IDS]
    files: dict[str, File] = {}
    for source in sources:
        for file in source.files(formats):
            if file.name in files:
                raise InvalidValueError(f"The sources hold {file.name} twice. Name it once.")
            files[file.name] = file
    return list(files.values())


def _matches(pattern: str, path: str, base: str) -> bool:
    prefix = base.rstrip("/") + "/"
    return path.startswith(prefix) and matches(pattern, path[len(prefix) :])
