"""`Encoder`: rows in, a table of tokens and loss masks out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.columns.copying.kernels import INDEX_BITS
from arrowpack.columns.index import as_arrow, list_array
from arrowpack.errors import Arg, BadRowError, InvalidValueError, RowError, warn
from arrowpack.layouts.ragged import copy_runs
from arrowpack.text.cache import cache_for
from arrowpack.text.chat.messages import Chat
from arrowpack.text.chat.renderer import Rendered, length_without_end
from arrowpack.text.options import TextOptions
from arrowpack.text.rows.base import Completion, Row, RowFormat, Sample
from arrowpack.text.tokens.engines import Encoded
from arrowpack.text.tokens.masks import Mask
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints, offsets_of


class Tokenised(NamedTuple):
    table: pa.Table
    special_rows: int
    """How many rows hold the string of a special token."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    row_format: RowFormat

    @property
    def options(self) -> TextOptions:
        return self.row_format.options

    def keeping(self, names: Sequence[str]) -> Encoder:
        """The same encoder, which carries these columns along too."""
        options = replace(self.options, keep=tuple(dict.fromkeys([*self.options.keep, *names])))
        return Encoder(self.tokenizer, replace(self.row_format, options=options))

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

    def encode(self, rows: Sequence[Row], kept: pa.Table, first_row: int = 0) -> Tokenised:
        """Tokenise rows. `kept` has the columns to carry along. `first_row` numbers the rows."""
        each, texts = self.row_format.sequences_per_row, self._texts(rows)
        try:
            encoded, mask = self._tokens(texts)
        except (UnicodeError, TypeError):
            _require_unicode(texts, each)
            raise
        starts, lengths = self._without_bos(encoded)
        has_special = self._has_special(texts, encoded, starts)
        columns = self._with_bos_and_eos(texts, encoded.ids, mask, starts, lengths)
        columns += self.row_format.added_columns(first_row, len(rows)).values()
        if each > 1 and kept.num_columns:
            kept = kept.take(np.arange(len(texts)) // each)
        table = pa.Table.from_arrays([*columns, *kept.columns], schema=self.schema(kept.schema))
        return Tokenised(table, int(has_special.reshape(-1, each).any(axis=1).sum()))

    def _texts(self, rows: Sequence[Row]) -> list[Rendered]:
        row_format, samples = self.row_format, list[Sample]()
        number = 0
        with _with_row_number(lambda: number):
            for number, row in enumerate(rows):  # noqa: B007
                samples += row_format.samples(row)
        chats = [sample for sample in samples if isinstance(sample, Chat)]
        renderer = chats and cache_for(self.tokenizer).renderer(self.options.chat_template)
        rendered = renderer.texts(chats, self.options) if renderer else iter(())
        texts: list[Rendered] = []
        with _with_row_number(lambda: len(texts) // row_format.sequences_per_row):
            for sample in samples:
                texts.append(next(rendered) if isinstance(sample, Chat) else self._text(sample))
        return texts

    def _text(self, sample: Completion) -> Rendered:
        parts = ["", "".join(sample)] if self.options.train_on == "all" else list(sample)
        if not any(parts):
            return Rendered(parts, False, False)
        if self.options.special_tokens != "text":
            length = length_without_end(parts[1], self.tokenizer.end_token)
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

        found: list[tuple[NDArray[np.int32], Mask]] = []
        with _with_row_number(lambda: quoted_rows[len(found)] // self.row_format.sequences_per_row):
            for number in quoted_rows:
                found.append(masker.encode_quoted(texts[number].parts))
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
        first, last = self.tokenizer.frame
        needs_end = np.array([text.needs_end for text in texts], np.bool_)
        is_sequence = needs_end | (lengths > 0)
        runs = np.stack([len(first) * is_sequence, lengths, len(last) * needs_end], axis=1)
        locations = np.full_like(runs, 1 << INDEX_BITS)
        locations[:, 1] = starts
        locations[:, 2] += len(first)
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


@contextmanager
def _with_row_number(row: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except BadRowError as error:
        raise RowError("Can't tokenise", row(), ". ", *error.parts) from None


def _require_unicode(texts: Sequence[Rendered], sequences_per_row: int) -> None:
    for number, text in enumerate(texts):
        try:
            "".join(text.parts).encode()
        except UnicodeEncodeError as error:
            half = f"U+{ord(error.object[error.start]):X}"
            after = f". It has {half}, which is half of a surrogate pair. Fix or remove the row."
            raise RowError("Can't tokenise", number // sequences_per_row, after) from None


def warn_of_special_tokens(rows: int, options: TextOptions) -> None:
    if rows and options.special_tokens is None:
        warn(
            f"The text of {rows:,} {'row' if rows == 1 else 'rows'} holds the string of a special "
            "token, which became that control token. Pass ",
            *(Arg("special_tokens", "text"), " to tokenise such strings as ordinary text, or "),
            *(Arg("special_tokens", "control"), " to accept this."),
        )
