"""The role of each column and the packed schema, from the input schema and the options alone."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import pyarrow as pa

from arrowpack.core.columns.budgets import streams_of
from arrowpack.core.columns.index import is_list, plain_list
from arrowpack.core.columns.names import PREFIX_LENGTHS, TREE
from arrowpack.core.columns.padding import pad_values
from arrowpack.core.columns.tokens import find_tokens, not_a_list
from arrowpack.errors import Arg, InvalidValueError, NewerFormatError, suggest
from arrowpack.options import MAX_BUDGETS, Options

SEQ_LENGTHS, POSITION_IDS, SEGMENT_IDS = "seq_lengths", "position_ids", "segment_ids"
INT32_LIST, INT64_LIST = pa.list_(pa.int32()), pa.list_(pa.int64())
METADATA_KEY = b"arrowpack"
NEWEST_FORMAT = 3
_FEATURES_KEY = b"huggingface"


@dataclass(frozen=True)
class Roles:
    """What happens to each input column."""

    column: str
    """The token column whose lengths are planned."""
    stored_column: str
    """Its name in the packs."""
    tokens: tuple[str, ...]
    """Those that are as long as `column`, with `column`."""
    streams: tuple[str, ...]
    """Token columns with lengths and budgets of their own."""
    carried: tuple[str, ...]
    adds_positions: bool
    pad_values: Mapping[str, pa.Array]
    packed: pa.Schema
    pieces: pa.Schema
    """The schema of pieces copied from the input: the input's, with plain list types."""

    @cached_property
    def packed_types(self) -> dict[str, pa.DataType]:
        return {field.name: field.type for field in self.packed}


_recent: list[tuple[pa.Schema, Options, Roles]] = []


def roles_of(schema: pa.Schema, options: Options) -> Roles:
    """Decide the roles. `map` asks the same for every small batch, so recent answers are kept."""
    for known_schema, known_options, roles in _recent:
        if options == known_options and schema.equals(known_schema, check_metadata=True):
            return roles
    roles = _decide(schema, options)
    _recent[:] = [(schema, options, roles), *_recent[:MAX_BUDGETS]]
    return roles


def _decide(schema: pa.Schema, options: Options) -> Roles:
    names = schema.names
    require_unique(names)
    if SEQ_LENGTHS in names:
        raise InvalidValueError(
            f"The input has a column {SEQ_LENGTHS!r}, so it is packed already. "
            "Run unpack on it first, or rename that column."
        )
    for name in options.carry:
        require_column(names, name, "carry")
    for name, _ in options.budgets:
        require_column(names, name, "budgets")
    streams = streams_of(schema, options)
    lists = [f.name for f in schema if is_list(f.type) and f.name not in options.carry]
    tokens = tuple(name for name in lists if name not in streams)
    carried = tuple(name for name in names if name not in lists)
    column = _planned_column(schema, tokens, options)
    if options.group_by is None and has_pairs(schema):
        raise InvalidValueError(
            "The rows are the sides of preference pairs, which would be packed apart. Pass ",
            Arg("group_by", "pair"),
            ". To pack them as single sequences, remove the column 'pair'.",
        )
    if options.group_by is not None:
        require_column(names, options.group_by, "group_by")
        if options.group_by in lists:
            raise InvalidValueError(
                Arg("group_by"),
                f" needs one value for each sequence, but {options.group_by!r} is a token "
                "column. If it describes the whole sequence, pass ",
                Arg("carry", [*options.carry, options.group_by]),
                ".",
            )

    plain = [f.with_type(plain_list(f.type)) if f.name in lists else f for f in schema]
    fields = [f if f.name in lists else f.with_type(pa.list_(f.type)) for f in plain]
    # Added columns come after seq_lengths, so unpack can find them without metadata.
    fields.append(pa.field(SEQ_LENGTHS, INT32_LIST))
    if options.share_prefixes:
        _require_names_for_trees(names, tokens, column)
        fields.append(pa.field(PREFIX_LENGTHS, INT32_LIST))
    adds_positions = options.position_ids and POSITION_IDS not in names
    if adds_positions:
        fields.append(pa.field(POSITION_IDS, INT32_LIST))
    if options.pads:
        if SEGMENT_IDS in names:
            raise InvalidValueError(
                f"pad and align add a column {SEGMENT_IDS!r}, but the input has one. Rename it."
            )
        fields.append(pa.field(SEGMENT_IDS, INT32_LIST))
    marks = [SEQ_LENGTHS]
    if options.position_ids:
        marks.append(POSITION_IDS)
    if options.pads:
        marks.append(SEGMENT_IDS)
    for stream, added in product(streams, marks):
        if (name := added_name(stream, added)) in names or name == SEQ_LENGTHS:
            raise InvalidValueError(
                Arg("budgets"),
                f" adds a column {name!r} for {stream!r}, but that name is taken. Rename one.",
            )
        fields.append(pa.field(name, INT32_LIST))
    if options.row_index is not None:
        if any(field.name == options.row_index for field in fields):
            raise InvalidValueError(
                Arg("row_index", options.row_index),
                " names a new column, but the output has one of "
                "that name already. Choose another name.",
            )
        fields.append(pa.field(options.row_index, INT64_LIST))

    features = features_metadata(schema, carried, lambda item: {"feature": item, "_type": "List"})
    stored_column = stored_name(column, options)
    packed = renamed(pa.schema(fields, features), column, stored_column)
    stored_tokens = [stored_column if name == column else name for name in tokens]
    recorded = tokens_metadata(stored_tokens, streams, format_version(options))
    packed = packed.with_metadata(recorded | (packed.metadata or {}))
    pieces = pa.schema(plain, schema.metadata)
    pads = pad_values(schema, lists, [column, *streams], options)
    return Roles(
        column, stored_column, tokens, streams, carried, adds_positions, pads, packed, pieces
    )


