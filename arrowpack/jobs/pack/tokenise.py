"""How a job tokenises: the stored record in `Settings.transform`, and the stage."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import as_arrow, as_numpy, lengths_of, list_array
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.groups import run_offsets
from arrowpack.errors import (
    Arg,
    InvalidValueError,
    NewerFormatError,
    RowError,
    counting_rows_from,
    naming,
)
from arrowpack.jobs.pack.tokenizer_folders import folder_of, name_to_store
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.stages import Ledger, Stage
from arrowpack.options import Options
from arrowpack.sources.base import Batch, Batches
from arrowpack.storage.settings import CURRENT_RULES, RULES, Settings
from arrowpack.text.encoder import Bounds, Encoder
from arrowpack.text.length_limit import too_long
from arrowpack.text.options import TEXT_OPTIONS, TextOptions
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.plain import PlainText
from arrowpack.text.switches import ALL_UNKNOWN
from arrowpack.text.tokenised import RowFacts, Tokenised
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints, offsets_of, ranges

CUTS_ONLY_TEXT = "cuts_only_text"
"""A key of `transform`: the job has other rows than plain text, and wasn't given `overflow`."""
_OLD_DEFAULTS: dict[str, Any] = {"special_tokens": "control", "reasoning": "drop"}
"""The defaults of releases 0.2 and 0.3."""
_NOT_STORED = {"engine", "trust_remote_code"}
"""`engine` doesn't change the ids. Whoever reads the job must choose `trust_remote_code` again."""
_NOT_OPTIONS = {"tokenizer", "tokenizer_sha256", "row_format", "date", RULES, CUTS_ONLY_TEXT}


def with_defaults_of(settings: Settings, text: TextOptions) -> TextOptions:
    """Fill in the defaults of the release that began the job."""
    if settings.old_release:  # it ignored every key that it didn't know
        text = replace(text, ignore_keys=text.ignore_keys or (ALL_UNKNOWN,))
    if not settings.has_early_defaults:
        return text
    return replace(text, **{name: vars(text)[name] or old for name, old in _OLD_DEFAULTS.items()})


def transform_of(encoder: Encoder, settings: Settings) -> dict[str, Any]:
    """The record of how the job tokenises. Part keys depend on the order of its keys.

    `settings` must have the packing options as the user gave them.
    """
    defaults = vars(with_defaults_of(settings, TextOptions()))
    transform: dict[str, Any] = {
        "tokenizer": name_to_store(encoder.tokenizer.name, encoder.tokenizer.sha256),
        "tokenizer_sha256": encoder.tokenizer.sha256,
        "row_format": "+".join(row_format.name for row_format in encoder.reader.formats),
    }
    for name, value in vars(encoder.options).items():
        if name not in _NOT_STORED and value != defaults[name]:
            transform[name] = value
    if settings.old_release == "0.2":  # it stored none of the keys below
        return transform
    if encoder.date:
        transform["date"] = encoder.date
    transform[RULES] = settings.rules
    has_answers = encoder.row_format.mask is not None
    if has_answers and settings.options.overflow is None and not settings.has_early_defaults:
        transform[CUTS_ONLY_TEXT] = True
    return transform


def stored_options(settings: Settings, **given: Any) -> TextOptions:
    """The options with which a stored job tokenised, changed by those that are `given`."""
    stored = settings.text or {}
    options = {name: stored[name] for name in stored.keys() - _NOT_OPTIONS}
    unknown = [f"the option {name!r}" for name in options.keys() - TEXT_OPTIONS.keys()]
    if settings.rules > CURRENT_RULES:
        unknown.append("newer rules for rows")
    if unknown:
        raise NewerFormatError(f"The job used {unknown[0]}. To read it, upgrade arrowpack.")
    return with_defaults_of(settings, TextOptions.parse(options | given))


