"""`_arrowpack.json`: what a job was asked, and what it has written. See docs/format.md."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from arrowpack.atomic import atomically
from arrowpack.columns.schema import FORMAT_VERSION, require_known_format
from arrowpack.errors import FileError, InvalidValueError, NewerFormatError
from arrowpack.files.sources import File
from arrowpack.files.writer import writing
from arrowpack.fingerprint import version
from arrowpack.options import Options, column_names, integer
from arrowpack.report import Report, report_from_json
from arrowpack.windows import parse_window

MANIFEST = "_arrowpack.json"
PART = re.compile(r"part-[0-9]{5,}\.parquet")

_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    """With the inputs, all that decides a job's output."""

    options: Options
    window: int | None
    """None plans the whole corpus at once."""
    shard_size: int
    columns: tuple[str, ...] | None = None
    transform: str | None = None

    def to_json(self) -> dict[str, Any]:
        options = replace(self.options, overflow=self.options.overflow or "truncate")
        values = {**options.to_json(), **vars(self), "window": self.window or "all"}
        del values["options"]
        return dict(json.loads(json.dumps(values)))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Settings:
        values = dict(stored)
        window = parse_window(values.pop("window"))
        shard_size = integer("shard_size", values.pop("shard_size"), 1)
        columns, transform = values.pop("columns"), values.pop("transform")
        options = Options.parse(values.pop("seq_length"), values.pop("strategy"), values)
        kept = None if columns is None else tuple(column_names("columns", columns))
        return cls(options, window, shard_size, kept, transform)

    def difference(self, earlier: Settings) -> str | None:
        now, before = self.to_json(), earlier.to_json()
        for name, value in now.items():
            if value != before[name]:
                return f"{name} was {before[name]!r}, and is now {value!r}"
        return None


@dataclass(frozen=True)
class Input:
    path: str
    size: int
    modified_ns: int | None


@dataclass(frozen=True)
class Written:
    """A finished part."""

    name: str
    size: int
    sha256: str
    packs: int


@dataclass
class Manifest:
    settings: Settings
    inputs: list[Input]
    parts: dict[str, Written] = field(default_factory=dict)
    report: Report | None = None
    """Only a finished job has one."""

    def difference(self, earlier: Manifest) -> str | None:
        """In words, how this job isn't the earlier one."""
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
    def load(cls, folder: Path) -> Manifest | None:
        path = folder / MANIFEST
        try:
            return cls._from_json(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise FileError(f"Can't read {path}: {error.strerror}.") from None
        except NewerFormatError as error:
            raise NewerFormatError(f"{path}: {error}") from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InvalidValueError(
                f"{path} is damaged: {reason}. Pack again with overwrite=True."
            ) from None

    @classmethod
    def _from_json(cls, stored: Any) -> Manifest:
        require_known_format(_a(int, _a(dict, stored)["format_version"]))
        inputs = [
            Input(_a(str, item["path"]), _a(int, item["size"]), item["modified_ns"])
            for item in _a(list, stored["inputs"])
        ]
        parts = [
            Written(
                item["name"], _a(int, item["size"]), _a(str, item["sha256"]), _a(int, item["packs"])
            )
            for item in _a(list, stored["parts"])
        ]
        for part in parts:
            if not PART.fullmatch(part.name):
                raise ValueError(f"{part.name!r} is no name of a part")
        return cls(
            Settings.from_json(_a(dict, stored["options"])),
            inputs,
            {part.name: part for part in parts},
            report_from_json(stored["report"]) if _a(bool, stored["finished"]) else None,
        )


def inputs_of(files: Sequence[File]) -> list[Input]:
    return [Input(file.name, file.size, file.modified_ns) for file in files]


def part_name(number: int, count: int) -> str:
    """As wide as the last one needs, so that names sort in order."""
    return f"part-{number:0{max(len(str(count - 1)), 5)}d}.parquet"


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _a(kind: type[_T], value: object) -> _T:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} stands where a {kind.__name__} should")
    return value
