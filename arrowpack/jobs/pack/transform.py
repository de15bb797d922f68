"""`Settings.transform`: how a job tokenised its rows. See docs/format.md."""

from __future__ import annotations

from typing import Any

from arrowpack.errors import Arg, InvalidValueError, NewerFormatError
from arrowpack.storage.settings import RULES, Settings
from arrowpack.text.encoder import Encoder
from arrowpack.text.options import TEXT_OPTIONS, TextOptions
from arrowpack.text.tokens.tokenizer import Tokenizer

_RULES_VERSION = 2
_NOT_STORED = {"engine", "trust_remote_code"}
"""The first doesn't change the ids. The second must be the choice of whoever reads the job."""
_NOT_OPTIONS = {"tokenizer", "tokenizer_sha256", "row_format", "date", RULES}


def transform_of(encoder: Encoder) -> dict[str, Any]:
    tokenizer, text = encoder.tokenizer, vars(encoder.options)
    return {
        "tokenizer": tokenizer.name,
        "tokenizer_sha256": tokenizer.sha256,
        "row_format": "+".join(one.name for one in encoder.reader.formats),
        **{
            name: value
            for name, value in text.items()
            if name not in _NOT_STORED and value != TEXT_OPTIONS[name].default
            if (name, value) not in (("special_tokens", "control"), ("reasoning", "drop"))
        },
        **({"date": encoder.date} if encoder.date else {}),
        RULES: _RULES_VERSION,
    }


def as_in_release_2(transform: dict[str, Any]) -> dict[str, Any]:
    return {name: transform[name] for name in transform if name not in ("date", RULES)}


def stored_options(settings: Settings, **given: Any) -> TextOptions:
    stored = settings.text or {}
    options = {name: stored[name] for name in stored.keys() - _NOT_OPTIONS}
    unknown = [f"the option {name!r}" for name in options.keys() - TEXT_OPTIONS.keys()]
    unknown += ["newer rules for rows"] * (stored.get(RULES, 1) not in (1, _RULES_VERSION))
    if unknown:
        raise NewerFormatError(f"The job used {unknown[0]}. To read it, upgrade arrowpack.")
    return TextOptions.parse(options | given)


def stored_tokenizer(
    settings: Settings,
    given: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Tokenizer:
    """The tokenizer of a job: `given`, or else the one that it names. Its content must match."""
    stored = settings.text or {}
    if given is None:
        given, revision = stored.get("tokenizer"), revision or stored.get("revision")
    if not given:
        raise InvalidValueError("The job doesn't name its tokenizer. Pass ", Arg("tokenizer"), ".")
    tokenizer = Tokenizer.load(given, revision, trust_remote_code)
    if stored.get("tokenizer_sha256", tokenizer.sha256) != tokenizer.sha256:
        raise InvalidValueError(
            f"{tokenizer.name} isn't the tokenizer that the job used: its content differs. Name "
            "the right one with ",
            Arg("tokenizer"),
            ".",
        )
    return tokenizer
