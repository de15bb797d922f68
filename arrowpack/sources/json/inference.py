"""One schema for all JSON files of a job, from all their rows."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial, reduce
from operator import or_
from typing import NamedTuple, NoReturn

from arrowpack.errors import LEAVE_OUT, InvalidValueError, RowError, naming
from arrowpack.sources.base import File, Inferred, Scan, Tick, Unit, reading
from arrowpack.sources.json.columns import converted
from arrowpack.sources.json.lines import map_lines, read_lines
from arrowpack.sources.json.types import ConflictError, Seen


class Survey(NamedTuple):
    """What the first pass found in some rows."""

    rows: int
    columns: Seen
    """The rows, as objects with the selected columns."""
    names: list[str]
    error: RowError | None
    """The first row that isn't JSON. The job reports it when it gets there."""

    def then(self, later: Survey) -> Survey:
        """The survey of these rows and the later rows together."""
        error = self.error
        if error is None and later.error is not None:
            error = later.error.at(self.rows + later.error.row)
        names = list(dict.fromkeys(self.names + later.names))
        return Survey(self.rows + later.rows, self.columns | later.columns, names, error)


def infer(units: Sequence[Unit], columns: Sequence[str] | None, scan: Scan) -> Inferred:
    counted: dict[Unit, Unit] = {}
    surveys: list[Survey] = scan(partial(_survey, columns), units)
    rows: dict[File, int] = {}
    names: dict[File, list[str]] = {}
    errors: dict[File, RowError] = {}
    for unit, survey in zip(units, surveys, strict=True):
        first = rows.get(unit.file, 0)
        if survey.rows:
            counted[unit] = unit._replace(first_row=first, rows=survey.rows)
            rows[unit.file] = first + survey.rows
        if survey.names or (survey.rows and survey.error is None):
            names[unit.file] = list(dict.fromkeys(names.get(unit.file, []) + survey.names))
        if survey.error is not None:
            errors.setdefault(unit.file, survey.error.at(first + survey.error.row))

    seen = reduce(or_, (survey.columns for survey in surveys), Seen())
    found_all_columns = bool(names) and seen.fields.keys() >= set(columns or ())
    if errors and not found_all_columns:
        file, error = next(iter(errors.items()))
        with naming(file.name):
            raise error
    if _conflict(seen):
        before = Seen()
        for unit, survey in zip(units, surveys, strict=True):
            if _conflict(before | survey.columns):
                _raise_conflict(counted[unit], columns, before)
            before |= survey.columns
    return Inferred(seen.schema(), counted, names)


def _survey(columns: Sequence[str] | None, unit: Unit, tick: Tick) -> Survey:
    def survey_of(lines: list[bytes], share: float) -> Survey:
        (seen, names), errors = converted(lines, lambda block: (block.seen(columns), block.names))
        tick(share, 0)
        return Survey(len(lines), seen, names, errors[0] if errors else None)

    total = Survey(0, Seen(), [], None)
    try:
        with reading(unit.file):
            for survey in map_lines(survey_of, unit):
                total = total.then(survey)
    except RowError as error:
        total = total.then(Survey(1, Seen(), [], error))
    return total


def _conflict(seen: Seen) -> ConflictError | None:
    try:
        seen.schema()
    except ConflictError as error:
        return error
    return None


def _raise_conflict(unit: Unit, columns: Sequence[str] | None, before: Seen) -> NoReturn:
    """Read the unit again, to find the first row that doesn't fit those before it."""
    row = unit.first_row

    def with_rows(lines: list[bytes]) -> Seen:
        seen, _ = converted(lines, lambda block: block.seen(columns))
        return before | seen

    def has_conflict(lines: list[bytes], last: int) -> bool:
        return _conflict(with_rows(lines[: last + 1])) is not None

    for lines, _ in read_lines(unit):
        if _conflict(with_rows(lines)):
            at = bisect_left(range(len(lines)), True, key=partial(has_conflict, lines))
            path, reason = (_conflict(with_rows(lines[: at + 1])) or ConflictError()).args
            raise InvalidValueError(
                f"{unit.file.name}: Column {path!r} has {reason}, from row {row + at} on. Fix that "
                "row.",
                *LEAVE_OUT,
            )
        before = with_rows(lines)
        row += len(lines)
    raise InvalidValueError(f"{unit.file.name} changed while it was being read.")
