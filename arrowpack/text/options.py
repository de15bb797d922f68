"""The options of tokenising."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError
from arrowpack.text.switches import Switches, conditions, switches_of
from arrowpack.util.checks import boolean, column_name, column_names, one_of
from arrowpack.util.declare import checked, declarations, option

TrainOn = Literal["assistant", "last", "all"]
SpecialTokens = Literal["control", "text"]
Reasoning = Literal["split", "drop"]
EngineName = Literal["auto", "fastokens", "tokenizers"]
TEXT = "Text"


def _template(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidTypeError(Arg(name), f" takes the text of a template, not {value!r:.80}.")
    if "{{" not in value:
        raise InvalidValueError(
            Arg(name), f" needs a Jinja template, but {value!r:.80} has no {{{{ ... }}}}."
        )
    return value


def _arguments(name: str, value: Any) -> dict[str, Any]:
    """As they will be after the manifest has stored them."""
    try:
        return {**json.loads(value if isinstance(value, str) else json.dumps({**value}))}
    except (TypeError, ValueError):
        raise InvalidTypeError(
            Arg(name),
            f' takes a JSON object such as {{"enable_thinking": false}}, not {value!r:.80}.',
        ) from None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidTypeError(Arg(name), f" takes a string, not {value!r:.80}.")
    return value


def _column(default: str) -> Any:
    return option(None, column_name, f"The column to use as {default!r}.", TEXT, metavar="NAME")


@dataclass(frozen=True)
class TextOptions:
    train_on: TrainOn = option(
        "assistant",
        partial(one_of, choices=get_args(TrainOn)),
        "Train on every assistant turn, only the last, or all tokens: assistant, last, all.",
        TEXT,
    )
    chat_template: str | None = option(
        None, _template, "A Jinja template.", TEXT, metavar="FILE", shown_default="the tokenizer's"
    )
    chat_template_kwargs: dict[str, Any] | None = option(
        None, _arguments, "Arguments of the template.", TEXT, metavar="JSON"
    )
    reasoning: Reasoning | None = option(
        None,
        partial(one_of, choices=get_args(Reasoning)),
        "If the template strips the reasoning of earlier turns: split, drop.",
        TEXT,
        shown_default="split, where reasoning would be lost",
    )
    eos_token: str | None = option(
        None, _text, "The token that ends plain text.", TEXT, shown_default="the tokenizer's"
    )
    special_tokens: SpecialTokens | None = option(
        None,
        partial(one_of, choices=get_args(SpecialTokens)),
        "What a string such as <|endoftext|> in the data becomes: control, text.",
        TEXT,
        shown_default="text in a message; elsewhere an error",
    )
    keep: tuple[str, ...] = option((), column_names, "Columns to carry along: a,b.", TEXT)
    engine: EngineName = option(
        "auto",
        partial(one_of, choices=get_args(EngineName)),
        "auto, fastokens or tokenizers. All give the same ids.",
        TEXT,
    )
    revision: str | None = option(None, _text, "The tokenizer's branch, tag or commit.", TEXT)
    trust_remote_code: bool = option(
        False, boolean, "Run the code that comes with the tokenizer.", TEXT
    )
    text_column: str | None = _column("text")
    prompt_column: str | None = _column("prompt")
    completion_column: str | None = _column("completion")
    messages_column: str | None = _column("messages")
    untrained_if: tuple[str, ...] = option(
        (),
        conditions,
        "Keys or columns that switch training off: a=false,b=true,c=missing.",
        TEXT,
        metavar="CONDITIONS",
    )
    ignore_keys: tuple[str, ...] = option(
        (), column_names, "Keys or columns that are only metadata: a,b.", TEXT
    )

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> TextOptions:
        options = cls(**checked(TEXT_OPTIONS, given))
        if options.reasoning == "split" and options.train_on == "all":
            raise InvalidValueError(
                *(
                    Arg("reasoning", "split"),
                    " repeats the earlier turns, so it can't be used with ",
                ),
                *(Arg("train_on", "all"), "."),
            )
        for key in options.switches.declared & options.switches.ignored:
            raise InvalidValueError(
                *(Arg("untrained_if"), " and ", Arg("ignore_keys")),
                f" both name {key!r}. Remove it from one of the two.",
            )
        return options

    @property
    def switches(self) -> Switches:
        return switches_of(self.untrained_if, self.ignore_keys)

    def named_columns(self) -> dict[str, str]:
        """The column that each `*_column` option names, if it is given."""
        return {key: name for key, name in vars(self).items() if key.endswith("_column") and name}


TEXT_OPTIONS = declarations(TextOptions)
