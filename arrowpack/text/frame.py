"""The start and end of each sequence, and the special tokens that are found between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.copying.kernels import INDEX_BITS
from arrowpack.core.columns.index import as_arrow, list_array
from arrowpack.errors import Arg, BadRowError
from arrowpack.layouts.ragged import copy_runs
from arrowpack.text.chat.renderer import Rendered
from arrowpack.text.options import TextOptions
from arrowpack.text.tokens.documents import Ids, joined
from arrowpack.text.tokens.engines import Encoded
from arrowpack.text.tokens.masks import Mask
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.long_text import CHUNK


@dataclass(frozen=True)
class Frame:
    tokenizer: Tokenizer
    options: TextOptions

    @cached_property
    def _text_end(self) -> list[int]:
        eos = self.options.eos_token
        return self.tokenizer.frame[1] if eos is None else [self.tokenizer.id_of(eos)]

    @property
    def _trains_start(self) -> int:
        return int(self.options.train_on == "all")

    def body_starts(self, encoded: Encoded) -> Ints:
        """Where each text's ids start, after the BOS tokens that the frame will add anyway."""
        starts = encoded.offsets[:-1].copy()
        stops = encoded.offsets[1:]
        rows = np.flatnonzero(starts < stops)
        while len(rows := rows[np.isin(encoded.ids[starts[rows]], self.tokenizer.frame[0])]):
            starts[rows] += 1
            rows = rows[starts[rows] < stops[rows]]
        return starts

    def special_places(self, ids: Ids) -> Ints:
        """The places of the special tokens that only their own strings can give."""
        special = {*self.tokenizer.special.values()} - {self.tokenizer.unknown_id}
        near = np.flatnonzero((ids >= min(special, default=0)) & (ids <= max(special, default=-1)))
        return near[np.isin(ids[near], list(special))]

    def columns(
        self, texts: Sequence[Rendered], encoded: Encoded, mask: Mask | None, starts: Ints
    ) -> list[pa.Array]:
        """The token columns, with the start and end tokens around each body."""
        first = self.tokenizer.frame[0]
        chat_end = self.tokenizer.frame[1] or self._text_end
        last = chat_end + self._text_end
        is_text = np.array([not text.is_chat for text in texts], np.bool_)
        needs_end = np.array([text.needs_end for text in texts], np.bool_)
        lengths = encoded.offsets[1:] - starts
        is_sequence = needs_end | (lengths > 0)
        ends = np.where(is_text, len(self._text_end), len(chat_end))

        # Each sequence is three runs: two of the frame's ids, and its body between them.
        runs = np.stack([len(first) * is_sequence, lengths, ends * needs_end], axis=1)
        locations = np.full_like(runs, 1 << INDEX_BITS)
        locations[:, 1] = starts
        locations[:, 2] += len(first) + len(chat_end) * is_text
        offsets = offsets_of(runs.sum(axis=1))

        def column(values: NDArray[Any], around: list[int]) -> pa.Array:
            sources = [values, np.array(around, values.dtype)]
            return _lists(offsets, copy_runs(sources, locations.ravel(), runs.ravel()))

        columns = [column(encoded.ids, first + last)]
        if mask is not None:
            locations[:, 2] += len(last) * np.array([text.trains_end for text in texts], np.int64)
            around = [self._trains_start] * len(first) + [0] * len(last) + [1] * len(last)
            columns.append(column(mask, around))
        return columns

    def document_columns(
        self, sections: Iterable[Ids], mask: str | None, may_spill: bool
    ) -> dict[str, pa.Array]:
        """`columns` for one long plain text. It holds at most one copy of the ids."""
        first = np.array(self.tokenizer.frame[0], np.int32)
        last = np.array(self._text_end, np.int32)
        ids = np.frombuffer(joined(chain([first], sections, [last]), may_spill), np.int32)
        offsets = np.array([0, len(ids)])
        columns = {"input_ids": _lists(offsets, ids)}
        if mask is not None:
            start = np.full(len(first), self._trains_start, np.int8)
            ones = np.ones(CHUNK, np.int8)
            rest = (ones[: len(ids) - at] for at in range(len(first), len(ids), CHUNK))
            is_trained = np.frombuffer(joined(chain([start], rest), may_spill), np.int8)
            columns[mask] = _lists(offsets, is_trained)
        return columns


def _lists(offsets: Ints, values: NDArray[Any]) -> pa.Array:
    array = as_arrow(values)
    return list_array(pa.list_(array.type), offsets, array)


def unclear_token(token: str, is_whole_file: bool) -> BadRowError:
    """Outside a message, the text may quote a special token, or a template may have written it."""
    divide = " If it separates the documents of a text file, pass ", Arg("separator", token), "."
    return BadRowError(
        f"Its text holds {token!r}, the string of a special token. Pass ",
        *(Arg("special_tokens", "text"), " to tokenise such strings as ordinary text, or "),
        *(Arg("special_tokens", "control"), " to make them those tokens."),
        *(divide if is_whole_file else ()),
    )
