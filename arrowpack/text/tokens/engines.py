"""The two ways to get ids: the transformers tokenizer itself, and fastokens.

Neither adds the tokenizer's own start and end tokens.
"""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from arrowpack.errors import Arg, InvalidValueError, UnusableOutputError, import_extra
from arrowpack.text.tokens.documents import ids_in_sections
from arrowpack.text.tokens.tokenizer import HARD_STRINGS, Tokenizer
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.long_text import CHUNK, LONG, LongText
from arrowpack.util.threads import allow_stop

_CHECKED_SHARE, _MIN_CHECKED = 1 / 1000, 200  # of the characters in a batch


class Encoded(NamedTuple):
    """Text `i` has the ids `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.int32]
    offsets: Ints

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Encoded:
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)

    @classmethod
    def joined(cls, parts: Sequence[Encoded]) -> Encoded:
        parts = parts or [cls.of([])]
        offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
        return cls(np.concatenate([part.ids for part in parts]), offsets)

    def row(self, number: int) -> NDArray[np.int32]:
        return self.ids[self.offsets[number] : self.offsets[number + 1]]


class Engine:
    """Calls the transformers tokenizer, which can do every tokenizer and defines the right ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._lock = threading.Lock()  # each call stores its settings in the tokenizer

    def call(self, texts: Sequence[str], as_text: bool, **more: bool) -> Any:
        allow_stop()
        with self._lock:
            return self.tokenizer.auto(
                list(texts),
                add_special_tokens=False,
                split_special_tokens=as_text,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,
                **more,
            )

    def encode(self, texts: Sequence[str], as_text: bool) -> Encoded:
        """With `as_text`, the strings of special tokens become ordinary tokens."""
        calls = np.cumsum([0, *map(len, texts)])[:-1] // CHUNK
        edges = np.append(np.flatnonzero(np.diff(calls, prepend=-1)), len(texts))
        parts = []
        for start, stop in pairwise(edges):
            *short, last = texts[start:stop]  # only the last of a call can be long
            if len(last) <= CHUNK:
                short.append(last)
            if short:
                parts.append(self._in_one_call(short, as_text))
            if len(last) > CHUNK:
                parts.append(_in_sections(last, partial(self._in_one_call, as_text=as_text)))
        return Encoded.joined(parts)

    def _in_one_call(self, texts: Sequence[str], as_text: bool) -> Encoded:
        """tokenizers takes about 170 bytes of memory for each character of a call."""
        return Encoded.of(self.call(texts, as_text)["input_ids"])


def _in_sections(text: str, encode: Callable[[list[str]], Encoded]) -> Encoded:
    sections = ids_in_sections(LongText.of(text).chunks(), lambda section: encode([section]).ids)
    ids = np.concatenate(list(sections))
    return Encoded(ids, np.array([0, len(ids)]))


class FastEngine(Engine):
    """Calls fastokens, and compares a sample of its ids with those of transformers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        if tokenizer.definition is None:
            raise ValueError("it has no Rust back end")
        library = import_extra("fastokens", "text")
        self._fast = library.Tokenizer.from_json_str(
            msgspec.json.encode(tokenizer.definition).decode()
        )

    def check_hard_strings(self) -> None:
        added = [token.content for token in self.tokenizer.auto.added_tokens_decoder.values()]
        around = [
            f"{token}a {token} b\n{token}{token}  "
            for token in dict.fromkeys(added[:8] + added[-8:])
        ]
        texts = [*HARD_STRINGS, *around]
        for as_text in (False, True):
            encoded = self._encode(texts, as_text)
            for number, text in enumerate(texts):
                self._compare(text, encoded.row(number), as_text)

    def encode(self, texts: Sequence[str], as_text: bool) -> Encoded:
        if max(map(len, texts), default=0) <= LONG:
            return self._checked(texts, as_text)
        # fastokens needs many times the memory of a text, and ends the process if there is none.
        checked = partial(self._checked, as_text=as_text)
        return Encoded.joined([_in_sections(text, checked) for text in texts])

    def _checked(self, texts: Sequence[str], as_text: bool) -> Encoded:
        encoded = self._encode(texts, as_text)
        if len(encoded.ids):
            # The text that holds the middle token. Of a long one, only the middle is checked.
            row = int(np.searchsorted(encoded.offsets, len(encoded.ids) // 2, "right")) - 1
            text, ids = texts[row], encoded.row(row)
            size = max(int(sum(map(len, texts)) * _CHECKED_SHARE), _MIN_CHECKED)
            if len(text) > size:
                text = text[(len(text) - size) // 2 :][:size]
                ids = self._encode([text], as_text).ids
            self._compare(text, ids, as_text)
        return encoded

    def _encode(self, texts: Sequence[str], as_text: bool) -> Encoded:
        try:
            return self._encode_fast(texts, as_text)
        except UnicodeError:
            raise
        except ValueError:
            # It refuses a byte that has no token, for example. Find those texts by halving.
            if len(texts) == 1:
                return self._encode_refused(texts[0], as_text)
            halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
            return Encoded.joined([self._encode(half, as_text) for half in halves])

    def _encode_refused(self, text: str, as_text: bool) -> Encoded:
        """Leave to transformers only the sections that fastokens refuses."""

        def encode_section(texts: list[str]) -> Encoded:
            with suppress(ValueError):
                return self._encode_fast(texts, as_text)
            return self._in_one_call(texts, as_text)

        return _in_sections(text, encode_section)

    def _encode_fast(self, texts: Sequence[str], as_text: bool) -> Encoded:
        ids, offsets = self._fast.encode_batch_flat(list(texts), False, as_text)
        return Encoded(np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64).copy())

    def _compare(self, text: str, ids: NDArray[np.int32], as_text: bool) -> None:
        if ids.tolist() != self.call([text], as_text)["input_ids"][0]:
            raise UnusableOutputError(
                f"With the tokenizer {self.tokenizer.name}, fastokens gives other ids than "
                f"transformers for {text!r:.80}. Pass ",
                Arg("engine", "tokenizers"),
                ".",
            )


def new_engine(tokenizer: Tokenizer, name: str) -> Engine:
    """`auto` takes fastokens if that is installed and can load the tokenizer."""
    engine = None
    if name == "fastokens":
        try:
            engine = FastEngine(tokenizer)
        except ValueError as error:
            raise InvalidValueError(
                f"fastokens can't load the tokenizer {tokenizer.name}: {error}. Pass ",
                Arg("engine", "tokenizers"),
                ".",
            ) from None
    elif name == "auto" and importlib.util.find_spec("fastokens"):
        with suppress(ValueError):
            engine = FastEngine(tokenizer)
    if engine is None:
        return Engine(tokenizer)
    engine.check_hard_strings()
    return engine
