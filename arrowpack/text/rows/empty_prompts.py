"""A prompt may be empty in some rows. If it is empty in all, the data or a column name is wrong."""

from __future__ import annotations

from collections.abc import Mapping

from arrowpack.errors import Arg, UnusableOutputError
from arrowpack.report import EMPTY_PROMPTS, note
from arrowpack.text.chat.messages import Chat, texts_of
from arrowpack.text.rows.base import Completion, Sample

_OTHER_COLUMN = " If another column has them, name it with ", Arg("prompt_column"), "."
_PLAIN = " To train on the answers as plain text, name their column with ", Arg("text_column"), "."
_ADVICE = {"completion": _OTHER_COLUMN + _PLAIN, "alpaca": _PLAIN, "pairs": _OTHER_COLUMN}
"""For each row format, what else the user may have meant."""


def lacks_prompt(sample: Sample, has_column: bool) -> bool:
    """`has_column` is whether the row has a column for the prompt alone."""
    if isinstance(sample, Completion):
        return has_column and (not sample.prompt or sample.prompt.isspace())
    if not isinstance(sample, Chat):
        return False
    has_question = False
    for turn in sample.messages:
        if turn["role"] == "user":
            if any(map(str.strip, texts_of(turn))):
                return False
            has_question = True
    return has_question or (has_column and not sample.prompt_turns)


def require_prompts(
    row_formats: Mapping[str, int], notes: Mapping[str, int], source: str = "the input"
) -> None:
    """`row_formats` and `notes` count all rows, as those of a `Report` do."""
    for name, rows in row_formats.items():
        if rows and notes.get(note(EMPTY_PROMPTS, name)) == rows:
            raise UnusableOutputError(
                f"The prompt is empty in all {rows:,} {name} rows of {source}, so the model would "
                "learn answers to no question. Fill the prompts.",
                *_ADVICE.get(name, ()),
            )
