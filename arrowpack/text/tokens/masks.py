"""From trained ranges of text to a mask over tokens. A token is trained if any of its text is.

fastokens doesn't say where its tokens are in the text. So a kernel matches the bytes of each token
with the text. Where that fails, as under a normalizer that changes the text, transformers is asked.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.text.sentinels import BREAK, QUOTE
from arrowpack.text.tokens.engines import Encoded, Engine
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.jit import kernel, unsigned
from arrowpack.util.long_text import CHUNK

Parts = list[str]
"""A text, cut into parts that are alternately untrained and trained. The first is untrained."""
Mask = NDArray[np.int8]
Bytes = NDArray[np.uint8]

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_CONTEXT = 1000  # characters on each side of a place where a long text may be cut
_SHORT_SECTION = 200  # characters
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)|(?<=\S)\n(?=\S)")


class Masker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._tokenizer = engine, engine.tokenizer

    def mask(self, texts: Sequence[Parts], encoded: Encoded, as_text: bool) -> Mask:
        mask, matched = np.zeros(len(encoded.ids), np.int8), np.zeros(len(texts), np.bool_)
        if self._tokenizer.definition is not None:
            parts = [part.encode() for part in chain.from_iterable(texts)]
            edges = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
            firsts = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))
            data = np.frombuffer(b"".join(parts), np.uint8)
            ids = encoded.ids.astype(np.int64)
            _match(ids, encoded.offsets, *self._vocabulary, data, edges, firsts, mask, matched)
        for row in np.flatnonzero(~matched).tolist():
            start, stop = encoded.offsets[row : row + 2]
            mask[start:stop] = self._mask_from_offsets(texts[row], encoded.row(row), as_text)
        return mask

    @cached_property
    def _vocabulary(self) -> tuple[Bytes, Ints]:
        """The bytes of each token, and their offsets."""
        definition: Any = self._tokenizer.definition
        numbers = self._tokenizer.auto.get_vocab()
        tokens = [b""] * (max(numbers.values()) + 1)
        table = _byte_level_table()
        for token, number in numbers.items():
            if self._tokenizer.is_byte_level:
                tokens[number] = token.translate(table).encode("latin-1", "replace")
            elif found := _BYTE_TOKEN.fullmatch(token):
                tokens[number] = bytes.fromhex(found[1])
            else:
                tokens[number] = token.replace("\u2581", " ").encode()
        for added in msgspec.json.decode(definition["added_tokens"]):
            tokens[added["id"]] = added["content"].encode()
        sizes = np.fromiter(map(len, tokens), np.int64, len(tokens))
        return np.frombuffer(b"".join(tokens), np.uint8), offsets_of(sizes)

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        added = self._tokenizer.auto.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(token.content) for token in added) or "(?!)")

    def _mask_from_offsets(self, parts: Parts, ids: NDArray[np.int32], as_text: bool) -> Mask:
        text = "".join(parts)
        has_offsets = self._tokenizer.definition is not None
        if has_offsets:  # they take much memory, and usually only one section needs them
            sections = list(_sections(text, self.engine, as_text))
        else:  # counting tokens takes quadratic time
            sections = list(_sections_at(self._added_tokens, text))
        if len(sections) > 1:
            encoded = self.engine.encode(sections, as_text)
            if np.array_equal(encoded.ids, ids):
                return self.mask(_cut(parts, sections), encoded, as_text)
        if has_offsets:
            found = self.engine.call([text], as_text, return_offsets_mapping=True)
            return _overlapping(found["offset_mapping"][0], parts)
        # Without a Rust back end there are no offsets. Count the tokens before each edge instead.
        mask, edges = np.zeros(len(ids), np.int8), np.cumsum([*map(len, parts)]).tolist()
        before = self.engine.encode([text[:edge] for edge in edges], as_text)
        for part in range(1, len(parts), 2):
            if parts[part]:
                start, _ = _shared_tokens(before.row(part - 1), ids)
                stop, is_exact = _shared_tokens(before.row(part), ids)
                mask[start : stop + (not is_exact)] = 1
        return mask

    def encode_quoted(self, parts: Parts) -> tuple[NDArray[np.int32], Mask]:
        """Tokenise a chat in which special tokens that hold a `QUOTE` are ordinary text."""
        backend, real_ids = self._quoting
        pattern = self._tokenizer.special_pattern
        parts = [pattern.sub(BREAK + r"\g<0>", part).replace(QUOTE, "") for part in parts]
        found = backend.encode("".join(parts), add_special_tokens=False)
        return real_ids[np.array(found.ids, np.int64)], _overlapping(found.offsets, parts)

    @cached_property
    def _quoting(self) -> tuple[Any, NDArray[np.int32]]:
        """A copy of the tokenizer that matches a special token only after a `BREAK`."""
        if self._tokenizer.definition is None:
            raise InvalidValueError(
                "In a chat, only a tokenizer with a Rust back end can keep a special token as "
                "text. Pass ",
                Arg("special_tokens", "control"),
                ".",
            )
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(
            msgspec.json.encode(self._tokenizer.definition).decode()
        )
        backend.encode_special_tokens = True
        added = self._tokenizer.auto.added_tokens_decoder
        special = {number: token for number, token in added.items() if token.special}
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    BREAK + token.content,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                )
                for token in special.values()
            ]
        )
        real_ids = np.arange(max(backend.get_vocab().values()) + 1, dtype=np.int32)
        for number, token in special.items():
            real_ids[backend.token_to_id(BREAK + token.content)] = number
        return backend, real_ids


def _sections(text: str, engine: Engine, as_text: bool) -> Iterator[str]:
    """Cut a long text between words, where the cut changes no id in the text around it."""
    start, at = 0, CHUNK
    while len(text) > at and (found := _BETWEEN_WORDS.search(text, at)):
        at = found.start()
        left, right = text[max(at - _CONTEXT, start) : at], text[at : at + _CONTEXT]
        first, second, both = engine.call([left, right, left + right], as_text)["input_ids"]
        if first + second == both:
            yield text[start:at]
            start, at = at, at + CHUNK
        else:
            at += CHUNK // 16
    yield text[start:]


def _sections_at(added: re.Pattern[str], text: str) -> Iterator[str]:
    """Cut a text before added tokens, since the text between those is tokenised alone."""
    start = 0
    while found := added.search(text, start + _SHORT_SECTION):
        yield text[start : found.start()]
        start = found.start()
    yield text[start:]


def _cut(parts: Parts, sections: Sequence[str]) -> list[Parts]:
    """The parts of each section of their text."""
    edges, start, found = np.cumsum([*map(len, parts)]), 0, []
    for section in sections:
        first, last = np.searchsorted(edges, [start, start + len(section)])
        cuts = [0] * (1 + first % 2) + (edges[first:last] - start).tolist() + [len(section)]
        found.append([section[a:b] for a, b in pairwise(cuts)])
        start += len(section)
    return found


def _byte_level_table() -> dict[int, int]:
    """Byte-level vocabularies write each unprintable byte as a character from U+0100 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    return dict(enumerate(unprintable, 256))


