"""The columns that may hold a part of a sample. If no format reads one, its row is refused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from arrowpack.errors import BadRowError
from arrowpack.text.chat.messages import REASONING_KEYS, Chat
from arrowpack.text.rows.base import Completion, Row, Sample
from arrowpack.text.rows.switch_columns import WEIGHT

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
