"""The options of tokenising."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError
from arrowpack.options import INPUT_COLUMNS
from arrowpack.text.switches import Switches, conditions, switches_of
from arrowpack.util.checks import boolean, column_name, column_names, one_of
from arrowpack.util.declare import checked, declarations, option

TrainOn = Literal["assistant", "last", "all"]
SpecialTokens = Literal["control", "text"]
Reasoning = Literal["split", "drop"]
EngineName = Literal["auto", "fastokens", "tokenizers"]
TEXT = "Text and chats"
TOKENIZER = "Tokenizer"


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


def _column(holds: str, default: str) -> Any:
    return option(
        None,
        column_name,
        INPUT_COLUMNS,
        f"For text: the column that holds {holds}.",
        details="Naming it also chooses the row format of the files that have it.",
        shown_default=f"`{default}`",
    )


@dataclass(frozen=True)
class TextOptions:
    train_on: TrainOn = option(
        "assistant",
        partial(one_of, choices=get_args(TrainOn)),
        TEXT,
        'Which tokens are trained: those of every `"assistant"` turn, those of the `"last"` '
        'assistant turn, or `"all"` tokens.',
    )
    chat_template: str | None = option(
        None,
        _template,
        TEXT,
        "The Jinja template that turns a chat into text.",
        details="In Python, pass its text. On the command line, pass its file.",
        metavar="FILE",
        shown_default="the tokenizer's",
    )
    chat_template_kwargs: dict[str, Any] | None = option(
        None,
        _arguments,
        TEXT,
        'Arguments of the chat template, such as `{"enable_thinking": false}` in JSON.',
        details="In Python, a dict works too. A column of the same name overrides the arguments "
        "for its row.",
        metavar="JSON",
    )
    reasoning: Reasoning | None = option(
        None,
        partial(one_of, choices=get_args(Reasoning)),
        TEXT,
        'Some templates remove the reasoning of earlier turns. `"split"` makes several sequences '
        'from such a chat, so that all reasoning is trained. `"drop"` trains the earlier turns '
        "without their reasoning.",
        shown_default="split only the chats that would lose reasoning",
    )
    eos_token: str | None = option(
        None,
        _text,
        TEXT,
        "The token that ends text without a chat template.",
        details="It also ends chats, if the tokenizer has no EOS token. The EOS token of an "
        "instruct model often ends a turn, not a document.",
        metavar="TOKEN",
        shown_default="the tokenizer's EOS token",
    )
    special_tokens: SpecialTokens | None = option(
        None,
        partial(one_of, choices=get_args(SpecialTokens)),
        TEXT,
        'What a string such as `<|endoftext|>` in the data becomes: that `"control"` token, or '
        'ordinary `"text"`.',
        details='Text that a chat template has already rendered needs `"control"`.',
        shown_default="text in a message, and an error elsewhere",
    )
    keep: tuple[str, ...] = option(
        (),
        column_names,
        INPUT_COLUMNS,
        "For text: other columns to copy into the output, such as an id. They are not tokenised.",
        details="A field such as `metadata.url` works too.",
    )
    engine: EngineName = option(
        "auto",
        partial(one_of, choices=get_args(EngineName)),
        TOKENIZER,
        'The library that tokenises: `"auto"`, `"fastokens"` or `"tokenizers"`. All give the same '
        "ids.",
    )
    revision: str | None = option(
        None, _text, TOKENIZER, "The tokenizer's branch, tag or commit on the Hugging Face Hub."
    )
    trust_remote_code: bool = option(
        False, boolean, TOKENIZER, "Run the code that comes with the tokenizer."
    )
    text_column: str | None = _column("plain text", "text")
    prompt_column: str | None = _column("the prompt", "prompt")
    completion_column: str | None = _column("the completion", "completion")
    messages_column: str | None = _column("the turns of a chat", "messages")
    untrained_if: tuple[str, ...] = option(
        (),
        conditions,
        TEXT,
        "Don't train a turn or a row if one of these conditions holds for its keys or columns, as "
        'in `untrained_if=["good=false"]`. A condition ends in `=false`, `=true` or `=missing`.',
        metavar="CONDITIONS",
    )
    ignore_keys: tuple[str, ...] = option(
        (),
        column_names,
        TEXT,
        "Keys or columns that are only metadata. Name those that arrowpack refuses because they "
        "look like a part of the text, or like a switch for training.",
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
