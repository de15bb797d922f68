"""From files, folders, globs and URIs to a list of data files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.errors import (
    FileError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    first_few,
    warn,
)
from arrowpack.formats import FORMATS, format_of
from arrowpack.formats.base import File

Location = str | os.PathLike[str]

_KNOWN = ", ".join(suffix for one in FORMATS for suffix in one.suffixes)
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Source:
    """One thing that the user named."""

    filesystem: pafs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def parse(cls, location: Location) -> Source:
        text = os.fspath(location)
        if "://" not in text:
            return cls(pafs.LocalFileSystem(), Path(os.path.abspath(text)).as_posix())  # noqa: PTH100
        try:
            filesystem, path = pafs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise FileError(f"Can't open {text}: {error}") from None
        is_local = isinstance(filesystem, pafs.LocalFileSystem)
        return cls(filesystem, path.rstrip("/"), "" if is_local else text.split("://")[0] + "://")

    def __str__(self) -> str:
        return self.scheme + self.path

    def child(self, name: str) -> Source:
        return Source(self.filesystem, f"{self.path}/{name}", self.scheme)

    def file_type(self) -> pafs.FileType:
        try:
            return self.filesystem.get_file_info(self.path).type
        except OSError as error:
            raise FileError(f"Can't read {self}: {error}") from None

    def files(self) -> list[File]:
        try:
            info = self.filesystem.get_file_info(self.path)
            if info.type == pafs.FileType.File:
                return [self._file(info)]
            if info.type == pafs.FileType.Directory:
                found = self._in_folder()
            elif _WILDCARD.search(self.path):
                found = self._matching()
            else:
                raise MissingFileError(f"There is no file or folder {self}.")
        except FileError:
            raise
        except OSError as error:
            raise FileError(f"Can't list {self}: {error}") from None
        if not found:
            raise MissingFileError(f"There is no data file in {self}. Data files end in: {_KNOWN}.")
        return found

    def covers(self, path: Path) -> bool:
        """Whether a file at this local path would be read as part of the source."""
        if self.scheme:
            return False
        if Path(self.path).exists():
            return path.resolve().is_relative_to(Path(self.path).resolve())
        base, pattern = self._glob()
        resolved = Path(base).resolve().as_posix()
        return _matches(pattern, path.resolve().as_posix(), resolved)

    def _in_folder(self) -> list[File]:
        listed = {info.path[len(self.path) + 1 :]: info for info in self._list(self.path, True)}
        if "dataset_dict.json" in listed:
            splits = sorted({name.split("/")[0] for name in listed if "/" in name})
            raise InvalidValueError(
                f"{self} holds the splits {', '.join(splits)}, which shouldn't be mixed. "
                "Name the folder of one of them."
            )
        if "state.json" in listed and "dataset_info.json" in listed:
            return self._saved_dataset(listed)
        # Beside other data, a .json file is a description of it.
        has_other = any(format_of(name) and not name.endswith(".json") for name in listed)
        return self._data([*listed.values()], ignore=".json" if has_other else None)

    def _saved_dataset(self, listed: dict[str, pafs.FileInfo]) -> list[File]:
        """Such a folder also collects cache files, so read only the files that it lists."""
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

    def _matching(self) -> list[File]:
        base, pattern = self._glob()
        listed = self._list(base, recursive="/" in pattern or "**" in pattern)
        return self._data([info for info in listed if _matches(pattern, info.path, base)])

    def _glob(self) -> tuple[str, str]:
        """The folder before the first wildcard, and the pattern below it."""
        base = _WILDCARD.split(self.path)[0].rpartition("/")[0]
        return base, self.path[len(base) + 1 :]

    def _list(self, folder: str, recursive: bool) -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(folder or "/", allow_not_found=True, recursive=recursive)
        return sorted(
            (
                info
                for info in self.filesystem.get_file_info(selector)
                if info.type != pafs.FileType.Directory
                and not re.search(r"/[._]|\.crc$", info.path[len(folder) :])
            ),
            key=lambda info: str(info.path),
        )

    def _data(self, infos: list[pafs.FileInfo], ignore: str | None = None) -> list[File]:
        data, others = [], []
        for info in infos:
            if format_of(info.path) and not (ignore and info.path.endswith(ignore)):
                data.append(self._file(info))
            elif not info.path.endswith(".md"):
                others.append(info.base_name)
        if data and others:
            warn(f"Skipped non-data files in {self}: {first_few(others)}.")
        return data

    def _file(self, info: pafs.FileInfo) -> File:
        name, file_format = self.scheme + info.path, format_of(info.path)
        if file_format is None:
            raise InvalidValueError(f"The format of {name} is unknown. Names end in: {_KNOWN}.")
        if info.type != pafs.FileType.File:
            raise MissingFileError(f"{name} is a broken link, or isn't a regular file.")
        return File(name, info.size, info.mtime_ns, file_format, info.path, self.filesystem)


def parse_sources(given: Location | Iterable[Location]) -> list[Source]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    locations: list[Any] = [given] if is_one else list(cast(Iterable[Any], given))
    if not locations or not all(isinstance(item, str | os.PathLike) for item in locations):
        raise InvalidTypeError(f"A source is a path or URI, or a list of them, not {given!r:.80}.")
    return [Source.parse(location) for location in locations]


def find_files(sources: Sequence[Source]) -> list[File]:
    """In the order of `sources`, and by name within each."""
    files: dict[str, File] = {}
    for source in sources:
        for file in source.files():
            if files.setdefault(file.name, file) is not file:
                raise InvalidValueError(f"The sources hold {file.name} twice. Name it once.")
    return list(files.values())


def _matches(pattern: str, path: str, base: str) -> bool:
    from fsspec.utils import glob_translate

    prefix = base.rstrip("/") + "/"
    try:
        return path.startswith(prefix) and bool(
            re.match(glob_translate(pattern), path[len(prefix) :])
        )
    except ValueError as error:
        raise InvalidValueError(f"The glob {pattern!r} can't be used: {error}") from None
