"""`Inputs`: a job's source files, and how they become a corpus of tokens or of text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from arrowpack.core.columns.schema import require_column, require_unique
from arrowpack.errors import InvalidValueError, RowError, naming
from arrowpack.jobs.first_jobs import refuse_packs_among_rows
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.formats import text_files, token_files
from arrowpack.jobs.reading.stages import SkipInvalid
from arrowpack.options import Options
from arrowpack.sources.base import ColumnNames, File, Scan, reading
from arrowpack.sources.text import TextFile
from arrowpack.storage.manifest import Input
from arrowpack.storage.settings import Settings
from arrowpack.text.encoder import Encoder
from arrowpack.text.options import TextOptions
from arrowpack.text.rows import FORMATS
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.row_reader import ARGUMENTS, detect_formats, stored_formats
from arrowpack.text.rows.unread import SAMPLE_COLUMNS
from arrowpack.text.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Inputs:
    """The source files of a job, and how many of their rows may be bad."""

    files: list[File]
    max_bad_rows: int = 0
    recorded: Sequence[Input] = ()
    """The files as a manifest lists them. They are recorded before reading, so a change shows."""

    def tokens(self, settings: Settings, scan: Scan) -> Corpus:
        files = token_files(self.files, settings)
        corpus = Corpus.open(files, settings.columns, scan, settings.split_size)
        if settings.repacked is None:
            refuse_packs_among_rows(corpus)
        corpus = self._allowing_bad_rows(corpus, settings.options)
        return corpus.then(SkipInvalid(settings.options)) if self.max_bad_rows else corpus

    def text(
        self,
        settings: Settings,
        scan: Scan,
        tokenizer: Tokenizer,
        text: TextOptions,
        stored: Mapping[str, Any],
    ) -> tuple[Corpus, Encoder]:
        """Rows of text, and their encoder. `stored` may have an earlier job's formats and date."""
        files = _with_column_names(text_files(self.files, settings), text, settings)
        columns = settings.columns

        def formats(names: Sequence[str], *of_files: Sequence[str]) -> tuple[RowFormat, ...]:
            if "row_format" in stored:
                return stored_formats(stored["row_format"], text)
            with naming(files[0].name):
                return detect_formats(names, text, of_files)

        kept = [*text.keep]
        if columns is not None:
            read = {name for row_format in formats(columns) for name in row_format.columns}
            kept += (name for name in columns if name not in read)
        kept += _named_columns(settings.options, text, files)
        text = replace(text, keep=tuple(dict.fromkeys(kept)))
        rows = Corpus.open(files, text.keep, scan, settings.split_size, is_text=True)
        rows = self._allowing_bad_rows(rows, settings.options)

        names_by_file = rows.found_columns.values()
        present = list(dict.fromkeys(name for names in names_by_file for name in names))
        if columns is not None:
            present = [name for name in columns if name in present]
        found = formats(columns) if columns else formats(present, *names_by_file)
        encoder = Encoder.of(tokenizer, found, present, stored.get("date"))
        if any(isinstance(file.format, TextFile) for file in files):
            encoder = replace(encoder, reads_whole_files=True)
        for file, names in rows.found_columns.items():
            with naming(file.name):
                _require_readable(names, encoder)
        return rows.reading(records=encoder.reader.columns), encoder

    def _allowing_bad_rows(self, corpus: Corpus, options: Options) -> Corpus:
        has_groups = options.group_by in corpus.schema.names
        return corpus.reading(max_bad_rows=self.max_bad_rows, has_groups=has_groups)


def _with_column_names(files: Sequence[File], text: TextOptions, settings: Settings) -> list[File]:
    """Tell each file's format which columns the job looks for. CSV finds its header by them."""
    wanted = _wanted_columns(text, settings)
    return [replace(file, format=file.format.looking_for(wanted)) for file in files]


def _wanted_columns(text: TextOptions, settings: Settings) -> ColumnNames:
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


def _named_columns(options: Options, text: TextOptions, files: Sequence[File]) -> list[str]:
    """The source columns that `carry`, `budgets` and `group_by` name.

    The column of `group_by` is left out if the row format adds it.
    """
    names = [*options.carry, *dict(options.budgets)]
    if options.group_by is None:
        return names
    adding = [kind(text) for kind in FORMATS if kind.group_by == options.group_by]
    is_added = any(row_format.fits(_first_columns(files)) for row_format in adding)
    return names if is_added else [*names, options.group_by]


def _require_readable(names: Sequence[str], encoder: Encoder) -> None:
    require_unique([name for name in names if name in encoder.reader.columns])
    if not encoder.reader.fits(names):
        if detect_formats(names, encoder.options)[0].name != encoder.row_format.name:
            raise InvalidValueError(
                f"Its rows have the columns {list(names)!s:.500}, but this job reads the format "
                f"{encoder.row_format.name!r}. Prepare the file in a job of its own."
            )
        for name in encoder.row_format.required:
            require_column(names, name, None)


def _first_columns(files: Sequence[File]) -> list[str]:
    """The columns of the first row."""
    for file in files:
        try:
            with reading(file):
                if (names := file.format.column_names(file)) is not None:
                    return names
        except RowError as error:
            raise InvalidValueError(f"{file.name}: ", *error.parts) from None
    raise InvalidValueError(f"{files[0].name} is empty, so there is nothing to read.")
