"""The Arrow type of JSON values. It depends on which values there are, never on their order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyarrow as pa

INTEGER_COLUMNS = (
    "input_ids",
    "labels",
    "attention_mask",
    "completion_mask",
    "assistant_masks",
    "token_type_ids",
    "position_ids",
)
"""In these columns, a list's `7.0` and `"7"` are the integer 7, if all its items spell integers."""

_EXACT_IN_FLOAT = 1 << 53
_NAMES = {
    bool: "true or false",
    int: "numbers",
    float: "numbers",
    str: "text",
    list: "lists",
    dict: "objects",
}


class ConflictError(Exception):
    """The values have no common type. The arguments are a column's path and the reason."""


@dataclass(frozen=True)
class Seen:
    """What some values hold. `a | b` is what both hold."""

    types: frozenset[type] = frozenset()
    low: int = 0
    high: int = 0
    """The lowest and the highest of the integers."""
    spell_integers: bool = True
    items: Seen | None = None
    fields: dict[str, Seen] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Sequence[Any], may_spell: bool = False) -> Seen:
        types = frozenset(map(type, values)) - {type(None)}

        def having(wanted: type) -> Sequence[Any]:
            return [value for value in values if type(value) is wanted] if wanted in types else ()

        integers = having(int)
        objects = having(dict)
        spell = may_spell and all(map(spells_integer, chain(having(float), having(str))))
        items = None
        if list in types:
            items = cls.of(list(chain.from_iterable(having(list))), may_spell)
        names = dict.fromkeys(chain.from_iterable(objects))
        fields = {
            name: cls.of([value[name] for value in objects if name in value]) for name in names
        }
        return cls(types, min(integers, default=0), max(integers, default=0), spell, items, fields)

    def __or__(self, other: Seen) -> Seen:
        fields = {**self.fields, **other.fields}
        fields |= {
            name: self.fields[name] | other.fields[name]
            for name in self.fields.keys() & other.fields.keys()
        }
        items = self.items or other.items
        if self.items and other.items:
            items = self.items | other.items
        return Seen(
            self.types | other.types,
            min(self.low, other.low),
            max(self.high, other.high),
            self.spell_integers and other.spell_integers,
            items,
            fields,
        )

    def schema(self) -> pa.Schema:
        """The schema, if the values are rows. Columns are in the order of first appearance."""
        return pa.schema([(name, seen._column_type(name)) for name, seen in self.fields.items()])

    def _column_type(self, name: str) -> pa.DataType:
        items = self.items
        if name in INTEGER_COLUMNS and items and items.types - {list, dict}:
            spell = (
                self.types == {list} and items.types <= {int, float, str} and items.spell_integers
            )
            if spell or name == "input_ids":  # then a row with any other value is a bad row
                return pa.list_(Seen(frozenset([int]), items.low, items.high)._type(name))
        return self._type(name)

    def _type(self, path: str) -> pa.DataType:
        held = sorted({_NAMES[kind] for kind in self.types})
        if len(held) > 1:
            raise ConflictError(path, f"both {held[0]} and {held[1]}")
        if self.items is not None:
            return pa.list_(self.items._type(path))
        if dict in self.types:
            fields = sorted(self.fields.items())
            return pa.struct([(name, seen._type(f"{path}.{name}")) for name, seen in fields])
        if float in self.types:
            if max(-self.low, self.high) > _EXACT_IN_FLOAT:
                raise ConflictError(path, "both floats and an integer that a float would round")
            return pa.float64()
        if int in self.types:
            if self.low >= -1 << 63 and self.high < 1 << 63:
                return pa.int64()
            if self.low >= 0 and self.high < 1 << 64:
                return pa.uint64()
            raise ConflictError(path, "integers that don't fit one 64-bit type")
        if str in self.types:
            return pa.string()
        return pa.bool_() if bool in self.types else pa.null()


def spells_integer(value: Any) -> bool:
    """Whether the value is like `7`, `7.0` or `"7"`. A null passes, but packing refuses it."""
    if not isinstance(value, float | str):
        return value is None or type(value) is int
    if isinstance(value, float):
        return value.is_integer() and abs(value) <= _EXACT_IN_FLOAT
    digits = value.removeprefix("-")
    return digits.isascii() and digits.isdigit() and len(digits) <= 18
