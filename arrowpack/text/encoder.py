"""`Encoder`: rows in, a table of tokens and loss masks out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.columns.copying.kernels import INDEX_BITS
from arrowpack.columns.index import as_arrow, list_array
from arrowpack.errors import Arg, BadRowError, InvalidValueError, RowError, warn
from arrowpack.layouts.ragged import copy_runs
from arrowpack.text.cache import cache_for
from arrowpack.text.chat.messages import Chat, too_deep
from arrowpack.text.chat.renderer import Rendered, length_without_end, sources_of, today
from arrowpack.text.chat.template import variables_of
from arrowpack.text.options import TextOptions
from arrowpack.text.rows.base import Completion, Record, RowFormat, Sample
from arrowpack.text.rows.reader import RowReader
from arrowpack.text.tokens.engines import Encoded
from arrowpack.text.tokens.masks import Mask
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints, offsets_of

SPECIAL, ENDED = "special tokens", "ended"
"""Notes that count rows with the string of a special token, and texts that got an end token."""
_EMPTY = Rendered([""], False, False)
_CANT = "Can't tokenise"
_ANY_DATE = "2000-01-01"


class Tokenised(NamedTuple):
    table: pa.Table
    rows: Ints
    """For each sequence, the row that it is from."""
    notes: Counter[str]
    errors: list[RowError]
    """Of the bad rows. Their sequences are empty."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    reader: RowReader
    date: str | None = None
    """The day, if the chat template can write it."""

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        formats: tuple[RowFormat, ...],
        present: Sequence[str],
        date: str | None = None,
    ) -> Encoder:
        options, variables = formats[0].options, frozenset[str]()
        if options.reasoning == "split" and formats[0].sequences_per_row > 1:
            raise InvalidValueError(Arg("reasoning", "split"), " would tear pairs apart.")
        if formats[0].mask is not None:
            sources = sources_of(tokenizer, options.chat_template)
            if not sources and any(one.needs_template for one in formats):
                sources = sources_of(tokenizer, tokenizer.processor_template)
            variables = variables.union(*map(variables_of, sources))
        date = (date or today(tokenizer)) if "strftime_now" in variables else None
        variables -= {"strftime_now", *tokenizer.auto.special_tokens_map}
        encoder = cls(tokenizer, RowReader(formats, tuple(present), variables), date)
        if options.eos_token is not None:
            tokenizer.id_of(options.eos_token)
        return encoder

    @property
    def options(self) -> TextOptions:
        return self.reader.options

    @property
    def row_format(self) -> RowFormat:
        """The one that decides the output's columns."""
        return self.reader.formats[0]

    @cached_property
    def eos_token(self) -> str:
        """What ends a text without a chat template."""
        return self.options.eos_token or self.tokenizer.end_token

    def schema(self, kept: pa.Schema) -> pa.Schema:
        fields = [pa.field("input_ids", pa.list_(pa.int32()))]
        if self.row_format.mask is not None:
            fields.append(pa.field(self.row_format.mask, pa.list_(pa.int8())))
        fields += pa.table(self.row_format.added_columns(0, 0)).schema
        for field in fields:
            if field.name in kept.names:
                raise InvalidValueError(
                    Arg("keep"),
                    f" names {field.name!r}, but tokenising makes a column of that name.",
                )
        return pa.schema([*fields, *kept], kept.metadata)

    def encode(
        self, rows: Sequence[Record | None], kept: pa.Table, first_row: int = 0
    ) -> Tokenised:
        """`kept` has the columns to carry along. `first_row` numbers the rows. None is no row."""
        by_row, noted, errors = self._texts(rows)
        try:
            encoded, mask = self._tokens(texts := [text for own in by_row for text in own])
        except (UnicodeError, TypeError):
            for number, own in enumerate(by_row):
                if error := _unicode_error(own, number):
                    errors[number], noted[number] = error, []
                    by_row[number] = [_EMPTY] * self.row_format.sequences_per_row
            encoded, mask = self._tokens(texts := [text for own in by_row for text in own])
        sources = np.repeat(np.arange(len(rows)), np.fromiter(map(len, by_row), np.int64))
        starts, lengths = self._without_bos(encoded)
        columns = self._with_bos_and_eos(texts, encoded.ids, mask, starts, lengths)
        columns += self.row_format.added_columns(first_row, len(rows)).values()
        if len(texts) > len(rows) and kept.num_columns:
            kept = kept.take(sources)
        table = pa.Table.from_arrays([*columns, *kept.columns], schema=self.schema(kept.schema))
        notes = Counter(note for own in noted for note in own)
        notes[SPECIAL] = len(np.unique(sources[self._has_special(texts, encoded, starts)]))
        notes[ENDED] = sum(text.needs_end and text.has_special is None for text in texts)
        return Tokenised(table, sources, +notes, [errors[number] for number in sorted(errors)])

    def _texts(
        self, rows: Sequence[Record | None]
    ) -> tuple[list[list[Rendered]], list[list[str]], dict[int, RowError]]:
        """The texts and the notes of each row, and the errors by row."""
        noted: list[list[str]] = [[] for _ in rows]
        errors: dict[int, RowError] = {}

        def fail(number: int, error: Exception) -> None:
            cause = error if isinstance(error, BadRowError) else too_deep()
            errors[number], noted[number] = RowError(_CANT, number, ". ", *cause.parts), []

        by_row: list[list[Sample]] = [[] for _ in rows]
        for number, row in enumerate(rows):
            try:
                by_row[number] = [] if row is None else self.reader.samples(row, noted[number])
            except (BadRowError, RecursionError) as error:
                fail(number, error)
        options, chats = self.options, [one for own in by_row for one in own if type(one) is Chat]
        if chats:
            renderer = cache_for(self.tokenizer).renderer(
                options.chat_template, self.date or _ANY_DATE
            )
            renders = dict(zip(map(id, chats), renderer.renders(chats, options), strict=True))
        texts = []
        for number, samples in enumerate(by_row):
            found: list[Rendered] = []
            try:
                for one in samples:
                    if isinstance(one, Chat):
                        found += renderer.texts(one, renders[id(one)], options, noted[number])
                    else:
                        found.append(self._text(one))
            except (BadRowError, RecursionError) as error:
                fail(number, error)
                found = []
            texts.append(found or [_EMPTY] * self.row_format.sequences_per_row)
        return texts, noted, errors

    def _text(self, sample: Completion) -> Rendered:
        parts = ["", "".join(sample)] if self.options.train_on == "all" else list(sample)
        if not any(parts):
            return Rendered(parts, False, False)
        if self.options.special_tokens != "text":
            length = length_without_end(parts[1], self.eos_token)
            parts[1] = parts[1][:length]
        return Rendered(parts, True, True)

    def _tokens(self, texts: Sequence[Rendered]) -> tuple[Encoded, Mask | None]:
        """The ids and the mask. The special tokens that a template wrote stay special."""
        masker = cache_for(self.tokenizer).masker(self.options.engine)
        as_text = self.options.special_tokens == "text"
        quoted_rows = [n for n, one in enumerate(texts) if as_text and one.has_special is not None]
        if len(quoted_rows) == len(texts):
            as_text, quoted_rows = False, [n for n in quoted_rows if texts[n].has_special]
        parts = [text.parts for text in texts]
        for number in quoted_rows:
            parts[number] = [""]
        encoded = masker.engine.encode(["".join(one) for one in parts], as_text)
        if self.row_format.mask is None:
            return encoded, None
        mask = masker.mask(parts, encoded, as_text)
        if not quoted_rows:
            return encoded, mask

        found = [masker.encode_quoted(texts[number].parts) for number in quoted_rows]
        lengths = np.diff(encoded.offsets)
        lengths[quoted_rows] = [len(ids) for ids, _ in found]
        at = np.repeat(encoded.offsets[quoted_rows], lengths[quoted_rows])
        ids, masks = map(np.concatenate, zip(*found, strict=True))
        encoded = Encoded(np.insert(encoded.ids, at, ids), offsets_of(lengths))
        return encoded, np.insert(mask, at, masks)

    def _without_bos(self, encoded: Encoded) -> tuple[Ints, Ints]:
        """Each text's range of ids, without the BOS tokens that the tokenizer will add anyway."""
        starts, stops = encoded.offsets[:-1].copy(), encoded.offsets[1:]
        rows = np.flatnonzero(starts < stops)
        while len(rows := rows[np.isin(encoded.ids[starts[rows]], self.tokenizer.frame[0])]):
            starts[rows] += 1
            rows = rows[starts[rows] < stops[rows]]
        return starts, stops - starts

    def _has_special(
        self, texts: Sequence[Rendered], encoded: Encoded, starts: Ints
    ) -> NDArray[np.bool_]:
        found = np.zeros(len(texts), np.bool_)
        if self.options.special_tokens == "text":
            return found
        special = self.tokenizer.special
        ids = [number for number in special.values() if number != self.tokenizer.unknown_id]
        low, high = min(ids, default=0), max(ids, default=-1)
        at = np.flatnonzero((encoded.ids >= low) & (encoded.ids <= high))
        at = at[np.isin(encoded.ids[at], ids)]
        rows = np.searchsorted(encoded.offsets, at, "right") - 1
        found[rows[at >= starts[rows]]] = True
        for number, text in enumerate(texts):
            if text.has_special is not None:
                found[number] = text.has_special
        return found

    def _with_bos_and_eos(
        self,
        texts: Sequence[Rendered],
        ids: NDArray[np.int32],
        mask: Mask | None,
        starts: Ints,
        lengths: Ints,
    ) -> list[pa.Array]:
        """The token columns, with the start and end tokens around each body."""
        (first, chat_end), eos = self.tokenizer.frame, self.options.eos_token
        text_end = chat_end if eos is None else [self.tokenizer.id_of(eos)]
        last, is_text = (
            chat_end + text_end,
            np.array([one.has_special is None for one in texts], bool),
        )
        needs_end = np.array([text.needs_end for text in texts], np.bool_)
        is_sequence, ends = (
            needs_end | (lengths > 0),
            np.where(is_text, len(text_end), len(chat_end)),
        )
        runs = np.stack([len(first) * is_sequence, lengths, ends * needs_end], axis=1)
        locations = np.full_like(runs, 1 << INDEX_BITS)
        locations[:, 1] = starts
        locations[:, 2] += len(first) + len(chat_end) * is_text
        offsets = offsets_of(runs.sum(axis=1))

        def column(values: NDArray[Any], around: list[int]) -> pa.Array:
            sources = [values, np.array(around, values.dtype)]
            array = as_arrow(copy_runs(sources, locations.ravel(), runs.ravel()))
            return list_array(pa.list_(array.type), offsets, array)

        columns = [column(ids, first + last)]
        if mask is not None:
            locations[:, 2] += len(last) * np.array([text.trains_end for text in texts], np.int64)
            trains_start = int(self.options.train_on == "all")
            columns.append(
                column(mask, [trains_start] * len(first) + [0] * len(last) + [1] * len(last))
            )
        return columns


def _unicode_error(texts: Sequence[Rendered], row: int) -> RowError | None:
    try:
        "".join(part for text in texts for part in text.parts).encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(error.object[error.start]):X}"
        after = f". It has {half}, which is half of a surrogate pair. Fix or remove the row."
        return RowError(_CANT, row, after)
    return None


def warn_of_special_tokens(rows: int, options: TextOptions) -> None:
    if rows and options.special_tokens is None:
        warn(
            f"The text of {rows:,} {'row' if rows == 1 else 'rows'} holds the string of a special "
            "token, which became that control token. Pass ",
            *(Arg("special_tokens", "text"), " to tokenise such strings as ordinary text, or "),
            *(Arg("special_tokens", "control"), " to accept this."),
        )