def _overlapping(token_ranges: Sequence[tuple[int, int]], parts: Parts) -> Mask:
    starts, stops = np.array(token_ranges, np.int64).reshape(-1, 2).T
    sizes = np.array([*map(len, parts), 1])
    trained_before = offsets_of(np.repeat(np.arange(len(sizes)) % 2 * (sizes > 0), sizes))
    stops = np.minimum(np.maximum(stops, starts + 1), sizes.sum() - 1)
    mask: Mask = (trained_before[stops] > trained_before[starts]).astype(np.int8)
    return mask


def _shared_tokens(start: NDArray[np.int32], whole: NDArray[np.int32]) -> tuple[int, bool]:
    """How many tokens of a text's start are those of the whole text, and whether all are."""
    count = int(np.append(start[: len(whole)] == whole[: len(start)], False).argmin())
    return count, count == len(start)


@kernel
def _match(
    ids: Ints,
    offsets: Ints,
    vocabulary: Bytes,
    token_offsets: Ints,
    data: Bytes,
    edges: Ints,  # of all parts, in `data`
    firsts: Ints,  # the first part of each text
    mask: Mask,
    matched: NDArray[np.bool_],
) -> None:
    for row in range(len(matched)):
        part = firsts[row]
        at, end = edges[part], edges[firsts[row + 1]]
        is_equal = True
        for token in range(offsets[row], offsets[row + 1]):
            if not is_equal or not 0 <= ids[token] < len(token_offsets) - 1:
                is_equal = False
                break
            start, stop = token_offsets[ids[token]], token_offsets[ids[token] + 1]
            if start < stop and vocabulary[start] == 32 and (at == end or data[at] != 32):
                start += 1  # a space that the tokenizer added
            is_equal = at + stop - start <= end
            for i in range(stop - start if is_equal else 0):
                is_equal &= data[unsigned(at + i)] == vocabulary[unsigned(start + i)]
            while part + 1 < firsts[row + 1] and edges[part + 1] <= at:
                part += 1
            other, token_end = part, at + max(stop - start, 1)
            while other < firsts[row + 1] and edges[other] < token_end:
                if (other - firsts[row]) & 1 and edges[other] < edges[other + 1]:
                    mask[token] = 1
                other += 1
            at += stop - start
        matched[row] = is_equal and at == end
