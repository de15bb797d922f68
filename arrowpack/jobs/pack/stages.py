"""The stages that come before packing: read, skip or tokenise, choose the split."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from arrowpack.columns.schema import require_column, require_unique
from arrowpack.errors import InvalidValueError, RowError, naming
from arrowpack.formats.base import File, reading
from arrowpack.jobs.pack.column_names import with_column_names
from arrowpack.jobs.pack.holdout import Holdout
from arrowpack.jobs.pack.tokenise import Tokenise
from arrowpack.jobs.pack.transform import CUTS_ONLY_TEXT
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.stage import SkipInvalid
from arrowpack.jobs.runner import Runner
from arrowpack.storage.settings import SPLITS, Settings
from arrowpack.storage.target import Target
from arrowpack.text.encoder import Encoder
from arrowpack.text.options import TextOptions
from arrowpack.text.rows import FORMATS
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.reader import detect_formats, stored_formats
from arrowpack.text.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Reading:
    """The source files of a job, and how to read them."""

    files: list[File]
    settings: Settings
    runner: Runner
    max_bad_rows: int = 0

    def tokens(self) -> Corpus:
        corpus = self._open(self.settings.columns)
        return corpus.then(SkipInvalid(self.settings.options)) if self.max_bad_rows else corpus

    def text(
        self, tokenizer: Tokenizer, text: TextOptions, stored: Mapping[str, Any]
    ) -> tuple[Corpus, Encoder]:
        """Rows of text, and their encoder. `stored` may have an earlier job's formats and date."""
        files = with_column_names(self.files, text, self.settings)
        return replace(self, files=files)._text(tokenizer, text, stored)

    def _text(
        self, tokenizer: Tokenizer, text: TextOptions, stored: Mapping[str, Any]
    ) -> tuple[Corpus, Encoder]:
        def formats(names: Sequence[str], *files: Sequence[str]) -> tuple[RowFormat, ...]:
            if "row_format" in stored:
                return stored_formats(stored["row_format"], text)
            with naming(self.files[0].name):
                return detect_formats(names, text, files)

        columns, kept = self.settings.columns, [*text.keep]
        if columns is not None:
            read = {name for row_format in formats(columns) for name in row_format.columns}
            kept += (name for name in columns if name not in read)
        text = replace(text, keep=tuple(dict.fromkeys(kept + self._named_columns(text))))
        rows = self._open(text.keep, is_text=True)
        present = [*dict.fromkeys(name for own in rows.found_columns.values() for name in own)]
        present = present if columns is None else [name for name in columns if name in present]
        found = formats(columns) if columns else formats(present, *rows.found_columns.values())
        encoder = Encoder.of(tokenizer, found, present, stored.get("date"))
        for file, names in rows.found_columns.items():
            with naming(file.name):
                _require_readable(names, encoder)
        return rows.reading(records=encoder.reader.columns), encoder

    def _open(self, columns: Sequence[str] | None, is_text: bool = False) -> Corpus:
        corpus = Corpus.open(self.files, columns, self.runner, self.settings.split_size, is_text)
        has_groups = self.settings.options.group_by in corpus.schema.names
        return corpus.reading(max_bad_rows=self.max_bad_rows, has_groups=has_groups)

    def _named_columns(self, text: TextOptions) -> list[str]:
        """`carry`, `budgets` and `group_by` name columns of the source, unless it is added."""
        options = self.settings.options
        adding = [one(text) for one in FORMATS if one.group_by and one.group_by == options.group_by]
        is_added = any(one.fits(column_names(self.files)) for one in adding)
        key = None if is_added else options.group_by
        return [*options.carry, *dict(options.budgets), *filter(None, [key])]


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


def column_names(files: Sequence[File]) -> list[str]:
    """Those of the first row."""
    for file in files:
        try:
            with reading(file):
                if (names := file.format.column_names(file)) is not None:
                    return names
        except RowError as error:
            raise InvalidValueError(f"{file.name}: ", *error.parts) from None
    raise InvalidValueError(f"{files[0].name} is empty, so there is nothing to read.")


def tokenised(rows: Corpus, encoder: Encoder, settings: Settings | None = None) -> Corpus:
    stage = Tokenise(encoder)
    if settings is not None:
        stage = Tokenise(encoder, settings.options, CUTS_ONLY_TEXT in (settings.text or ()))
    with naming(rows.files[0].name):
        return rows.then(stage, encoder.schema(rows.schema))


def choose_split(corpus: Corpus, settings: Settings, saved: Target | None = None) -> Corpus:
    """The rows of the split that `settings` name, if they name one."""
    if settings.holdout is None:
        return corpus
    options, is_validation = settings.options, settings.split == SPLITS[1]
    column = corpus.roles(options).column
    return corpus.then(Holdout(settings.holdout, is_validation, options, column, saved))
