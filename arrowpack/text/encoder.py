"""`Encoder`: rows in, a table of tokens and loss masks out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.columns.copying.kernels import INDEX_BITS
from arrowpack.columns.index import as_arrow, list_array
from arrowpack.errors import Arg, InvalidValueError, RowError, warn
from arrowpack.layouts.ragged import copy_runs
from arrowpack.text.chats import ChatRenderer, Text, length_without_end
from arrowpack.text.engines import Encoded, Engine, new_engine
from arrowpack.text.masks import Mask, Masker
from arrowpack.text.messages import BadRowError
from arrowpack.text.options import TextOptions
from arrowpack.text.rows import Chat, Completion, RowFormat, Sample
from arrowpack.text.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints, offsets_of

Row = Mapping[str, Any]
PAIR = "pair"


class Tokenised(NamedTuple):
    table: pa.Table
    special_rows: int
    """How many rows hold the string of a special token."""


class _Tools:
    """What is slow to set up for a tokenizer. Batches and tasks in one process share it."""

    def __init__(self, tokenizer: Tokenizer, engine: str, chat_template: str | None) -> None:
        self._chat_template = chat_template
        self.engine: Engine = new_engine(tokenizer, engine)
        self.masker = Masker(self.engine)

    @cached_property
    def chats(self) -> ChatRenderer:
        return ChatRenderer(self.engine.tokenizer, self._chat_template)


_recent: list[tuple[object, _Tools]] = []


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    options: TextOptions
    row_format: RowFormat

    @property
    def _tools(self) -> _Tools:
        key = self.tokenizer.sha256, self.options.engine, self.options.chat_template
        for known, tools in _recent:
            if known == key:
                return tools
        tools = _Tools(self.tokenizer, *key[1:])
        _recent[:] = [(key, tools)]
        return tools

    def schema(self, kept: pa.Schema) -> pa.Schema:
        fields = [pa.field("input_ids", pa.list_(pa.int32()))]
        if self.row_format.mask is not None:
            fields.append(pa.field(self.row_format.mask, pa.list_(pa.int8())))
        if self.row_format.name == "pairs":
            fields += [pa.field(PAIR, pa.int64()), pa.field("chosen", pa.bool_())]
        for field in fields:
            if field.name in kept.names:
                raise InvalidValueError(
                    Arg("keep"),
                    f" names {field.name!r}, but tokenising makes a column of that name.",
                )
        return pa.schema([*fields, *kept], kept.metadata)

    def encode(self, rows: Sequence[Row], kept: pa.Table, first_row: int = 0) -> Tokenised:
        """`kept` has the columns that are carried along. `first_row` numbers the pairs."""
        each, texts = self.row_format.sequences_per_row, self._texts(rows)
        try:
            encoded, mask = self._tokens(texts)
        except (UnicodeError, TypeError):
            _require_unicode(texts, each)
            raise
        starts, lengths = self._bodies(encoded)
        has_special = self._has_special(texts, encoded, starts)
        columns = self._framed(texts, encoded.ids, mask, starts, lengths)
        if each > 1:
            numbers = np.arange(len(texts))
            columns += [pa.array(first_row + numbers // 2), pa.array(numbers % 2 == 0)]
            kept = kept.take(numbers // 2) if kept.num_columns else kept
        table = pa.Table.from_arrays([*columns, *kept.columns], schema=self.schema(kept.schema))
        return Tokenised(table, int(has_special.reshape(-1, each).any(axis=1).sum()))

    def _texts(self, rows: Sequence[Row]) -> list[Text]:
        row_format, samples = self.row_format, list[Sample]()
        number = 0
        with _blaming(lambda: number):
            for number, row in enumerate(rows):  # noqa: B007
                samples += row_format.samples(row)
        chats = [sample for sample in samples if isinstance(sample, Chat)]
        rendered = self._tools.chats.texts(chats, self.options) if chats else iter(())
        texts: list[Text] = []
        with _blaming(lambda: len(texts) // row_format.sequences_per_row):
            for sample in samples:
                texts.append(next(rendered) if isinstance(sample, Chat) else self._text(sample))
        return texts

    def _text(self, sample: Completion) -> Text:
        parts = ["", "".join(sample)] if self.options.train_on == "all" else list(sample)
        if not any(parts):
            return Text(parts, False, False)
        if self.options.special_tokens != "text":
            length = length_without_end(parts[1], self.tokenizer.end_token)
            parts[1] = parts[1][:length]
        return Text(parts, True, True)

    def _tokens(self, texts: Sequence[Text]) -> tuple[Encoded, Mask | None]:
        """A render's special tokens are the template's, so chats are never tokenised as text."""
        tools, as_text = self._tools, self.options.special_tokens == "text"
        apart = [
            number
            for number, text in enumerate(texts if as_text else ())
            if text.has_special is not None
        ]
        if len(apart) == len(texts):
            as_text, apart = False, [number for number in apart if texts[number].has_special]
        parts = [text.parts for text in texts]
        for number in apart:
            parts[number] = [""]
        encoded = tools.engine.encode(["".join(one) for one in parts], as_text)
        if self.row_format.mask is None:
            return encoded, None
        mask = tools.masker.mask(parts, encoded, as_text)
        if not apart:
            return encoded, mask

        found: list[tuple[NDArray[np.int32], Mask]] = []
        with _blaming(lambda: apart[len(found)] // self.row_format.sequences_per_row):
            for number in apart:
                found.append(tools.masker.encode_quoted(texts[number].parts))
        lengths = np.diff(encoded.offsets)
        lengths[apart] = [len(ids) for ids, _ in found]
        at = np.repeat(encoded.offsets[apart], lengths[apart])
        ids, masks = map(np.concatenate, zip(*found, strict=True))
        return Encoded(np.insert(encoded.ids, at, ids), offsets_of(lengths)), np.insert(
            mask, at, masks
        )

    def _bodies(self, encoded: Encoded) -> tuple[Ints, Ints]:
        """Each text's range of ids, without the BOS tokens that the tokenizer will add anyway."""
        starts, stops = encoded.offsets[:-1].copy(), encoded.offsets[1:]
        rows = np.flatnonzero(starts < stops)
        while len(rows := rows[np.isin(encoded.ids[starts[rows]], self.tokenizer.frame[0])]):
            starts[rows] += 1
            rows = rows[starts[rows] < stops[rows]]
        return starts, stops - starts

    def _has_special(
        self, texts: Sequence[Text], encoded: Encoded, starts: Ints
    ) -> NDArray[np.bool_]:
        found = np.zeros(len(texts), np.bool_)
        if self.options.special_tokens == "text":
            return found
        special = self.tokenizer.special
        ids = [number for number in special.values() if number != self.tokenizer.unknown_id]
        at = np.flatnonzero(_in_range(encoded.ids, min(ids, default=0), max(ids, default=-1)))
        at = at[np.isin(encoded.ids[at], ids)]
        rows = np.searchsorted(encoded.offsets, at, "right") - 1
        found[rows[at >= starts[rows]]] = True
        for number, text in enumerate(texts):
            if text.has_special is not None:
                found[number] = text.has_special
        return found

    def _framed(
        self,
        texts: Sequence[Text],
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


def _in_range(ids: NDArray[np.int32], low: int, high: int) -> NDArray[np.bool_]:
    return (ids >= low) & (ids <= high)


@contextmanager
def _blaming(row: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except BadRowError as error:
        raise RowError("Can't tokenise", row(), ". ", *error.parts) from None


def _require_unicode(texts: Sequence[Text], sequences_per_row: int) -> None:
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
