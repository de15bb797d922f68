"""`tokenize`: a batch of text or chats to a batch of tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from arrowpack.batches import columns_of, is_list_of_rows, require_columns, through_arrow
from arrowpack.columns.schema import require_column, require_unique, with_features_only
from arrowpack.columns.values import python_values, records_of, root_of, with_nested
from arrowpack.errors import counting_rows_from, warn
from arrowpack.notes import warn_of_notes
from arrowpack.text.cache import load_cached
from arrowpack.text.chat.messages import Chat
from arrowpack.text.encoder import SPECIAL, Encoder, Tokenised, warn_of_special_tokens
from arrowpack.text.options import SpecialTokens, TextOptions, TrainOn
from arrowpack.text.rows.reader import detect_formats
from arrowpack.util.fingerprint import version, versioned


@versioned
def tokenize(
    table: Any,
    tokenizer: Any,
    *,
    train_on: TrainOn = "assistant",
    chat_template: str | None = None,
    special_tokens: SpecialTokens | None = None,
    keep: Sequence[str] = (),
    **options: Any,
) -> Any:
    """Tokenise rows of text, chats, prompts with completions, or preference pairs.

    The result has `input_ids`, and a loss mask unless the rows are plain text. See docs/text.md.

    Args:
        table: Rows in any form that `pack` takes, a `Dataset` or a `DatasetDict`.
        tokenizer: A name on the Hugging Face Hub, a folder, or a transformers tokenizer.
        train_on: Every `"assistant"` turn, only the `"last"` one, or `"all"` tokens.
        chat_template: The text of a template to use instead of the tokenizer's.
        special_tokens: Whether a string such as `<|endoftext|>` in the data becomes a `"control"`
            token or ordinary `"text"`. By default it becomes a control token, with a warning.
        keep: Columns to carry along.
        **options: `chat_template_kwargs`, `reasoning`, `eos_token`, `engine`, `revision`,
            `trust_remote_code`, and the names of the columns: `text_column`, `prompt_column`,
            `completion_column` and `messages_column`.

    Returns:
        The same kind for a dict or a dataset, and a pyarrow `Table` for anything else.
    """
    given = {"train_on": train_on, "chat_template": chat_template, "keep": keep, **options}
    call = _Call(tokenizer, TextOptions.parse({**given, "special_tokens": special_tokens}))
    result = call.any(table)
    warn_of_special_tokens(call.notes[SPECIAL], call.options)
    warn_of_notes(call.notes)
    return result


class _Call:
    def __init__(self, tokenizer: Any, options: TextOptions) -> None:
        self.tokenizer, self.options, self.notes = tokenizer, options, Counter[str]()

    def any(self, rows: Any) -> Any:
        kinds = {
            one.__name__ for one in type(rows).__mro__ if one.__module__.startswith("datasets.")
        }
        if "DatasetDict" in kinds:
            return type(rows)({name: self._dataset(split) for name, split in rows.items()})
        if "Dataset" in kinds:
            return self._dataset(rows)
        if is_list_of_rows(rows) and rows:
            return pa.table(self.any(columns_of(rows)))
        if not isinstance(rows, Mapping) or hasattr(rows, "pa_table") or _holds_arrow(rows):
            return through_arrow(
                rows, lambda one: self._table(self._encoder(one.column_names), one)
            )
        return self._dict(rows)

    def _encoder(self, names: Sequence[str]) -> Encoder:
        require_unique(names)
        for name in self.options.keep:
            require_column(names, root_of(name, names), "keep")
        formats = detect_formats(names, self.options)
        return Encoder.of(load_cached(self.tokenizer, self.options), formats, names)

    def _encode(
        self, encoder: Encoder, columns: Mapping[str, list[Any]], kept: pa.Table, first_row: int = 0
    ) -> Tokenised:
        found = encoder.encode(records_of(columns, 0), kept, first_row)
        if found.errors:
            raise found.errors[0]
        self.notes += found.notes
        return found

    def _table(self, encoder: Encoder, rows: pa.Table, first_row: int = 0) -> pa.Table:
        rows = with_nested(rows, keep := self.options.keep)
        for name in keep:
            require_column(rows.column_names, name, "keep")
        kept = rows.select(keep)
        kept = kept.replace_schema_metadata(with_features_only(kept.schema).metadata)
        with counting_rows_from(first_row):
            columns = {name: python_values(name, rows[name]) for name in encoder.reader.columns}
            return self._encode(encoder, columns, kept, first_row).table

    def _dict(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Python values reach the template as they are. Arrow would give all chats one type."""
        require_columns(batch)
        encoder, keep = self._encoder(list(batch)), self.options.keep
        columns = {name: _as_list(batch[name]) for name in encoder.reader.columns}
        found = self._encode(encoder, columns, pa.table({}))
        _warn_if_nulls_were_added(encoder, columns)
        encoder.schema(pa.schema([(name, pa.null()) for name in keep]))  # no name may clash
        kept = {name: _nested_values(batch, name) for name in keep}
        rows = found.rows.tolist()
        return {
            **found.table.to_pydict(),
            **{name: [kept[name][at] for at in rows] for name in keep},
        }

    def _dataset(self, dataset: Any) -> Any:
        """It is never loaded from the cache, which has no warnings to give."""
        from datasets.fingerprint import Hasher

        encoder, rows = self._encoder(dataset.column_names), dataset.with_format("arrow")
        if not len(dataset):
            return type(dataset)(self._table(encoder, rows[:]))
        key = dataset, encoder.tokenizer.sha256, repr(self.options), encoder.date, version()
        return rows.map(
            lambda batch, numbers: self._table(encoder, batch, numbers[0]),
            batched=True,
            with_indices=True,
            remove_columns=dataset.column_names,
            load_from_cache_file=False,
            new_fingerprint=Hasher.hash(key),
            desc="Tokenising",
        ).with_format(dataset.format["type"] if dataset.format["type"] != "custom" else None)


def _nested_values(batch: Mapping[str, Any], name: str) -> list[Any]:
    root = root_of(name, batch)
    values = list(batch[root])
    for key in name[len(root) :].split(".")[1:]:
        objects = [one for one in values if isinstance(one, Mapping)]
        if objects:
            require_column(list(dict.fromkeys(key for one in objects for key in one)), key, "keep")
        values = [one.get(key) if isinstance(one, Mapping) else None for one in values]
    return values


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
        for sample in encoder.reader.samples(row, [])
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
