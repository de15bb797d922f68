"""`Settings.transform`: how a job tokenised its rows. See docs/format.md."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from arrowpack.errors import Arg, InvalidValueError, NewerFormatError
from arrowpack.storage.settings import CURRENT_RULES, RULES, Settings
from arrowpack.text.encoder import Encoder
from arrowpack.text.options import TEXT_OPTIONS, TextOptions
from arrowpack.text.switches import ALL_UNKNOWN
from arrowpack.text.tokens.tokenizer import Tokenizer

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
        "tokenizer": encoder.tokenizer.name,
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
    stored = settings.text or {}
    is_given = given is not None
    if not is_given:
        given = stored.get("tokenizer")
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
