"""Tells a JSON file that describes data, such as `dataset_info.json`, from one that holds rows."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from arrowpack.sources.base import File, reading

SAMPLE_KEYS = frozenset(
    {"input_ids", "text", "messages", "conversations", "completion", "instruction", "chosen"}
    | {"preferred_output"}
)
"""A row of any row format has one of these, unless the user names other columns."""
_READ_SIZES = 1 << 16, 1 << 21, 1 << 26


def only_object(file: File) -> dict[str, Any] | None:
    """The file's content if that is one object, of up to 64 MiB. No more is read than needed."""
    data = b""
    with reading(file), file.open() as raw:
        stream = pa.input_stream(raw, compression=file.codec)
        for size in _READ_SIZES:
            data += stream.read(size - len(data))
            text = data.decode("utf-8-sig", errors="replace").strip()
            if not text.startswith("{"):
                return None
            try:
                value, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                continue
            if end < len(text):
                return None
            if len(data) < size:
                return dict(value)
    return None


def holds_rows(content: dict[str, Any], columns: Collection[str]) -> bool:
    """Whether an object is a row, or wraps rows as `{"data": [...]}` does.

    `columns` are the columns of the data files beside it.
    """
    if _is_row(content, columns):
        return True
    values = content.values()
    has_rows_by_id = bool(values) and all(_is_row(value, columns) for value in values)
    return has_rows_by_id or any(_is_row(_first_item(value), columns) for value in values)


def _first_item(value: Any) -> Any:
    if isinstance(value, dict):
        return next(iter(value.values()), None)
    return value[0] if isinstance(value, list) and value else None


def _is_row(value: Any, columns: Collection[str]) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key for key, item in value.items() if _may_be_data(item)}
    if keys & SAMPLE_KEYS:
        return True
    shared = value.keys() & {*columns}
    is_alike = len(shared) == len(columns) or 2 * len(shared) >= len(value)
    return is_alike and bool(keys & shared)


def _may_be_data(value: Any) -> bool:
    if isinstance(value, dict):  # pandas writes a column as {"0": ..., "1": ...}
        return str(next(iter(value), "")).isdigit()
    return isinstance(value, str | list)
