"""The stage that tokenises a job's rows as they are read, and how the manifest records it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.columns.index import as_arrow, as_numpy, list_array
from arrowpack.columns.sequences import Sequences
from arrowpack.errors import Arg, InvalidValueError, NewerFormatError, RowError, naming
from arrowpack.formats.base import Batch, Batches, File, reading
from arrowpack.jobs.reading.stage import Tally
from arrowpack.options import Options
from arrowpack.storage.settings import Settings
from arrowpack.text.encoder import Encoder
from arrowpack.text.options import TEXT_OPTIONS, TextOptions
from arrowpack.text.rows import detect_format, stored_format
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import offsets_of, ranges


def column_names(files: Sequence[File]) -> tuple[File, list[str]]:
    """The first file that has rows, and its columns."""
    for file in files:
        try:
            with reading(file):
                if (names := file.format.column_names(file)) is not None:
                    return file, names
        except RowError as error:
            raise InvalidValueError(f"{file.name}: ", *error.parts) from None
    raise InvalidValueError(f"{files[0].name} is empty, so there is nothing to read.")


def new_encoder(
    files: Sequence[File],
    tokenizer: Any,
    text: TextOptions,
    columns: Sequence[str] | None = None,
    format_name: str | None = None,
) -> Encoder:
    """Detect the row format, unless it is named. Of `columns`, those without text are kept."""
    if format_name is not None:
        row_format = stored_format(format_name, text)
    else:
        file, names = column_names(files)
        with naming(file.name):
            row_format = detect_format(names if columns is None else columns, text)
    if columns is None:
        return Encoder(Tokenizer.load(tokenizer), row_format)
    hidden = tuple(name for name in row_format.columns if name not in columns)
    encoder = Encoder(Tokenizer.load(tokenizer), replace(row_format, hidden=hidden))
    return encoder.keeping([name for name in columns if name not in row_format.columns])


def stored_tokenizer(settings: Settings, given: Any = None) -> Tokenizer:
    """The tokenizer of a job: `given`, or else the one that it names. Its content must match."""
    stored = settings.text or {}
    if given is None and not stored.get("tokenizer"):
        raise InvalidValueError("The job doesn't name its tokenizer. Pass ", Arg("tokenizer"), ".")
    tokenizer = Tokenizer.load(stored["tokenizer"] if given is None else given)
    if stored.get("tokenizer_sha256", tokenizer.sha256) != tokenizer.sha256:
        raise InvalidValueError(
            f"{tokenizer.name} isn't the tokenizer that the job used: its content differs. Name "
            "the right one with ",
            Arg("tokenizer"),
            ".",
        )
    return tokenizer


@dataclass(frozen=True)
class Tokenise:
    encoder: Encoder
    options: Options | None = None
    """How the sequences will be packed."""

    @property
    def sequences_per_row(self) -> int:
        return self.encoder.row_format.sequences_per_row

    def apply(self, batches: Batches, first_row: int, shard_name: str, tally: Tally) -> Batches:
        row_format, options = self.encoder.row_format, self.options
        for kept, share, records in batches:
            try:
                table, special_rows = self.encoder.encode(records, kept, first_row)
                if row_format.mask and options and options.keep_last and options.truncates:
                    table = _with_kept_ends_masked(table, row_format, options)
            except RowError as error:
                raise error.at((first_row + error.row) * self.sequences_per_row) from None
            first_row += len(kept)
            tally.special_rows += special_rows
            yield Batch(table, share)

    def only(self, names: Sequence[str]) -> None:
        return None

    def to_json(self) -> dict[str, Any]:
        """The engine is left out, since it doesn't change the ids."""
        tokenizer, text = self.encoder.tokenizer, vars(self.encoder.options)
        return {
            "tokenizer": tokenizer.name,
            "tokenizer_sha256": tokenizer.sha256,
            "row_format": self.encoder.row_format.name,
            **{
                name: value
                for name, value in text.items()
                if name != "engine" and value != TEXT_OPTIONS[name].default
                if (name, value) != ("special_tokens", "control")
            },
        }

    @classmethod
    def from_settings(
        cls, settings: Settings, files: Sequence[File], tokenizer: Any, engine: str
    ) -> Tokenise:
        stored: Mapping[str, Any] = settings.text or {}
        given = {name: stored[name] for name in stored.keys() - _NOT_OPTIONS}
        for name in given.keys() - TEXT_OPTIONS.keys():
            raise NewerFormatError(
                f"The job used the option {name!r}. To read it, upgrade arrowpack."
            )
        text = TextOptions.parse({**given, "engine": engine})
        auto = stored_tokenizer(settings, tokenizer).auto
        encoder = new_encoder(files, auto, text, settings.columns, stored["row_format"])
        return cls(encoder, settings.options)


_NOT_OPTIONS = {"tokenizer", "tokenizer_sha256", "row_format"}


def _with_kept_ends_masked(table: pa.Table, row_format: RowFormat, options: Options) -> pa.Table:
    """Mask the ends that `keep_last` keeps of truncated sequences.

    The text before them is gone, so they would teach the model to stop in mid-sentence.
    """
    if options.group_by not in (None, row_format.group_by):
        raise InvalidValueError(
            *(Arg("keep_last"), " can't be used with ", Arg("group_by"), " on text that has a "),
            "loss mask. Leave one of the two out.",
        )
    sequences, mask = Sequences(table, options), row_format.mask
    pieces = sequences.cut()
    truncated = pieces.take(np.flatnonzero(pieces.lengths < sequences.lengths[pieces.rows]))
    offsets, tails = offsets_of(sequences.lengths), np.minimum(truncated.lengths, options.keep_last)
    values = as_numpy(table[mask].combine_chunks().flatten()).copy()
    values[ranges(offsets[truncated.rows + 1] - tails, tails)] = 0
    at = table.schema.get_field_index(mask)
    return table.set_column(
        at, table.field(at), list_array(table[mask].type, offsets, as_arrow(values))
    )