def _require_names_for_trees(names: Sequence[str], tokens: Sequence[str], column: str) -> None:
    """A reader without metadata takes the token column that starts with `TREE` for the ids."""
    for name in names:
        if name in (PREFIX_LENGTHS, TREE + column) or (name in tokens and name.startswith(TREE)):
            raise InvalidValueError(
                Arg("share_prefixes"),
                f" marks tree packs by the column {PREFIX_LENGTHS!r}, and by a token column whose "
                f"name starts with {TREE!r}. Rename the input's column {name!r}.",
            )


def renamed(schema: pa.Schema, name: str, new_name: str) -> pa.Schema:
    """With another name for one column, also among the `datasets` feature types."""
    if name == new_name:
        return schema
    features = {new_name if key == name else key: value for key, value in _features(schema).items()}
    index = schema.get_field_index(name)
    schema = schema.set(index, schema.field(index).with_name(new_name))
    return pa.schema(schema, _as_metadata(features) or None)


def has_pairs(schema: pa.Schema) -> bool:
    """Whether it has the columns that `tokenize` adds to preference pairs."""
    return {"pair", "chosen"} <= set(schema.names) and schema.field("chosen").type == pa.bool_()


def _planned_column(schema: pa.Schema, tokens: Sequence[str], options: Options) -> str:
    name = options.column
    if name is None and "input_ids" in schema.names and "input_ids" not in options.carry:
        name = "input_ids"
    if name is None:
        return find_tokens(schema, tokens)
    require_column(schema.names, name, "column")
    if name in options.carry:
        raise InvalidValueError(
            f"Column {name!r} holds the tokens, so ", Arg("carry"), " can't name it."
        )
    if name not in tokens:
        raise not_a_list(schema.field(name))
    return name


def require_column(names: Sequence[str], name: str, option: str | None) -> None:
    """`option` is the one that names the column, if that is known."""
    if name not in names:
        raise InvalidValueError(
            Arg(option) if option else "An option",
            f" names the column {name!r}, which the input lacks. {suggest(name, names)}",
        )


def require_known_format(version: int) -> None:
    if version > NEWEST_FORMAT:
        raise NewerFormatError(
            f"The data has format version {version}, and this arrowpack reads up to "
            f"{NEWEST_FORMAT}. Upgrade arrowpack."
        )


def format_version(options: Options) -> int:
    """The oldest that holds this output."""
    if options.share_prefixes:
        return 3
    return 2 if options.budgets else 1


def stored_name(planned: str, options: Options) -> str:
    """What the planned column is called in the packs."""
    return TREE + planned if options.share_prefixes else planned


def added_name(stream: str, added: str) -> str:
    """What a second stream's `seq_lengths`, `position_ids` or `segment_ids` is called."""
    return f"{stream}_{added.removeprefix('seq_')}"


def tokens_metadata(
    tokens: Sequence[str], streams: Sequence[str] = (), version: int = NEWEST_FORMAT
) -> dict[bytes, str]:
    recorded: dict[str, Any] = {"format_version": version, "tokens": tokens}
    if version > 1:
        recorded["streams"] = streams
    return {METADATA_KEY: json.dumps(recorded)}


def streams_in(schema: pa.Schema) -> list[str]:
    """The second token streams of a packed table."""
    at, recorded = schema.get_field_index(SEQ_LENGTHS), recorded_tokens(schema, "streams")
    names = [name for name in schema.names[:at] if recorded is None or name in recorded]
    return [name for name in names if added_name(name, SEQ_LENGTHS) in schema.names[at + 1 :]]


def recorded_tokens(schema: pa.Schema, key: str = "tokens") -> list[str] | None:
    """The token columns of a packed table, or None if it has no metadata."""
    try:
        recorded = json.loads(schema.metadata[METADATA_KEY])
        require_known_format(recorded["format_version"])
        return list({"streams": (), **recorded}[key])
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeError):
        return None


def require_unique(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidValueError(f"{count} columns are named {name!r}. Rename all but one.")


def with_features_only(schema: pa.Schema) -> pa.Schema:
    """Without the metadata that describes anything but these columns."""
    return pa.schema(schema, features_metadata(schema, (), lambda feature: feature))


def features_metadata(
    schema: pa.Schema, changed: Sequence[str], change: Callable[[Any], Any]
) -> dict[bytes, str]:
    """The `datasets` feature types in `schema`, so that Image and ClassLabel types are kept.

    All other metadata describes the input's rows (a fingerprint, a pandas index) and is dropped.
    """
    features = {
        name: change(feature) if name in changed else feature
        for name, feature in _features(schema).items()
        if name in schema.names
    }
    return _as_metadata(features)


def _features(schema: pa.Schema) -> dict[str, Any]:
    stored = json.loads((schema.metadata or {}).get(_FEATURES_KEY, b"{}"))
    return stored.get("info", {}).get("features") or {}


def _as_metadata(features: Mapping[str, Any]) -> dict[bytes, str]:
    return {_FEATURES_KEY: json.dumps({"info": {"features": features}})} if features else {}
