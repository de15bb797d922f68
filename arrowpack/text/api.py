"""`tokenize`: a batch of text or chats to a batch of tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from arrowpack.core.batches import (
    columns_of,
    is_list_of_rows,
    refuse_transform,
    require_columns,
    through_arrow,
)
from arrowpack.core.columns.schema import require_column, require_unique, with_features_only
from arrowpack.core.columns.values import python_values, records_of, root_of, with_nested
from arrowpack.errors import InvalidValueError, counting_rows_from
from arrowpack.options import COLUMNS
from arrowpack.text.cache import load_cached
from arrowpack.text.encoder import Encoder
from arrowpack.text.options import TEXT_OPTIONS, SpecialTokens, TextOptions, TrainOn
from arrowpack.text.rows.row_reader import detect_formats
from arrowpack.text.tokenised import RowCounts, Tokenised
from arrowpack.util.checks import column_names
from arrowpack.util.declare import with_options
from arrowpack.util.fingerprint import version, versioned


@versioned
@with_options({"columns": COLUMNS} | TEXT_OPTIONS)
def tokenize(
    table: Any,
    tokenizer: Any,
    *,
    train_on: TrainOn = "assistant",
    chat_template: str | None = None,
    special_tokens: SpecialTokens | None = None,
    keep: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Tokenise rows of text, chats, prompts with completions, or preference pairs.

    The result has the column `input_ids`. Unless the rows are plain text, it also has a loss mask,
    which marks the tokens to train on. This function needs the `text` extra.

    Args:
        table: Rows in any form that `pack` takes, a `Dataset` or a `DatasetDict`.
        tokenizer: A name on the Hugging Face Hub, a folder, or a transformers tokenizer.

    Returns:
        A dict for a dict, the same kind of dataset for a dataset, and a pyarrow `Table` for
        anything else.
    """
    given = {"train_on": train_on, "chat_template": chat_template, "keep": keep, **options}
    parsed = TextOptions.parse({**given, "special_tokens": special_tokens})
    chosen = None if columns is None else column_names("columns", columns)
    call = _Call(tokenizer, parsed, chosen)
    tokens = call.any(table)
    call.counts.check()
    return tokens


@dataclass(frozen=True)
class _Call:
    tokenizer: Any
    options: TextOptions
    columns: Sequence[str] | None
    counts: RowCounts = field(default_factory=RowCounts)

    def any(self, rows: Any) -> Any:
        kinds = {
            kind.__name__ for kind in type(rows).__mro__ if kind.__module__.startswith("datasets.")
        }
        if "DatasetDict" in kinds:
            return type(rows)({name: self._dataset(split) for name, split in rows.items()})
        if "Dataset" in kinds:
            return self._dataset(rows)
        if is_list_of_rows(rows) and rows:
            return pa.table(self.any(columns_of(rows)))
        if not isinstance(rows, Mapping) or hasattr(rows, "pa_table") or _holds_arrow(rows):
            return through_arrow(
                rows, lambda table: self._table(self._encoder(table.column_names), table)
            )
        return self._dict(rows)

    def _encoder(self, names: Sequence[str]) -> Encoder:
        require_unique(names)
        for name in self.options.keep:
            require_column(names, root_of(name, names), "keep")
        for name in self.columns or ():
            require_column(names, name, "columns")
        names = self.columns or names
        formats = detect_formats(names, self.options)
        return Encoder.of(load_cached(self.tokenizer, self.options), formats, names)

    def _encode(
        self, encoder: Encoder, columns: Mapping[str, list[Any]], kept: pa.Table, first_row: int = 0
    ) -> Tokenised:
        found = encoder.encode(records_of(columns, 0), kept, first_row)
        if found.errors:
            raise found.errors[0]
        self.counts.add(found.facts)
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
        _refuse_added_nulls(encoder, columns)
        encoder.schema(pa.schema([(name, pa.null()) for name in keep]))  # no name may clash
        kept = {name: _nested_values(batch, name) for name in keep}
        rows = found.rows.tolist()
        return {
            **found.table.to_pydict(),
            **{name: [kept[name][at] for at in rows] for name in keep},
        }

    def _dataset(self, dataset: Any) -> Any:
        from datasets.fingerprint import Hasher

        refuse_transform(dataset)
        encoder = self._encoder(self._visible_columns(dataset))
        rows = dataset.with_format("arrow")
        if not len(dataset):
            return type(dataset)(self._table(encoder, rows[:]))
        options = repr(self.options), self.columns
        key = dataset, encoder.tokenizer.sha256, options, encoder.date, version()
        return rows.map(
            lambda batch, numbers: self._table(encoder, batch, numbers[0]),
            batched=True,
            with_indices=True,
            remove_columns=dataset.column_names,
            load_from_cache_file=False,
            new_fingerprint=Hasher.hash(key),
            desc="Tokenising",
        ).with_format(dataset.format["type"])

    def _visible_columns(self, dataset: Any) -> list[str]:
        """A format can hide columns. Those are read only if an option names them."""
        form, names = dataset.format, dataset.column_names
        if form["output_all_columns"]:
            return list(names)
        named = [*(self.columns or ()), *self.options.named_columns().values()]
        named += [root_of(name, names) for name in self.options.keep]
        return [name for name in names if name in form["columns"] or name in named]


def _nested_values(batch: Mapping[str, Any], name: str) -> list[Any]:
    root = root_of(name, batch)
    values = list(batch[root])
    for key in name[len(root) :].split(".")[1:]:
        objects = [value for value in values if isinstance(value, Mapping)]
        if objects:
            require_column(
                list(dict.fromkeys(key for value in objects for key in value)), key, "keep"
            )
        values = [value.get(key) if isinstance(value, Mapping) else None for value in values]
    return values


def _holds_arrow(batch: Mapping[str, Any]) -> bool:
    return any(isinstance(values, pa.Array | pa.ChunkedArray) for values in batch.values())


def _as_list(values: Any) -> list[Any]:
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def _refuse_added_nulls(encoder: Encoder, columns: Mapping[str, list[Any]]) -> None:
    """Raise if Arrow structs seem to have given each tool call the arguments of all calls."""
    arguments = list(_argument_objects(list(columns.values()))) if encoder.row_format.mask else []
    nulls = {tuple(name for name in given if given[name] is None) for given in arguments}
    if len(nulls) > 1 and len(set(map(tuple, arguments))) == 1:
        raise InvalidValueError(
            "All tool calls have the same argument names, and some values are None. If Arrow added "
            "those, as in a streamed dataset, call with_format('arrow') before map, and they are "
            "dropped. If they are meant as null, give the arguments as JSON text."
        )


def _argument_objects(value: Any) -> Iterator[dict[str, Any]]:
    """The arguments of the tool calls in a value, unless they are JSON text."""
    if isinstance(value, dict) and isinstance(value.get("arguments"), dict):
        yield value["arguments"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _argument_objects(item)
