"""`tokenize`: a batch of text or chats to a batch of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from arrowpack.batches import columns_of, is_list_of_rows, require_columns, through_arrow
from arrowpack.columns.schema import require_column, require_unique, with_features_only
from arrowpack.columns.values import python_values, records_of
from arrowpack.errors import warn
from arrowpack.text.cache import load_cached
from arrowpack.text.chat.messages import Chat
from arrowpack.text.encoder import Encoder, warn_of_special_tokens
from arrowpack.text.options import SpecialTokens, TextOptions, TrainOn
from arrowpack.text.rows import detect_format
from arrowpack.util.fingerprint import versioned


@versioned
def tokenize(
    table: Any,
    tokenizer: Any,
    *,
    train_on: TrainOn = "assistant",
    chat_template: str | None = None,
    special_tokens: SpecialTokens | None = None,
    keep: Sequence[str] = (),
    **options: str | None,
) -> Any:
    """Tokenise rows of text, chats, prompts with completions, or preference pairs.

    The result has `input_ids`, and a loss mask unless the rows are plain text. See docs/text.md.

    Args:
        table: Rows in any form that `pack` takes.
        tokenizer: A name on the Hugging Face Hub, a folder, or a transformers tokenizer.
        train_on: Every `"assistant"` turn, only the `"last"` one, or `"all"` tokens.
        chat_template: The text of a template to use instead of the tokenizer's.
        special_tokens: Whether a string such as `<|endoftext|>` in the data becomes a `"control"`
            token or ordinary `"text"`. By default it becomes a control token, with a warning.
        keep: Columns to carry along.
        **options: `engine`, and the names of the columns: `text_column`, `prompt_column`,
            `completion_column` and `messages_column`.

    Returns:
        A dict for a plain dict, and a pyarrow `Table` for anything else.
    """
    given = {"train_on": train_on, "chat_template": chat_template, "keep": keep, **options}
    parsed = TextOptions.parse({**given, "special_tokens": special_tokens})

    def encoder_for(names: Sequence[str]) -> Encoder:
        require_unique(names)
        for name in parsed.keep:
            require_column(names, name, "keep")
        return Encoder(load_cached(tokenizer), detect_format(names, parsed))

    def from_arrow(rows: pa.Table) -> pa.Table:
        encoder = encoder_for(rows.column_names)
        names = [name for name in encoder.row_format.columns if name in rows.column_names]
        kept = rows.select(parsed.keep)
        kept = kept.replace_schema_metadata(with_features_only(kept.schema).metadata)
        return _encode(encoder, {name: python_values(name, rows[name]) for name in names}, kept)

    if is_list_of_rows(table) and table:
        return pa.table(tokenize(columns_of(table), tokenizer, **vars(parsed)))
    if not isinstance(table, Mapping) or hasattr(table, "pa_table") or _holds_arrow(table):
        return through_arrow(table, from_arrow)
    # Python values reach the template as they are. Arrow would give all chats one type.
    require_columns(table)
    encoder = encoder_for(list(table))
    columns = {name: _as_list(table[name]) for name in encoder.row_format.columns if name in table}
    result = _encode(encoder, columns, pa.table({}))
    _warn_if_nulls_were_added(encoder, columns)
    each = encoder.row_format.sequences_per_row
    encoder.schema(pa.schema([(name, pa.null()) for name in parsed.keep]))  # no name may clash
    kept = {name: [one for one in table[name] for _ in range(each)] for name in parsed.keep}
    return {**result.to_pydict(), **kept}


def _encode(encoder: Encoder, columns: Mapping[str, list[Any]], kept: pa.Table) -> pa.Table:
    table, special_rows = encoder.encode(records_of(columns, 0), kept)
    warn_of_special_tokens(special_rows, encoder.options)
    return table


def _holds_arrow(batch: Mapping[str, Any]) -> bool:
    return any(isinstance(values, pa.Array | pa.ChunkedArray) for values in batch.values())


def _as_list(values: Any) -> list[Any]:
    return [one.tolist() if hasattr(one, "tolist") else one for one in values]


def _warn_if_nulls_were_added(encoder: Encoder, columns: Mapping[str, list[Any]]) -> None:
    """Warn if Arrow structs seem to have given each tool call the arguments of all calls."""
    if encoder.row_format.mask is None:
        return
    calls = [
        call["function"]
        for row in records_of(columns, 0)
        for sample in encoder.row_format.samples(row)
        for message in (sample.messages if isinstance(sample, Chat) else ())
        for call in message.get("tool_calls", ())
    ]
    nulls = {tuple(k for k, v in call["arguments"].items() if v is None) for call in calls}
    if len(nulls) > 1 and len({tuple(call["arguments"]) for call in calls}) == 1:
        warn(
            "All tool calls have the same argument names, and some values are None. Those are "
            "rendered as null. If Arrow added them, as in a streamed dataset, call "
            "with_format('arrow') before map, and they are dropped."
        )
