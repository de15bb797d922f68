"""The columns that no row format reads.

Some switch their row off. If one may be a switch or a part of the sample, its row is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from arrowpack.errors import BadRowError
from arrowpack.text.chat.messages import REASONING_KEYS, Chat
from arrowpack.text.rows.base import Completion, Row, Sample
from arrowpack.text.switches import KNOWN, Switches, as_flag, is_measure, is_negative

WEIGHT = "weight"
_WEIGHTS = {WEIGHT, "sample_weight", "loss_weight", "loss_scale", "loss_mask", "trainable"}
_VERDICTS = {"label", "kto_tag"}
"""They say whether the answer is a good one."""
PROMPTS = (
    *("prompt", "instruction", "input", "query", "question", "problem", "context", "passage"),
    *("document", "choice", "option", "system_message", "conversation", "chat", "dialogue"),
)
_ANSWERS = (
    *("completion", "output", "response", "answer", "solution", "target", "segment"),
    *(*REASONING_KEYS, "rationale", "thought", "margin"),
)
_MEDIA = "image", "video", "audio"
SAMPLE_COLUMNS = {
    *_WEIGHTS,
    *_VERDICTS,
    *(name + ending for name in (*PROMPTS, *_ANSWERS, *_MEDIA) for ending in ("", "s")),
}
"""Other trainers and public data sets use these names, in any case."""


def is_switched_off(row: Row, names: Sequence[str], switches: Switches) -> bool:
    """Take these columns from the row. One that the user hasn't decided on may be an error."""
    values = {name: row.take(name) for name in names if name in row.unread}
    declared = {name: value for name, value in values.items() if name in switches.declared}
    if switches.any_says_off(declared):
        return True
    for name, value in values.items():
        if name not in declared:
            _require_no_switch(name, value, switches)
    return False


def has_weight_zero(row: Row) -> bool:
    """In a CSV file, the weight is text."""
    return row.values.get(WEIGHT) in (0, "0", "0.0")


def _require_no_switch(name: str, value: object, switches: Switches) -> None:
    flag = as_flag(value)
    if flag is None:
        if isinstance(value, list) and not any(isinstance(item, str) for item in value):
            raise BadRowError(
                f"Column {name!r} may say which parts of the sample are trained. If it does, "
                "replace it with 'train': false on turns or text parts. ",
                *switches.if_metadata(name),
            )
        return
    is_on = flag is not KNOWN[name] if name in KNOWN else flag and not is_negative(name)
    if not (is_on or is_measure(name, value)):
        raise BadRowError(
            f"Column {name!r} is {value!r:.80}, and may be a switch that says what is trained. ",
            *switches.if_switch(name, "a row"),
            *switches.if_metadata(name),
        )


def first_unread(row: Row, samples: Sequence[Sample]) -> str | None:
    """The first unread column that neither repeats the samples nor confirms them."""
    names = [name for name in row.values if name in row.unread]
    names = [name for name in names if not _confirms(name.strip().lower(), row.values[name])]
    if not names:
        return None
    texts = [part for sample in samples for part in _texts(_content_of(sample)) if part]
    joined = "".join(texts)
    whole = {text.strip() for text in texts}  # a search for each turn would take quadratic time
    for name in names:
        parts = (part and part.strip() for part in _texts(row.values[name]))
        if not all(part is not None and (part in whole or part in joined) for part in parts):
            return name
    return None


def require_answer(sample: Sample) -> None:
    """A chat is checked when it is rendered."""
    if isinstance(sample, Completion) and sample.prompt and not sample.completion.strip():
        raise BadRowError(
            "Its answer is empty, which would teach the model to stop at once. Fill or remove the "
            "row."
        )


def _confirms(name: str, value: Any) -> bool:
    """Whether the value only says that the row is to be trained as usual."""
    if name in _WEIGHTS:
        return value in (1, "1", "1.0")
    return name in _VERDICTS and value is True


def _content_of(sample: Sample) -> Any:
    return [sample.messages, sample.tools] if isinstance(sample, Chat) else list(sample)


def _texts(value: Any) -> Iterator[str | None]:
    """The texts in a value, without keys and roles. None stands for anything that isn't text."""
    if isinstance(value, dict):
        value = [value[key] for key in value if key not in ("role", "from")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield value if isinstance(value, str) else None
