"""The arguments of `Dataset.map` that mean something for packing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from arrowpack.core.columns.schema import require_column
from arrowpack.errors import InvalidTypeError, InvalidValueError, suggest
from arrowpack.options import NO_LIMIT
from arrowpack.util.checks import column_names, integer

# Accepted so that existing calls keep working. Threads do the work that processes would, and
# batches are sized by their bytes.
_WITHOUT_EFFECT = ("num_proc", "suffix_template", "writer_batch_size", "batched")


@dataclass(frozen=True)
class MapOptions:
    batch_size: int | None = None
    remove_columns: tuple[str, ...] = ()
    features: Any = None
    keep_in_memory: bool = False
    load_from_cache_file: bool | None = None
    cache_file_name: str | None = None
    new_fingerprint: str | None = None
    desc: str = "Packing"

    @classmethod
    def parse(cls, given: Mapping[str, Any], split: str | None) -> MapOptions:
        """`split` is the name of the dataset in a dict of them."""
        values = {k: v for k, v in given.items() if v is not None and k not in _WITHOUT_EFFECT}
        known = [field.name for field in fields(cls)]
        if split is not None:
            # Splits that shared a file or a fingerprint would get each other's packs.
            known = [name for name in known if name not in ("cache_file_name", "new_fingerprint")]
            known.append("cache_file_names")
        for name, value in values.items():
            if name not in known and value is not False:
                raise InvalidTypeError(f"map_kwargs can't hold {name!r}. {suggest(name, known)}")
        values = {name: value for name, value in values.items() if name in known}

        if "cache_file_names" in values:
            values["cache_file_name"] = values.pop("cache_file_names").get(split)
        if values.get("keep_in_memory") and values.get("cache_file_name"):
            raise InvalidValueError("Pass keep_in_memory or cache_file_name, but not both.")
        if "batch_size" in values:  # as in map, 0 or less means all rows
            size = integer("batch_size", values["batch_size"], -NO_LIMIT, NO_LIMIT)
            values["batch_size"] = size if size > 0 else NO_LIMIT
        removed = column_names("remove_columns", values.get("remove_columns", ()))
        return cls(**{**values, "remove_columns": removed})

    def kept(self, names: Sequence[str]) -> list[str]:
        for name in self.remove_columns:
            require_column(names, name, "remove_columns")
        return [name for name in names if name not in self.remove_columns]
