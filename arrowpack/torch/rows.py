"""The rows that a collator gets, as columns that lie end to end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.batches import require_columns, rows_as_arrays, to_numpy
from arrowpack.columns.schema import POSITION_IDS, SEGMENT_IDS, SEQ_LENGTHS
from arrowpack.columns.values import records_of
from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.torch.segments import Row, integers_of, segments_of
from arrowpack.util.arrays import Ints


class PackedRows:
    def __init__(self, given: Any) -> None:
        self.rows = rows = _as_rows(given)
        self.names = {name for row in rows for name in row}
        ids = [integers_of(row, "input_ids") for row in rows]
        self.widths = np.array([len(tokens) for tokens in ids])
        if not self.widths.any():
            raise InvalidValueError("Every row of the batch is empty.")
        self.input_ids: Ints = np.concatenate(ids)
        self.segments = [segments_of(row, len(one)) for row, one in zip(rows, ids, strict=True)]

    def first_position(self) -> int:
        row = self.rows[int(np.flatnonzero(self.widths)[0])]
        if POSITION_IDS not in row:
            return 0
        return int(integers_of({POSITION_IDS: row[POSITION_IDS][:1]}, POSITION_IDS)[0])

    def integers(self, name: str) -> Ints:
        self._require(name)
        pairs = zip(self.rows, self.widths.tolist(), strict=True)
        return np.concatenate([integers_of(row, name, width) for row, width in pairs])

    def require_known_padding(self) -> None:
        """From positions alone, a pad token looks like a sequence of one token."""
        for row, segments in zip(self.rows, self.segments, strict=True):
            if segments.is_padding.any() and not row.keys() >= {SEQ_LENGTHS, SEGMENT_IDS}:
                raise InvalidValueError(
                    f"To number the sequences, the rows need {SEQ_LENGTHS!r}, and {SEGMENT_IDS!r} "
                    "if they are padded. Set remove_unused_columns=False."
                )

    def kept(self, name: str) -> tuple[NDArray[Any] | list[Any], bool]:
        """A column's values, and whether there is one per token instead of one per sequence."""
        self._require(name)
        parts = [row[name] for row in self.rows]
        sizes = [len(part) if hasattr(part, "__len__") else -1 for part in parts]
        per_sequence = sizes == [int((~one.is_padding).sum()) for one in self.segments]
        if not per_sequence and sizes != self.widths.tolist():
            raise InvalidValueError(
                f"Column {name!r} has neither one value per token nor one per sequence. Add it "
                "before packing."
            )
        try:
            values = np.concatenate([to_numpy(part) for part in parts if len(part)])
        except ValueError:
            values = np.empty(0, object)
        if values.dtype.kind in "biuf":
            from_python = values.dtype == np.float64 and isinstance(parts[0], list)
            return values.astype(np.float32) if from_python else values, not per_sequence
        if not per_sequence:
            raise InvalidTypeError(
                f"Column {name!r} must hold numbers of one shape, without nulls."
            )
        return [value for part in parts for value in part], False

    def _require(self, name: str) -> None:
        if name not in self.names:
            raise InvalidValueError(
                f"The rows have no column {name!r}. If a trainer removed it, set "
                "remove_unused_columns=False."
            )
        if any(name not in row for row in self.rows):
            raise InvalidValueError(f"Some rows have the column {name!r}, and some don't.")


def _as_rows(given: Any) -> Sequence[Row]:
    if isinstance(given, pa.RecordBatch):
        given = pa.table(given)
    if isinstance(given, pa.Table):
        given = {name: given[name] for name in given.column_names}
    if isinstance(given, Mapping):
        require_columns(given)
        arrow = {name: one for name, one in given.items() if isinstance(one, pa.ChunkedArray)}
        given = records_of({**given, **{name: rows_as_arrays(arrow[name]) for name in arrow}}, 0)
    if (
        not isinstance(given, Sequence)
        or not given
        or not all(isinstance(row, Mapping) and "input_ids" in row for row in given)
    ):
        raise InvalidTypeError(
            "Expected a list of one or more rows, each with 'input_ids', or the result of "
            "arrowpack.pack."
        )
    return given
