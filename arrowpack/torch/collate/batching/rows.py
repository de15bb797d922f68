"""The rows that a collator gets, as columns that lie end to end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.batches import require_columns, rows_as_arrays, to_numpy
from arrowpack.core.columns.schema import POSITION_IDS, SEGMENT_IDS, SEQ_LENGTHS, added_name
from arrowpack.core.columns.values import records_of
from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.torch.collate.batching.segments import Row, integers_of, is_packed, segments_of
from arrowpack.torch.collate.batching.trees import TREE_INPUT_IDS, prefixes_of, with_input_ids
from arrowpack.util.arrays import Ints, offsets_of


class PackedRows:
    """The rows of one batch. A row that isn't packed counts as a pack of one sequence."""

    def __init__(self, given: Any) -> None:
        self.rows = rows = [with_input_ids(row) for row in _as_rows(given)]
        self.names = {name for row in rows for name in row}
        ids = [integers_of(row, "input_ids") for row in rows]
        self.widths = np.array([len(tokens) for tokens in ids])
        if not self.widths.any():
            raise InvalidValueError("Every row of the batch is empty.")
        self.input_ids: Ints = np.concatenate(ids)
        self.segments = [
            segments_of(row, len(tokens)) for row, tokens in zip(rows, ids, strict=True)
        ]

    def first_position(self) -> int:
        row = self.rows[int(np.flatnonzero(self.widths)[0])]
        if POSITION_IDS not in row:
            return 0
        return int(integers_of({POSITION_IDS: row[POSITION_IDS][:1]}, POSITION_IDS)[0])

    def integers(self, name: str) -> Ints:
        self._require(name)
        pairs = zip(self.rows, self.widths.tolist(), strict=True)
        return np.concatenate([integers_of(row, name, width) for row, width in pairs])

    def mask(self, name: str) -> Ints:
        """A loss mask. It may be stored as floats, but a weight is an error."""
        self._require(name)
        first = next(row[name][0] for row in self.rows if len(row[name]))
        if isinstance(first.item() if hasattr(first, "item") else first, float):
            values = np.concatenate([_numbers(row[name]) for row in self.rows])
        else:
            values = self.integers(name)
        if len(values) != len(self.input_ids) or ((values != 0) & (values != 1)).any():
            raise InvalidValueError(
                f"Column {name!r} is a loss mask, so it must have 0 or 1 for each token. If it "
                "holds weights, give it another name, and pass it on with the collator's keep."
            )
        return np.asarray(values, np.int64)

    @cached_property
    def counts(self) -> list[int]:
        """The number of sequences in each row."""
        return [int((~segments.is_padding).sum()) for segments in self.segments]

    @cached_property
    def lengths(self) -> Ints:
        """The stored length of each sequence."""
        return np.concatenate(
            [segments.lengths[~segments.is_padding] for segments in self.segments]
        )

    @cached_property
    def prefixes(self) -> Ints:
        """For each sequence, the tokens before its stored ones. Only tree packs have any."""
        pairs = zip(self.rows, self.counts, strict=True)
        return np.concatenate([prefixes_of(row, count) for row, count in pairs])

    @cached_property
    def is_tree(self) -> bool:
        """Tree packs that share nothing are ordinary packs."""
        return TREE_INPUT_IDS in self.names and bool(self.prefixes.any())

    @cached_property
    def prefix_by_token(self) -> Ints:
        """For each stored token, the prefix of its sequence. It is 0 on padding."""
        prefixes = np.zeros_like(self.input_ids)
        prefixes[self.is_token] = np.repeat(self.prefixes, self.lengths)
        return prefixes

    @cached_property
    def is_token(self) -> NDArray[np.bool_]:
        """False on padding."""
        return np.concatenate(
            [np.repeat(~segments.is_padding, segments.lengths) for segments in self.segments]
        )

    @cached_property
    def is_first(self) -> NDArray[np.bool_]:
        """True where a sequence or a run of padding starts."""
        lengths = np.concatenate([segments.lengths for segments in self.segments])
        is_first = np.zeros(len(self.input_ids), np.bool_)
        is_first[offsets_of(lengths)[:-1]] = True
        return is_first

    @cached_property
    def has_packs(self) -> bool:
        return any(map(is_packed, self.rows))

    def require_known_sequences(self) -> None:
        """Raise unless segment `i` of a row, not counting padding, is piece `i` of its pack."""
        for row, segments in zip(self.rows, self.segments, strict=True):
            # From positions alone, a pad token looks like a sequence of one token.
            is_padded_pack = is_packed(row) and segments.is_padding.any()
            if is_padded_pack and not row.keys() >= {SEQ_LENGTHS, SEGMENT_IDS}:
                raise InvalidValueError(
                    f"To number the sequences, the rows need {SEQ_LENGTHS!r}, and {SEGMENT_IDS!r} "
                    "if they are padded. Set remove_unused_columns=False."
                )
            if SEQ_LENGTHS in row:
                has_empty_sequence = not integers_of(row, SEQ_LENGTHS).all()
            else:
                has_empty_sequence = bool(segments.is_padding.all())
            if has_empty_sequence:
                raise InvalidValueError(
                    "A sequence has no 'input_ids', so the model has nothing to read for it. "
                    "Remove such rows before packing."
                )

    def is_stream(self, name: str) -> bool:
        """Whether the column was packed with a budget and lengths of its own."""
        return name in self.names and added_name(name, SEQ_LENGTHS) in self.names

    def stream(self, name: str) -> tuple[NDArray[Any], Ints]:
        """A second stream's values without padding, and the length of each sequence in it."""
        lengths_name = added_name(name, SEQ_LENGTHS)
        ids_name = added_name(name, SEGMENT_IDS)
        self._require(name)
        if not self.has_packs:
            whole = [_stream_values(row, name) for row in self.rows]
            return _joined(whole), np.array([len(values) for values in whole])
        self._require(lengths_name)
        lengths = [integers_of(row, lengths_name) for row in self.rows]
        parts = []
        for row, pieces, count in zip(self.rows, lengths, self.counts, strict=True):
            values = _stream_values(row, name)
            if ids_name in row:
                values = values[integers_of(row, ids_name, len(values)) != 0]
            if len(pieces) != count or pieces.sum() != len(values):
                raise InvalidValueError(
                    f"{lengths_name!r} counts {pieces.sum()} tokens in {len(pieces)} sequences, "
                    f"but the row has {len(values)} in {count}. Keep all columns of the packs, "
                    f"such as {ids_name!r}, and don't truncate them."
                )
            parts.append(values)
        return _joined(parts), np.concatenate(lengths)

    def entries(self, number: int, name: str) -> Sequence[Any]:
        """A carried column of one row. Where the row lacks it, each sequence has None."""
        count = self.counts[number]
        values = self.rows[number].get(name)
        if values is None:
            return [None] * count
        if not is_packed(self.rows[number]):
            return [values]
        if not hasattr(values, "__len__") or len(values) != count:
            raise InvalidValueError(
                f"Column {name!r} must have one entry for each of a pack's {count} sequences. Add "
                f"it before packing, and pass carry=[{name!r}]."
            )
        return list(values)

    def kept(self, name: str) -> tuple[NDArray[Any] | list[Any], bool]:
        """A column's values, and whether there is one per token instead of one per sequence."""
        self._require(name)
        if self.is_stream(name):
            raise InvalidValueError(
                f"Column {name!r} has lengths of its own, so it doesn't fit the batch. To get one "
                f"entry per sequence, pack with carry=[{name!r}]."
            )
        parts = [_from_arrow(row[name]) for row in self.rows]
        sizes = [len(part) if hasattr(part, "__len__") else -1 for part in parts]
        if self.has_packs:
            per_sequence = sizes == self.counts
        else:
            per_sequence = sizes != self.widths.tolist() or isinstance(parts[0], str)
            parts = [[part] for part in parts] if per_sequence else parts
        if not per_sequence and sizes != self.widths.tolist():
            raise InvalidValueError(
                f"Column {name!r} has neither one value per token nor one per sequence. Add it "
                "before packing."
            )
        try:
            values = np.concatenate([_numbers(part) for part in parts if len(part)])
        except ValueError:
            values = np.empty(0, object)
        if values.dtype.kind in "biuf":
            return values, not per_sequence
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


