"""A read-only view of a job's output, local or remote. It takes no lock and writes nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.core.columns.names import INPUT_IDS
from arrowpack.core.columns.schema import recorded_tokens
from arrowpack.errors import ArrowpackError, InvalidValueError, MissingFileError, first_few
from arrowpack.report import Report
from arrowpack.sources.base import File
from arrowpack.sources.listing import Location, Source
from arrowpack.sources.parquet import Parquet
from arrowpack.storage.destination import holds_job
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import PART, Manifest, PartRecord, checksum_of, digest
from arrowpack.storage.settings import SPLITS, Settings
from arrowpack.storage.target import MANIFEST
from arrowpack.storage.tasks import what_is_missing
from arrowpack.util.threads import map_in_order, map_on_new_threads


class UnfinishedError(InvalidValueError):
    """The job is still running, or it was stopped."""


@dataclass(frozen=True)
class PackedOutput:
    """A folder of parts with its manifest, or a single packed file. Its job is finished."""

    source: Source
    settings: Settings
    report: Report
    parts: Sequence[PartRecord]
    """The manifest's list of parts. It is empty for a single file."""
    columns: Sequence[str] = ()
    """The names of the stored columns. Manifests before 0.3 don't list them."""
    input_rows: Sequence[tuple[str, int]] = ()
    """With `row_index`, the name of each input file, and its number of rows."""
    is_part: bool = False
    """Whether this is one part of a job's folder, named alone."""
    is_saved: ClassVar[bool] = False
    """Whether the user saved these packs, and no job wrote them."""

    @classmethod
    def open(cls, location: Location | Source) -> PackedOutput:
        """The output of one job. For what a user names to a reader, see `find_outputs`."""
        source = location if isinstance(location, Source) else Source.parse(location)
        kind = source.file_type()
        found = cls.of_folder(source) if kind == pafs.FileType.Directory else cls.of_file(source)
        if found is not None:
            return found
        match kind:
            case pafs.FileType.NotFound:
                raise MissingFileError(f"There is no file or folder {source}.")
            case pafs.FileType.Directory:
                raise MissingFileError(
                    f"{source} has no {MANIFEST}, so the options of its job are unknown."
                )
        raise InvalidValueError(f"{source} is damaged, or `arrowpack pack` didn't write it.")

    @classmethod
    def of_file(cls, source: Source) -> PackedOutput | None:
        """None if the file has no footer of a job: Spark, say, can store packs too."""
        manifest = _manifest_of_part(source)
        footer = read_footer(source)
        if footer is None:
            return None
        input_rows = footer.input_rows if manifest is None else manifest.input_rows
        is_part = footer.part is not None
        columns = footer.schema.names
        return cls(source, footer.settings, footer.report, (), columns, input_rows, is_part)

    @staticmethod
    def of_folder(source: Source) -> PackedOutput | None:
        if (manifest := Manifest.load(source)) is None:
            return None
        if manifest.report is None:
            raise unfinished(source)
        if not manifest.parts:
            raise InvalidValueError(f"{source}/{MANIFEST} is damaged: it lists no parts.")
        parts = list(manifest.parts.values())
        return PackedOutput(
            source, manifest.settings, manifest.report, parts, manifest.columns, manifest.input_rows
        )

    @cached_property
    def fingerprint(self) -> str:
        """A digest that identifies these packs. It stays the same if the files are moved."""
        if self.parts:
            return digest("".join([part.sha256 for part in self.parts]))
        return digest(self.settings.identity(), self.part_file(0).size, self.report.tokens_out)

    def token_column(self, schema: pa.Schema) -> str:
        """The column whose lengths were planned. `schema` is that of the parts."""
        if named := self.report.column or self.settings.options.column:
            return named
        # Up to release 0.4, a job took the first list column of any type, and didn't record it.
        tokens = recorded_tokens(schema) or [INPUT_IDS]
        return INPUT_IDS if INPUT_IDS in tokens else tokens[0]

    def part_source(self, number: int) -> Source:
        return self.source.child(self.parts[number].name) if self.parts else self.source

    def part_file(self, number: int) -> File:
        """A part as the manifest describes it, so that no request to the store is needed."""
        if not self.parts:
            return self.source.files()[0]
        part = self.part_source(number)
        return File(str(part), self.parts[number].size, None, Parquet(), part.path, part.filesystem)

    def part_files(self) -> list[File]:
        return [self.part_file(number) for number in range(len(self.parts) or 1)]

    def files(self) -> list[File]:
        """The parts that the manifest lists, without any that are missing."""
        if not self.parts:
            return self.source.files()
        sources = (self.source.child(part.name) for part in self.parts)
        return [source.files()[0] for source in sources if source.exists()]

    def damage(self, names: Collection[str] | None = None) -> Iterator[ArrowpackError]:
        """An error for each part that is missing or changed. `names` limits which are read."""

        def check(part: PartRecord) -> ArrowpackError | None:
            source = self.source.child(part.name)
            try:
                [file] = source.files()
            except MissingFileError:
                return MissingFileError(f"{source} is missing.")
            is_read = names is None or part.name in names
            if file.size != part.size or (is_read and checksum_of(file) != part.sha256):
                return InvalidValueError(f"{source} has changed since it was written.")
            return None

        yield from filter(None, map_in_order(check, self.parts))
        if self.parts and (packs := sum(part.packs for part in self.parts)) != self.report.packs:
            yield InvalidValueError(
                f"{self.source}/{MANIFEST} is damaged: its parts have {packs:,} packs, but its "
                f"report has {self.report.packs:,}."
            )

    def require_intact(self, names: Collection[str] | None = None) -> None:
        for error in self.damage(names):
            raise type(error)(*error.parts, " Run the command that packed it again.")

    def strays(self) -> list[str]:
        """Parquet files in the folder that aren't parts. Other programs would read them too."""
        if not self.parts:
            return []
        names = self.source.sizes().keys() - {part.name for part in self.parts}
        return sorted(name for name in names if name.endswith(".parquet") and name[0] not in "._")

    def refuse_strays(self, names: Collection[str]) -> None:
        if names:
            raise InvalidValueError(
                f"{self.source} holds files that aren't its parts: {first_few(sorted(names))}. "
                "Move them out of the folder."
            )


def require_all_intact(
    outputs: Sequence[PackedOutput], names: Collection[str] | None = None
) -> None:
    """`require_intact` for all at once, since each may have only one part."""
    map_on_new_threads(lambda packed: packed.require_intact(names), outputs)


def unfinished(folder: Source) -> UnfinishedError:
    remedy = what_is_missing(folder) or "Wait for that job, or run its command again."
    return UnfinishedError(f"The job in {folder} isn't finished. {remedy}")


def has_splits(source: Source) -> bool:
    """Whether a job with a holdout wrote this folder."""
    is_folder = source.file_type() == pafs.FileType.Directory
    return is_folder and any(holds_job(source.child(name)) for name in SPLITS)


def _manifest_of_part(file: Source) -> Manifest | None:
    """The manifest beside a part that is named alone, if it lists the part.

    The part is checked against that manifest.
    """
    if not PART.fullmatch(file.name):
        return None
    manifest = Manifest.load(file.parent)
    if manifest is None or file.name not in manifest.parts:
        return None
    if checksum_of(file.files()[0]) != manifest.parts[file.name].sha256:
        raise InvalidValueError(
            f"{file} has changed since it was written. Run the command that packed it again."
        )
    return manifest