def stored_tokenizer(
    settings: Settings,
    given: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Tokenizer:
    """The tokenizer of a job: `given`, or else the one that it names. Its content must match."""
    stored = settings.tokenizer or {}
    is_given = given is not None
    if not is_given:
        given = folder_of(stored.get("tokenizer", ""), stored.get("tokenizer_sha256", ""))
        revision = revision or stored.get("revision")
    if not given:
        raise InvalidValueError("The job doesn't name its tokenizer. Pass ", Arg("tokenizer"), ".")
    try:
        tokenizer = Tokenizer.load(given, revision, trust_remote_code)
    except InvalidValueError as error:
        if is_given:
            raise
        raise InvalidValueError(
            *(*error.parts, "\nThat is the tokenizer that the job used. If it has moved, pass "),
            *(Arg("tokenizer"), "."),
        ) from None
    if stored.get("tokenizer_sha256", tokenizer.sha256) != tokenizer.sha256:
        raise InvalidValueError(
            f"{tokenizer.name} isn't the tokenizer that the job used: its content differs. Name "
            "the right one with ",
            Arg("tokenizer"),
            ".",
        )
    return tokenizer


@dataclass(frozen=True)
class Tokenise(Stage):
    """Turns rows of text into sequences of token ids."""

    encoder: Encoder
    options: Options | None = None
    """How the sequences will be packed."""
    cuts_only_text: bool = False
    """Whether a row that doesn't fit a pack is bad, unless it is plain text and can be split."""

    @property
    def sequences_per_row(self) -> int:
        return self.encoder.row_format.sequences_per_row

    @property
    def adds_sequences(self) -> bool:
        text = self.encoder.options
        has_chats = self.encoder.row_format.mask is not None and self.sequences_per_row == 1
        return has_chats and text.reasoning != "drop" and text.train_on != "all"

    def apply(self, batches: Batches, ledger: Ledger) -> Batches:
        row_format = self.encoder.row_format
        options = self.options
        first_row = ledger.first_row
        first_sequence = ledger.first_sequence
        for kept, share, records, _ in batches:
            found = self.encoder.encode(records, kept, first_row)
            if options and self.cuts_only_text:
                found = found.with_errors(_long_rows(found, options))
            ledger.skip(found.errors, first_row)
            self._count(found.good_rows, ledger)
            if self.adds_sequences:
                added = first_sequence + 1 + np.flatnonzero(np.diff(found.rows) == 0)
                ledger.added += added.tolist()
            table = found.table
            if row_format.mask and options and options.keep_last and options.truncates:
                with counting_rows_from(first_sequence):
                    table = _with_kept_ends_masked(table, row_format, options)
            first_row += len(kept)
            first_sequence += len(table)
            yield Batch(table, share)

    def _count(self, rows: list[RowFacts], ledger: Ledger) -> None:
        counts = Counter(row.row_format for row in rows)
        names = [row_format.name for row_format in self.encoder.reader.formats]
        ledger.count(
            row_formats={name: counts[name] for name in names},
            columns_unread=self.encoder.reader.unread,
            eos_token=self.encoder.eos_token if any(row.got_eos for row in rows) else None,
            sequences_with_special_tokens=sum(row.has_special for row in rows),
            notes=Counter(note for row in rows for note in row.notes),
        )


def tokenised(rows: Corpus, encoder: Encoder, settings: Settings | None = None) -> Corpus:
    """The corpus with the stage that tokenises. Without `settings`, no row is too long."""
    stage = Tokenise(replace(encoder, bounds=Bounds(may_spill=True)))
    if settings is not None:
        options = settings.options
        cuts_only_text = CUTS_ONLY_TEXT in (settings.text or ())
        refuses = cuts_only_text or options.overflow == "error"
        max_tokens = options.max_piece_length if refuses else None
        bounds = Bounds(max_tokens, splits_text=options.overflow == "split", may_spill=True)
        stage = Tokenise(replace(encoder, bounds=bounds), options, cuts_only_text)
    with naming(rows.files[0].name):
        return rows.then(stage, encoder.schema(rows.schema))


def _long_rows(found: Tokenised, options: Options) -> list[RowError]:
    """An error for each row that doesn't fit a pack, and that can't be split."""
    sizes = options.aligned(lengths_of("input_ids", found.table["input_ids"]))
    needed = np.zeros(len(found.facts), np.int64)
    if options.group_by is None:
        np.maximum.at(needed, found.rows, sizes)
    else:  # the sequences of a row share one pack
        if options.share_prefixes:
            sizes = sizes - _shared_within_rows(found, sizes, options)
        np.add.at(needed, found.rows, sizes)
    errors = []
    for row in np.flatnonzero(needed > options.max_piece_length).tolist():
        if options.overflow == "split" and found.facts[row].row_format == PlainText.name:
            continue
        cause = too_long(f"{needed[row]:,}", options.max_piece_length)
        errors.append(RowError("Can't pack", row, ". ", *cause))
    return errors


def _shared_within_rows(found: Tokenised, lengths: Ints, options: Options) -> Ints:
    """What each sequence takes from the one before it, if that is of the same row."""
    prefixes = Sequences(found.table, options).find_prefixes()
    return prefixes.shared(np.arange(len(lengths)), lengths, run_offsets(found.rows))


def _with_kept_ends_masked(table: pa.Table, row_format: RowFormat, options: Options) -> pa.Table:
    """Mask the ends that `keep_last` keeps of truncated sequences.

    The text before them is gone, so they would teach the model to stop in mid-sentence.
    """
    if options.group_by not in (None, row_format.group_by):
        raise InvalidValueError(
            *(Arg("keep_last"), " can't be used with ", Arg("group_by"), " on text that has a "),
            "loss mask. Leave one of the two out.",
        )
    mask = row_format.mask
    sequences = Sequences(table, options)
    pieces = sequences.cut()
    truncated = pieces.take(np.flatnonzero(pieces.lengths < sequences.lengths[pieces.rows]))
    offsets = offsets_of(sequences.lengths)
    tails = np.minimum(truncated.lengths, options.keep_last)
    values = as_numpy(table[mask].combine_chunks().flatten()).copy()
    values[ranges(offsets[truncated.rows + 1] - tails, tails)] = 0
    index = table.schema.get_field_index(mask)
    masked = list_array(table[mask].type, offsets, as_arrow(values))
    return table.set_column(index, table.field(index), masked)
