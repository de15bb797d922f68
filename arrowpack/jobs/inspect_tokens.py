"""The corpus of `inspect` without a tokenizer. If the rows are text, the error asks for one."""

from __future__ import annotations

from collections.abc import Sequence

from arrowpack.core.columns.tokens import TOKENISE_FIRST
from arrowpack.errors import Arg, ArrowpackError, InvalidValueError, NotTokenisedError, Placeholder
from arrowpack.jobs.inputs import Inputs
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.runner import Runner
from arrowpack.sources.advice import LEAVE_OUT
from arrowpack.sources.base import File
from arrowpack.sources.listing import Source, find_files
from arrowpack.storage.settings import Settings

_PASS_TOKENIZER = (
    " To see the lengths of text or chats, pass ",
    Arg("tokenizer", Placeholder("NAME")),
)


def token_corpus(
    sources: Sequence[Source], max_bad_rows: int, settings: Settings, runner: Runner
) -> Corpus:
    inputs = Inputs(_token_files(sources), max_bad_rows)
    try:
        corpus = inputs.tokens(settings, runner)
        corpus.roles(settings.options)
    except NotTokenisedError as error:
        at = error.parts.index(TOKENISE_FIRST)
        advice = _advice(settings.options.column)
        raise NotTokenisedError(*error.parts[:at], *advice, *error.parts[at + 1 :]) from None
    except InvalidValueError as error:
        if error.parts[-len(LEAVE_OUT) :] != LEAVE_OUT:
            raise
        # Rows of text may differ in their types, which only rows of tokens must not.
        raise InvalidValueError(*error.parts, *_PASS_TOKENIZER, ".") from None
    return corpus


def _advice(column: str | None) -> tuple[str | Arg, ...]:
    if column is None:
        return *_PASS_TOKENIZER, "."
    return (
        *_PASS_TOKENIZER,
        " and ",
        Arg("text_column", column),
        " in place of ",
        Arg("column"),
        ".",
    )


def _token_files(sources: Sequence[Source]) -> list[File]:
    try:
        return find_files(sources)
    except ArrowpackError as error:
        try:
            find_files(sources, as_text=True)
        except ArrowpackError:
            raise error from None
    raise NotTokenisedError(
        "The source has text or CSV files, which hold no token ids.", *_PASS_TOKENIZER, "."
    )
