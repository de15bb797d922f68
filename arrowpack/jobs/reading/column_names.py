"""The column names that a job on text looks for. A CSV file's header is found by them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from arrowpack.sources.base import ColumnNames, File
from arrowpack.storage.settings import Settings
from arrowpack.text.options import TextOptions
from arrowpack.text.rows import FORMATS
from arrowpack.text.rows.row_reader import ARGUMENTS
from arrowpack.text.rows.unread import SAMPLE_COLUMNS


def with_column_names(files: Sequence[File], text: TextOptions, settings: Settings) -> list[File]:
    wanted = _wanted(text, settings)
    return [replace(file, format=file.format.looking_for(wanted)) for file in files]


def _wanted(text: TextOptions, settings: Settings) -> ColumnNames:
    known: list[str] = []
    samples: list[tuple[str, ...]] = []
    for format_type in FORMATS:
        row_format = format_type(text)
        known += row_format.columns
        sufficient = [(name,) for name in row_format.required if row_format.fits([name])]
        samples += sufficient or [row_format.required]
    known += [ARGUMENTS, *sorted(SAMPLE_COLUMNS)]

    options = settings.options
    given = [*text.named_columns().values(), *text.keep, *(settings.columns or ())]
    given += [*options.carry, *dict(options.budgets)]
    if options.group_by:
        given.append(options.group_by)
    return ColumnNames(tuple(dict.fromkeys(known)), tuple(dict.fromkeys(given)), tuple(samples))
