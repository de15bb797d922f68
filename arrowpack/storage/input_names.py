"""The names by which an output lists its inputs. It can be published, so none is absolute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import PurePath

from arrowpack.report import BadRow, Report
from arrowpack.sources.base import File


@dataclass(frozen=True)
class InputNames:
    """A local file is named by the end of its path, so the name is the same under any mount.

    >>> InputNames(depth=2).short("/home/ada/corpus/en/0.jsonl")
    'en/0.jsonl'
    """

    depth: int
    """How many parts of a path are kept."""

    @classmethod
    def of(cls, files: Sequence[File]) -> InputNames:
        """The shortest names that tell these files apart."""
        paths = {file.name for file in files}
        choices = map(cls, count(1))
        return next(names for names in choices if len({*map(names.short, paths)}) == len(paths))

    def short(self, name: str) -> str:
        """A URI stays whole, and so does a name that is short already."""
        path = PurePath(name)
        return "/".join(path.parts[1:][-self.depth :]) if path.is_absolute() else name

    def shortened(self, report: Report) -> Report:
        """The report as it is stored."""
        return _renamed(report, {row.file: self.short(row.file) for row in report.bad_rows})


def with_full_names(report: Report, files: Sequence[File]) -> Report:
    """The inverse of `InputNames.shortened`, for the caller of a job."""
    if not report.bad_rows:
        return report
    names = InputNames.of(files)
    return _renamed(report, {names.short(file.name): file.name for file in files})


def _renamed(report: Report, names: dict[str, str]) -> Report:
    rows = [BadRow(names.get(row.file, row.file), row.row, row.cause) for row in report.bad_rows]
    return replace(report, bad_rows=rows)
