"""`Encoder`: rows in, a table of tokens and loss masks out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.errors import Arg, BadRowError, InvalidValueError, RowError
from arrowpack.text.cache import cache_for
from arrowpack.text.chat.ending import length_without_end
from arrowpack.text.chat.messages import Chat, too_deep
from arrowpack.text.chat.renderer import Rendered, sources_of, today
from arrowpack.text.chat.template import variables_of
from arrowpack.text.frame import Frame, unclear_token
from arrowpack.text.length_limit import LengthLimit
from arrowpack.text.options import TextOptions
from arrowpack.text.rows.base import Completion, Document, Record, RowFormat
from arrowpack.text.rows.plain import PlainText
from arrowpack.text.rows.row_reader import ReadRow, RowReader
from arrowpack.text.tokenised import RowFacts, Tokenised, bad_row
from arrowpack.text.tokens.documents import Ids, ids_in_sections
from arrowpack.text.tokens.engines import Encoded
from arrowpack.text.tokens.masks import Mask
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.long_text import LongText

_EMPTY = Rendered([""], False, False)
_ANY_DATE = "2000-01-01"


@dataclass
class _Rows:
    """A batch on its way to tokens. The first two fields have an entry for each row."""

    texts: list[list[Rendered]]
    facts: list[RowFacts]
    errors: dict[int, RowError] = field(default_factory=dict)
    documents: dict[int, dict[str, pa.Array]] = field(default_factory=dict)
    """The token columns of each long text. It has an empty entry in `texts`."""

    def fail(self, row: int, error: Exception) -> None:
        cause = error if isinstance(error, BadRowError) else too_deep()
        self.errors[row] = bad_row(row, *cause.parts)


class Bounds(NamedTuple):
    """What lets a job spend less on a very long row. By default, each is tokenised in memory."""

    max_tokens: int | None = None
    """A longer sequence is an error, so it needn't be tokenised to its end."""
    splits_text: bool = False
    """Whether plain text may be longer than that."""
    may_spill: bool = False
    """Whether the ids of a very long text may be in a temporary file."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    reader: RowReader
    date: str | None = None
    """The day, if the chat template can write it."""
    bounds: Bounds = field(default_factory=Bounds)
    reads_whole_files: bool = False
    """Whether a row may be a whole text file, which the user may want to divide."""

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
            if not sources and any(row_format.needs_template for row_format in formats):
                sources = sources_of(tokenizer, tokenizer.processor_template)
            variables = variables.union(*map(variables_of, sources))
        date = (date or today(tokenizer)) if "strftime_now" in variables else None
        variables -= {"strftime_now", *tokenizer.auto.special_tokens_map}
        encoder = cls(tokenizer, RowReader(formats, tuple(present), variables), date)
        if options.eos_token is not None:
            tokenizer.id_of(options.eos_token)
        return encoder

    @cached_property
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

    @cached_property
    def _frame(self) -> Frame:
        return Frame(self.tokenizer, self.options)

    @cached_property
    def _length_limit(self) -> LengthLimit | None:
        tokens = self.bounds.max_tokens
        return None if tokens is None else LengthLimit(tokens, self._count)

    def _count(self, text: str) -> int:
        _require_unicode(text)
        engine = cache_for(self.tokenizer).masker(self.options.engine).engine
        return len(engine.encode([text], False).ids)

    def schema(self, kept: pa.Schema) -> pa.Schema:
        fields = [pa.field("input_ids", pa.list_(pa.int32()))]
        if self.row_format.mask is not None:
            fields.append(pa.field(self.row_format.mask, pa.list_(pa.int8())))
        fields += pa.table(self.row_format.added_columns(0, 0)).schema
        for name in (made.name for made in fields):
            if name in kept.names:
                raise InvalidValueError(
                    Arg("keep"),
                    f" names {name!r}, but tokenising makes a column of that name.",
                )
        return pa.schema([*fields, *kept], kept.metadata)

    def encode(
        self, records: Sequence[Record | None], kept: pa.Table, first_row: int = 0
    ) -> Tokenised:
        """`kept` has the columns to carry along. `first_row` numbers the rows. None is no row."""
        rows = self._rendered(records)
        try:
            texts = [text for row_texts in rows.texts for text in row_texts]
            encoded, mask = self._tokens(texts)
        except (UnicodeError, TypeError):
            self._empty_broken_rows(rows)
            texts = [text for row_texts in rows.texts for text in row_texts]
            encoded, mask = self._tokens(texts)
        sources = np.repeat(np.arange(len(records)), np.fromiter(map(len, rows.texts), np.int64))
        starts = self._frame.body_starts(encoded)
        columns = self._frame.columns(texts, encoded, mask, starts)
        columns += self.row_format.added_columns(first_row, len(records)).values()
        if len(texts) > len(records) and kept.num_columns:
            kept = kept.take(sources)
        table = pa.Table.from_arrays([*columns, *kept.columns], schema=self.schema(kept.schema))

        errors = [rows.errors[row] for row in sorted(rows.errors)]
        found = Tokenised(table, self.row_format, sources, rows.facts, errors)
        special = self._special_tokens(texts, encoded, starts)
        by_row = {int(sources[number]): token for number, token in special.items()}
        if self.options.special_tokens is None:
            found = found.with_errors(
                [
                    bad_row(row, *unclear_token(token, self.reads_whole_files).parts)
                    for row, token in by_row.items()
                ]
            )
        for row in by_row:
            rows.facts[row] = rows.facts[row]._replace(has_special=True)
        for row, document in rows.documents.items():
            found = found.with_sequence(row, document)
        return found

    def _rendered(self, records: Sequence[Record | None]) -> _Rows:
        rows = _Rows([], [])
        read = [ReadRow()] * len(records)
        limit = self._length_limit
        splits_text = self.bounds.splits_text
        for row, record in enumerate(records):
            try:
                if record is not None:
                    parsed = self.reader.read(record)
                    if limit and not (splits_text and parsed.row_format == PlainText.name):
                        limit.check_samples(parsed.samples, self.options)
                    read[row] = parsed
            except (BadRowError, RecursionError) as error:
                rows.fail(row, error)

        options = self.options
        chats = [sample for row in read for sample in row.samples if type(sample) is Chat]
        if chats:
            cache = cache_for(self.tokenizer)
            renderer = cache.renderer(options.chat_template, self.date or _ANY_DATE)
            renders = dict(zip(map(id, chats), renderer.renders(chats, options), strict=True))
        empty = [_EMPTY] * self.row_format.sequences_per_row
        for row, (samples, row_format, row_notes) in enumerate(read):
            texts: list[Rendered] = []
            notes = list(row_notes)
            got_eos = has_special = False
            try:
                for sample in samples:
                    if isinstance(sample, Chat):
                        own_texts, own_notes = renderer.texts(sample, renders[id(sample)], options)
                        if limit:  # a render also has the reasoning and the tools
                            for text in own_texts:
                                limit.check_texts(text.parts)
                        texts += own_texts
                        notes += own_notes
                    elif isinstance(sample, Document):
                        rows.documents[row], has_special = self._document(sample.text)
                        got_eos = True
                    else:
                        texts.append(self._text(sample))
                        got_eos |= texts[-1].needs_end
            except (BadRowError, RecursionError) as error:
                rows.fail(row, error)
                texts = []
            rows.texts.append(texts if len(texts) >= len(empty) else empty)
            rows.facts.append(RowFacts(row_format, got_eos, has_special, notes))
        return rows

    def _document(self, text: LongText) -> tuple[dict[str, pa.Array], bool]:
        """The token columns of a long plain text, and whether a string became a special token."""
        has_special = False
        limit = None if self.bounds.splits_text else self._length_limit

        def sections() -> Iterator[Ids]:
            nonlocal has_special
            tokens = 0
            for ids in self._sections(text):
                tokens += len(ids)
                if limit:
                    limit.check_count(tokens)
                special = ids[self._frame.special_places(ids)]
                if len(special) and self.options.special_tokens is None:
                    token = self.tokenizer.auto.convert_ids_to_tokens(int(special[0]))
                    raise unclear_token(token, self.reads_whole_files)
                has_special |= len(special) > 0
                yield ids

        columns = self._frame.document_columns(
            sections(), self.row_format.mask, self.bounds.may_spill
        )
        return columns, has_special and self.options.special_tokens == "control"

    def _empty_broken_rows(self, rows: _Rows) -> None:
        for row, texts in enumerate(rows.texts):
            try:
                _require_unicode("".join(part for text in texts for part in text.parts))
            except BadRowError as error:
                rows.fail(row, error)
                rows.texts[row] = [_EMPTY] * self.row_format.sequences_per_row

    def _text(self, sample: Completion) -> Rendered:
        parts = ["", "".join(sample)] if self.options.train_on == "all" else list(sample)
        if not any(parts):
            return Rendered(parts, False, False)
        if self.options.special_tokens != "text":
            length = length_without_end(parts[1], self.eos_token)
            parts[1] = parts[1][:length]
        return Rendered(parts, True, True)

    def _sections(self, text: LongText) -> Iterator[Ids]:
        """The ids of a long plain text, without its frame."""
        engine = cache_for(self.tokenizer).masker(self.options.engine).engine
        as_text = self.options.special_tokens == "text"

        def encode(section: str) -> Ids:
            _require_unicode(section)
            return engine.encode([section], as_text).ids

        chunks = text.chunks() if as_text else _without_end(text.chunks(), self.eos_token)
        for number, ids in enumerate(ids_in_sections(chunks, encode)):
            if number == 0:
                ids = ids[self._frame.body_starts(Encoded(ids, np.array([0, len(ids)])))[0] :]
            yield ids

    def _tokens(self, texts: Sequence[Rendered]) -> tuple[Encoded, Mask | None]:
        """The ids and the mask. The special tokens that a template wrote stay special."""
        masker = cache_for(self.tokenizer).masker(self.options.engine)
        choice = self.options.special_tokens
        as_text = choice == "text" and any(text.needs_end and not text.is_chat for text in texts)
        quoted_rows = [
            number
            for number, text in enumerate(texts)
            if text.is_chat and (as_text or (text.has_special and choice != "control"))
        ]
        parts = [text.parts for text in texts]
        for number in quoted_rows:
            parts[number] = [""]
        encoded = masker.engine.encode(["".join(pieces) for pieces in parts], as_text)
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

    def _special_tokens(
        self, texts: Sequence[Rendered], encoded: Encoded, starts: Ints
    ) -> dict[int, str]:
        """The texts in which a string of the data became a special token, and one such token."""
        if self.options.special_tokens == "text":
            return {}
        found = {}
        if self.options.special_tokens == "control":
            found = {number: "" for number, text in enumerate(texts) if text.has_special}
        places = self._frame.special_places(encoded.ids)
        numbers = np.searchsorted(encoded.offsets, places, "right") - 1
        is_chat = np.array([text.is_chat for text in texts], np.bool_)
        in_data = (places >= starts[numbers]) & ~is_chat[numbers]
        numbers, firsts = np.unique(numbers[in_data], return_index=True)
        tokens = self.tokenizer.auto.convert_ids_to_tokens(
            encoded.ids[places[in_data][firsts]].tolist()
        )
        return found | dict(zip(numbers.tolist(), tokens, strict=True))


def _without_end(chunks: Iterator[str], eos: str) -> Iterator[str]:
    """Without a final run of EOS tokens, which may cross the edge of the last chunk."""
    held = deque[str]()
    for chunk in chunks:
        held.append(chunk)
        if len(held) > 2:
            yield held.popleft()
    end = "".join(held)
    yield end[: length_without_end(end, eos)]


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRowError(
            f"It has U+{ord(text[error.start]):X}, which is half of a surrogate pair. Fix or "
            "remove the row."
        ) from None
