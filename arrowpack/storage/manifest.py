"""`_arrowpack.json`: a job's settings and inputs, and what it has written.

See docs/reference/format.md.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, BinaryIO

import msgspec

from arrowpack.core.columns.schema import format_version, require_known_format
from arrowpack.errors import Arg, FileError, InvalidValueError, NewerFormatError
from arrowpack.report import Report, report_from_json
from arrowpack.sources.base import File, reading
from arrowpack.sources.listing import Source
from arrowpack.storage.footer import footer_bytes
from arrowpack.storage.input_names import InputNames
from arrowpack.storage.settings import Settings
from arrowpack.storage.target import MANIFEST, TASKS, TICKETS, Target
from arrowpack.util.fingerprint import version
from arrowpack.util.threads import map_in_order

PART = re.compile(r"part-[0-9]{5,}\.parquet")
_END_BYTES = 4096
_ERRORS_OF_DAMAGE = (
    msgspec.ValidationError,
    ValueError,
    TypeError,
    KeyError,
    OverflowError,
    RecursionError,
)


@dataclass(frozen=True)
class Input:
    """A source file, as a manifest records it."""

    path: str
    """Its URI, or the end of its path. Releases up to 0.4 stored the absolute path."""
    size: int
    modified_ns: int | None
    sha256: str | None = None
    """Recorded only for a file that has no modification time."""
    companions: str | None = None
    """A digest of the same facts about the files that are read with it, such as its index."""
    ends: str | None = None
    """A digest of a local file's first and last bytes, which tells it from a file in another
    folder that has the same name, size and time."""

    def to_json(self) -> dict[str, Any]:
        stored = {"path": self.path, "size": self.size, "modified_ns": self.modified_ns}
        if self.sha256:
            stored["sha256"] = self.sha256
        if self.companions:
            stored["companions"] = self.companions
        if self.ends:
            stored["ends"] = self.ends
        return stored

    def matches(self, earlier: Input) -> bool:
        """Whether the file is unchanged. Release 0.1.0 stored no hash to compare."""
        return self == replace(earlier, sha256=earlier.sha256 or self.sha256)


class PartRecord(msgspec.Struct, frozen=True, gc=False):
    """A finished part. A large folder has 100,000s, which a struct makes quick to load."""

    name: Annotated[str, msgspec.Meta(pattern=rf"^{PART.pattern}\Z")]
    size: int
    sha256: str
    packs: int
    footer_crc32: int | None = None
    """For readers that don't read the whole part. Release 0.1.0 stored none."""

    @classmethod
    def of(cls, name: str, file: BinaryIO, packs: int) -> PartRecord:
        crc32 = zlib.crc32(footer_bytes(file))
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return cls(name, size, checksum(file), packs, crc32)


class _StoredVersion(msgspec.Struct):
    format_version: int


class _StoredManifest(msgspec.Struct):
    """The types that a manifest must have."""

    finished: bool
    options: dict[str, Any]
    inputs: list[Input]
    parts: list[PartRecord]
    report: Any = None
    splits_files: bool = False
    rules: int | None = None
    origins: dict[str, str] = {}
    failed: bool = False
    columns: list[str] = []
    input_rows: list[tuple[str, int]] = []
    tasks: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass
