"""`_arrowpack.json`: a job's settings and inputs, and what it has written. See docs/format.md."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from arrowpack.columns.schema import FORMAT_VERSION, require_known_format
from arrowpack.errors import Arg, FileError, InvalidValueError, NewerFormatError
from arrowpack.formats.base import File
from arrowpack.report import Report, report_from_json
from arrowpack.storage.settings import Settings
from arrowpack.storage.sources import Source
from arrowpack.util.atomic import atomically, writing
from arrowpack.util.fingerprint import version

MANIFEST = "_arrowpack.json"
PART = re.compile(r"part-[0-9]{5,}\.parquet")

_T = TypeVar("_T")


@dataclass(frozen=True)
class Input:
    path: str
    size: int
    modified_ns: int | None


@dataclass(frozen=True)
class PartRecord:
    """A finished part."""

    name: str
    size: int
    sha256: str
    packs: int


@dataclass
class Manifest:
    settings: Settings
    inputs: list[Input]
    parts: dict[str, PartRecord] = field(default_factory=dict)
    report: Report | None = None
    """Only a finished job has one."""

    def difference(self, earlier: Manifest) -> str | None:
        """Describe how this job differs from the earlier one, if it does."""
        before = {item.path: item for item in earlier.inputs}
        for item in self.inputs:
            if item.path not in before:
                return f"{item.path} wasn't among its inputs"
            if before.pop(item.path) != item:
                return f"{item.path} has changed since"
        if before:
            return f"{next(iter(before))} was among its inputs"
        if self.inputs != earlier.inputs:
            return "its inputs were in another order"
        return self.settings.difference(earlier.settings)

    def save(self, folder: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "arrowpack_version": version(),
            "finished": self.report is not None,
            "options": self.settings.to_json(),
            "report": self.report and asdict(self.report),
            "inputs": [vars(item) for item in self.inputs],
            "parts": [vars(self.parts[name]) for name in sorted(self.parts)],
        }
        with writing(folder / MANIFEST), atomically(folder / MANIFEST, durable=True) as partial:
            partial.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Source) -> Manifest | None:
        path = f"{folder}/{MANIFEST}"
        try:
            with folder.filesystem.open_input_file(f"{folder.path}/{MANIFEST}") as file:
                return cls._from_json(json.loads(file.read()))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise FileError(f"Can't read {path}: {error}") from None
        except NewerFormatError as error:
            raise NewerFormatError(f"{path}: {error}") from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InvalidValueError(
                f"{path} is damaged: {reason}. Pack again with ", Arg("overwrite", True), "."
            ) from None

    @classmethod
    def _from_json(cls, stored: Any) -> Manifest:
        require_known_format(_typed(int, _typed(dict, stored)["format_version"]))
        inputs = [
            Input(_typed(str, item["path"]), _typed(int, item["size"]), item["modified_ns"])
            for item in _typed(list, stored["inputs"])
        ]
        parts = [
            PartRecord(
                item["name"],
                _typed(int, item["size"]),
                _typed(str, item["sha256"]),
                _typed(int, item["packs"]),
            )
            for item in _typed(list, stored["parts"])
        ]
        for part in parts:
            if not PART.fullmatch(part.name):
                raise ValueError(f"{part.name!r} isn't the name of a part")
        return cls(
            Settings.from_json(_typed(dict, stored["options"])),
            inputs,
            {part.name: part for part in parts},
            report_from_json(stored["report"]) if _typed(bool, stored["finished"]) else None,
        )


def inputs_of(files: Sequence[File]) -> list[Input]:
    return [Input(file.name, file.size, file.modified_ns) for file in files]


def part_name(number: int, count: int) -> str:
    """All numbers have the same width, so that names sort in order."""
    return f"part-{number:0{max(len(str(count - 1)), 5)}d}.parquet"


def checksum(stream: BinaryIO) -> str:
    sha256 = hashlib.sha256()
    while block := stream.read(1 << 20):
        sha256.update(block)
    return sha256.hexdigest()


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _typed(expected: type[_T], value: object) -> _T:
    if type(value) is not expected:
        raise TypeError(f"{value!r:.40} should be a {expected.__name__}")
    return value
