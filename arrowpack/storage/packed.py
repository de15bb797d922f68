"""A read-only view of a job's output, local or remote. It takes no lock and writes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow.fs as pafs

from arrowpack.errors import ArrowpackError, InvalidValueError, MissingFileError
from arrowpack.formats.base import File, reading
from arrowpack.report import Report
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import MANIFEST, Manifest, PartRecord, checksum
from arrowpack.storage.settings import Settings
from arrowpack.storage.sources import Location, Source


class UnfinishedError(InvalidValueError):
    """The job is still running, or it was stopped."""


@dataclass(frozen=True)
class PackedOutput:
    """A folder of parts with its manifest, or a single packed file. Its job is finished."""

    source: Source
    settings: Settings
    report: Report
    parts: Sequence[PartRecord]
    """Empty for a single file."""

    @classmethod
    def open(cls, location: Location) -> PackedOutput:
        source = Source.parse(location)
        if (found := cls.find(source)) is not None:
            return found
        match source.file_type():
            case pafs.FileType.NotFound:
                raise MissingFileError(f"There is no file or folder {source}.")
            case pafs.FileType.Directory:
                raise MissingFileError(
                    f"{source} has no {MANIFEST}, so the options of its job are unknown."
                )
        raise InvalidValueError(f"{source} is damaged, or `arrowpack pack` didn't write it.")

    @classmethod
    def find(cls, source: Source) -> PackedOutput | None:
        """None if no job wrote it. Other programs, such as Spark, can store packs too."""
        if source.file_type() != pafs.FileType.Directory:
            footer = read_footer(source.path, source.filesystem)
            return footer and cls(source, footer.settings, footer.report, ())
        if (manifest := Manifest.load(source)) is None:
            return None
        if manifest.report is None:
            raise UnfinishedError(
                f"The job in {source} isn't finished. Run the same command again."
            )
        return cls(source, manifest.settings, manifest.report, list(manifest.parts.values()))

    def files(self) -> list[File]:
        return self.source.files()

    def damage(self, checksums: bool) -> Iterator[ArrowpackError]:
        """An error for each part that is missing or, with `checksums`, changed."""
        for part in self.parts:
            source = self.source.child(part.name)
            if source.file_type() == pafs.FileType.NotFound:
                yield MissingFileError(f"{source} is missing.")
            elif checksums:
                [file] = source.files()
                with reading(file), file.open() as stream:
                    if checksum(stream) != part.sha256:
                        yield InvalidValueError(f"{source} has changed since it was written.")