class Manifest:
    """The state of a job that writes a folder."""

    settings: Settings
    inputs: list[Input]
    parts: dict[str, PartRecord] = field(default_factory=dict)
    report: Report | None = None
    """Only a finished job has one."""
    origins: dict[str, str] = field(default_factory=dict)
    """For each part of an unfinished job, a digest of the input that goes into it."""
    failed: bool = False
    """Whether bad input stopped the job."""
    columns: list[str] = field(default_factory=list)
    input_rows: list[tuple[str, int]] = field(default_factory=list)
    tasks: int | None = None
    """How many tasks share an unfinished job."""

    def input_difference(self, earlier: Manifest) -> str | None:
        """Describe how the inputs differ from the earlier job's, if they do."""
        before = {item.path: item for item in earlier.inputs}
        for item in self.inputs:
            if item.path not in before:
                return f"{item.path} wasn't among its inputs"
            if not item.matches(before.pop(item.path)):
                return f"{item.path} has changed since"
        if before:
            return f"{next(iter(before))} was among its inputs"
        if [item.path for item in self.inputs] != [item.path for item in earlier.inputs]:
            return "its inputs were in another order"
        return None

    def save(self, folder: Target) -> None:
        stored = {
            "format_version": format_version(self.settings.options),
            "arrowpack_version": version(),
            "finished": self.report is not None,
            "options": self.settings.to_json(),
            "splits_files": self.settings.splits_files,
            "rules": self.settings.rules,
            "report": self.report and asdict(self.report),
            "columns": self.columns,
            **({"input_rows": self.input_rows} if self.input_rows else {}),
            "inputs": [item.to_json() for item in self.inputs],
            "parts": [msgspec.structs.asdict(self.parts[name]) for name in sorted(self.parts)],
        }
        if self.report is None:
            stored |= {"failed": self.failed, "origins": self.origins}
            if self.tasks is not None:
                stored["tasks"] = self.tasks
        with folder.child(MANIFEST).create() as file:
            file.write(json.dumps(stored, indent=1).encode() + b"\n")

    @classmethod
    def load(cls, folder: Source) -> Manifest | None:
        """The folder's manifest, or else the unfinished job of the tasks that work there."""
        if (manifest := cls.read(folder)) is not None:
            return manifest
        for job in jobs_of_tasks(folder).values():
            return job
        return cls.read(folder)  # the tasks may have finished just now

    @classmethod
    def read(cls, folder: Source) -> Manifest | None:
        path = f"{folder}/{MANIFEST}"
        try:
            with folder.child(MANIFEST).open() as file:
                return cls._from_json(json.loads(file.read()))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise FileError(f"Can't read {path}: {error}") from None
        except NewerFormatError as error:
            raise NewerFormatError(f"{path}: {error}") from None
        except _ERRORS_OF_DAMAGE as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InvalidValueError(
                *(f"{path} is damaged: {reason}. Pack again. Pass ", Arg("overwrite", True)),
                " to replace the folder.",
            ) from None

    @classmethod
    def _from_json(cls, given: Any) -> Manifest:
        require_known_format(msgspec.convert(given, _StoredVersion).format_version)
        stored = msgspec.convert(given, _StoredManifest)
        settings = Settings.from_json(stored.options, stored.splits_files, stored.rules)
        report = report_from_json(stored.report) if stored.finished else None
        parts = {part.name: part for part in stored.parts}
        return cls(
            settings,
            stored.inputs,
            parts,
            report,
            stored.origins,
            stored.failed,
            stored.columns,
            stored.input_rows,
            stored.tasks,
        )


def jobs_of_tasks(folder: Source) -> dict[str, Manifest]:
    """The jobs that have a ticket in the folder, by name. See `tasks.py`."""
    try:
        tickets = folder.child(TICKETS).sizes()
    except FileError:
        if folder.child(TICKETS).exists():
            raise
        return {}  # removed during the listing
    names = {ticket.partition(".")[0] for ticket in tickets if not ticket.startswith(".")}
    jobs = {name: Manifest.read(folder.child(TASKS).child(name)) for name in sorted(names)}
    return {name: job for name, job in jobs.items() if job is not None}


def inputs_of(files: Sequence[File], settings: Settings) -> list[Input]:
    """The records of the files, in the form of the release that began the job."""
    names = InputNames.of(files)

    def record(file: File) -> Input:
        sha256 = sha256_of(file) if file.modified_ns is None else None
        beside = [(one.size, one.modified_ns, one.sha256) for one in map(record, file.companions)]
        companions = digest(beside) if beside else None
        recorded = Input(file.name, file.size, file.modified_ns, sha256, companions)
        short_name = names.short(file.name)
        if short_name == file.name or settings.old_release:
            return recorded
        return replace(recorded, path=short_name, ends=_digest_of_ends(file))

    return list(map_in_order(record, files))


def sha256_of(file: File) -> str:
    return _listed_sha256(file) or checksum_of(file)


def _digest_of_ends(file: File) -> str:
    with reading(file), file.open() as stream:
        first = stream.read(_END_BYTES)
        stream.seek(max(stream.size() - _END_BYTES, 0))
        return hashlib.sha256(first + stream.read(_END_BYTES)).hexdigest()[:16]


def refuse_unidentified(files: Sequence[File]) -> None:
    """Refuse, for a task, a file that only reading all of it would identify."""
    for file in files:
        if file.modified_ns is None and not _listed_sha256(file):
            raise InvalidValueError(
                *(f"{file.name} has no modification time, so each ", Arg("task"), " would read "),
                "all of it for a checksum. Copy the source to a disk or an object store.",
            )


def digest_of_inputs(inputs: Sequence[Input]) -> str:
    return digest([recorded.to_json() for recorded in inputs])


def _listed_sha256(file: File) -> str | None:
    """The checksum that the Hugging Face Hub lists for a large file."""
    with reading(file):
        lfs = file.fsspec.info(file.path).get("lfs") if file.fsspec else None
    return lfs and lfs["sha256"]


def checksum_of(file: File) -> str:
    with reading(file), file.open() as stream:
        return checksum(stream)


def part_name(number: int, count: int) -> str:
    """The name of one of `count` parts. All names have one length, so that they sort in order."""
    width = max(len(str(count - 1)), 5)
    return f"part-{number:0{width}d}.parquet"


def checksum(stream: BinaryIO) -> str:
    sha256 = hashlib.sha256()
    while block := stream.read(1 << 20):
        sha256.update(block)
    return sha256.hexdigest()


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
