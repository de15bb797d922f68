"""A transformers tokenizer, with what arrowpack needs to know about it."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from arrowpack.errors import (
    Arg,
    InvalidTypeError,
    InvalidValueError,
    import_extra,
    require_version,
    suggest,
)

_MANY_TOKENS = 10_000
HARD_STRINGS = (
    "Hello, world! It's 12345.678 o'clock; THEY'RE late, aren't they?",
    "  two spaces,\ta tab,\r\nCRLF,\n\n\nblank lines \n and a trailing space ",
    "def f(x):\n        return {'a': [x**2, -1e-9]}  # ==== ////\n\t\t\n",
    "caf\xe9 cafe\u0301 \u212b \ufb01 \uff21\uff11 \xbd \u0663\u0664 \u2167 \u0130 \xdf\u017f",
    "\u4e2d\u6587\u3002\u3053\u3093 \ud55c\uae00 \u0e20\u0e32\u0e29\u0e32 \u0645\u0631\u062d",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u041f\u0440\u0438\u0432\u0435\u0442 \u2019s \u2581x",
    "\U0001f469\u200d\U0001f4bb\U0001f3fd \u2764\ufe0f \U00020000 \U0010ffff \ue000",
    "\x00\x01\x0b\x0c\x1c\x1f\x7f \x85\xa0\xad\u180e\u2003\u200b\u2028\u3000\ufeff\ufffd.",
    "a" * 300 + " " * 70 + "1" * 40 + "!" * 50 + "\n" * 20,
    " ",
    "",
)
"""Text on which two implementations of one tokenizer are most likely to differ."""


@dataclass(frozen=True)
class Tokenizer:
    """It pickles with its whole definition, so every worker has the same one."""

    auto: Any
    """The transformers tokenizer. Its ids are the right ones by definition."""
    name: str
    """A name or an absolute path that loads it again."""
    is_shared: bool = False
    """Whether the caller has `auto` too, and may change it."""
    revision: str | None = None

    @classmethod
    def load(
        cls, given: Any, revision: str | None = None, trust_remote_code: bool = False
    ) -> Tokenizer:
        """From a name on the Hugging Face Hub, a folder, or a transformers tokenizer."""
        import_extra("transformers", "text")
        why = "reasoning keys and some tokenizers' spaces are lost"
        require_version("Tokenising", "transformers", ">=5.16", why)
        auto, is_named = given, isinstance(given, str | os.PathLike)
        if is_named:
            loader = import_extra("transformers", "text").AutoTokenizer
            how = {"trust_remote_code": trust_remote_code} | (
                {"revision": revision} if revision else {}
            )
            try:
                auto = loader.from_pretrained(os.fspath(given), **how)
            except (OSError, ValueError) as error:
                raise InvalidValueError(f"Can't load the tokenizer {given}: {error}") from None
        if not hasattr(type(auto), "added_tokens_decoder"):
            raise InvalidTypeError(
                "A tokenizer is a name, a folder or a transformers tokenizer, not "
                f"{type(given).__name__}. For a processor, pass its .tokenizer."
            )
        name = os.fspath(given) if is_named else str(auto.name_or_path)
        if type(auto).__name__ == "MistralCommonBackend":
            auto = _converted(auto, name, revision)
        name = str(Path(name).resolve()) if name and Path(name).is_dir() else name
        return cls(auto, name, auto is given, revision)

    def owned(self) -> Tokenizer:
        """An equal tokenizer that the caller can't change."""
        if not self.is_shared:
            return self
        # The vocabulary and merges hold only strings and numbers, and are slow to copy deeply.
        large = (value for value in vars(self.auto).values() if isinstance(value, dict | list))
        copied = {id(value): value.copy() for value in large if len(value) > _MANY_TOKENS}
        duplicate = Tokenizer(copy.deepcopy(self.auto, copied), self.name, False, self.revision)
        if self.definition is not None:  # a copy rounds Unigram's scores, which changes some ids
            duplicate.auto.backend_tokenizer.model = self.auto.backend_tokenizer.model
        vars(duplicate).update(definition=self.definition, sha256=self.sha256)
        return duplicate

    @cached_property
    def definition(self) -> dict[str, msgspec.Raw] | None:
        """The JSON of its Rust back end, if any, by key. It can differ from `tokenizer.json`."""
        if not hasattr(self.auto, "backend_tokenizer"):
            return None
        # The first two hold the arguments of the last call. `frame` does the post-processor's work.
        unused = dict.fromkeys(["truncation", "padding", "post_processor"], msgspec.Raw(b"null"))
        text = self.auto.backend_tokenizer.to_str()
        return msgspec.json.decode(text, type=dict[str, msgspec.Raw]) | unused

    @cached_property
    def sha256(self) -> str:
        """A hash of what decides the ids: the definition, special tokens and chat template."""
        auto = self.auto
        definition = self.definition or [
            type(auto).__name__,
            sorted(auto.get_vocab().items()),
            [auto.encode(text, verbose=False) for text in HARD_STRINGS],
        ]
        special = {name: str(token) for name, token in auto.special_tokens_map.items()}
        return _sha256(msgspec.json.encode([definition, special, self.frame, auto.chat_template]))

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that start and end a sequence: those that the tokenizer adds, or else its EOS."""
        framed, bare = self.auto.encode("a"), self.auto.encode("a", add_special_tokens=False)
        start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
        eos = self.auto.eos_token_id
        return framed[:start], framed[start + len(bare) :] or ([] if eos is None else [eos])

    @cached_property
    def end_token(self) -> str:
        if not self.frame[1]:
            raise InvalidValueError(
                f"{self.name} has no EOS token to end sequences with. Name one with ",
                Arg("eos_token"),
                ".",
            )
        return str(self.auto.convert_ids_to_tokens(self.frame[1][0]))

    def id_of(self, token: str) -> int:
        number = self.auto.convert_tokens_to_ids(token)
        if number is None or self.auto.convert_ids_to_tokens(number) != token:
            raise InvalidValueError(
                Arg("eos_token", token),
                f" is not a token of {self.name}. ",
                suggest(token, [*self.special][:20]),
            )
        return int(number)

    @cached_property
    def processor_template(self) -> str | None:
        """Some vision-language models store their chat template only for their processor."""
        from transformers.utils.hub import cached_file

        with suppress(OSError):
            if path := cached_file(self.name, "chat_template.json", revision=self.revision):
                return str(json.loads(Path(path).read_bytes())["chat_template"])
        return None

    @cached_property
    def special(self) -> dict[str, int]:
        """The id of each special token."""
        added = self.auto.added_tokens_decoder.items()
        return {token.content: number for number, token in added if token.special}

    @cached_property
    def unknown_id(self) -> int | None:
        """The special token that ordinary text can give. Byte-level BPE never gives one."""
        return None if self.is_byte_level else self.auto.unk_token_id

    @cached_property
    def is_byte_level(self) -> bool:
        return b'"ByteLevel"' in bytes((self.definition or {}).get("pre_tokenizer", b""))

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.auto, self.name, self.revision, self.sha256)


@lru_cache(1)
def _sha256(content: bytes) -> str:
    """Manifests store it, so this form of the JSON must never change."""
    text = json.dumps(msgspec.json.decode(content), sort_keys=True, check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _converted(own: Any, name: str, revision: str | None) -> Any:
    """Mistral's own back end has no offsets and no template, so use transformers' form of it."""
    loader = import_extra("transformers", "text").AutoTokenizer
    with TemporaryDirectory() as folder:
        if own.save_pretrained(folder)[0].endswith(".json"):  # only Tekken can be converted
            own.save_pretrained(name := f"{folder}/converted", save_format="hf")
        auto = loader.from_pretrained(name, revision=revision, mistral_format=False)
    auto.add_bos_token = own.encode("a")[0] == own.bos_token_id
    for text in HARD_STRINGS:
        if (
            len(
                {
                    tuple(tokenizer.encode(text, add_special_tokens=False))
                    for tokenizer in (own, auto)
                }
            )
            > 1
        ):
            raise InvalidValueError(
                f"transformers and mistral-common give different ids for {text!r:.80}. Upgrade "
                "both, or load the tokenizer yourself with mistral_format=False."
            )
    return auto


def _unpickled(auto: Any, name: str, revision: str | None, sha256: str) -> Tokenizer:
    tokenizer = Tokenizer(auto, name, False, revision)
    if tokenizer.sha256 != sha256:
        raise InvalidValueError(
            f"The tokenizer {name} changed on its way to a worker. Install the same versions of "
            "transformers and tokenizers on all machines."
        )
    return tokenizer