def _numbers(part: Any) -> NDArray[Any]:
    values = to_numpy(part)
    from_python = values.dtype == np.float64 and isinstance(part, list)
    return values.astype(np.float32) if from_python else values


def _stream_values(row: Row, name: str) -> NDArray[Any]:
    return integers_of(row, name) if name == "labels" else _numbers(row[name])


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """An empty part may have another type than the others."""
    return np.concatenate([part for part in parts if len(part)] or parts)


def _from_arrow(part: Any) -> Any:
    return part.as_py() if isinstance(part, pa.Scalar) else part


def _split(name: str, column: pa.ChunkedArray) -> Any:
    """Pixels stay in Arrow, as there are too many to make a Python object of each."""
    return list(column) if name.startswith("pixel_") else rows_as_arrays(column)


def _as_rows(given: Any) -> Sequence[Row]:
    if isinstance(given, pa.RecordBatch):
        given = pa.table(given)
    if isinstance(given, pa.Table):
        given = {name: given[name] for name in given.column_names}
    if isinstance(given, Mapping):
        require_columns(given)
        arrow = {
            name: column for name, column in given.items() if isinstance(column, pa.ChunkedArray)
        }
        given = records_of({**given, **{name: _split(name, arrow[name]) for name in arrow}}, 0)
    if not isinstance(given, Sequence) or not given or not all(map(_has_tokens, given)):
        raise InvalidTypeError(
            "Expected a list of one or more rows, each with 'input_ids', or the result of "
            f"arrowpack.pack. Tree packs have {TREE_INPUT_IDS!r} instead. If a trainer removed it, "
            "set remove_unused_columns=False."
        )
    return given


def _has_tokens(row: Any) -> bool:
    return isinstance(row, Mapping) and ("input_ids" in row or TREE_INPUT_IDS in row)
