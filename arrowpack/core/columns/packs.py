"""A packed table, checked and indexed by piece: the counterpart of `Sequences`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.copying.gather import Runs
from arrowpack.core.columns.index import Column, as_numpy, index_lists, is_list, plain_list
from arrowpack.core.columns.names import INPUT_IDS, PREFIX_LENGTHS, TREE
from arrowpack.core.columns.paths import Paths, check_prefix_lengths, untrained_value
from arrowpack.core.columns.rows import build_rows
from arrowpack.core.columns.schema import (
    POSITION_IDS,
    SEGMENT_IDS,
    SEQ_LENGTHS,
    added_name,
    features_metadata,
    recorded_tokens,
    renamed,
    require_unique,
    streams_in,
    tokens_metadata,
)
from arrowpack.core.columns.segments import decode_segments
from arrowpack.core.columns.validity import check_buffers
from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError
from arrowpack.util.arrays import Ints, offsets_of, ranges

_ADDED = (SEQ_LENGTHS, POSITION_IDS, SEGMENT_IDS)
_USUALLY_TOKENS = ("input_ids", "labels", "token_type_ids", POSITION_IDS, "_mask", "_masks")


class Packs:
    """The pieces of a packed table, in the order in which they are stored.

    `datasets` and other tools drop metadata, so the data tells the columns apart: a token column
    has one value per token, and a carried column has one value per piece.
    """

    def __init__(self, table: pa.Table) -> None:
        self._table, self._schema = table, table.schema
        schema = table.schema
        require_packed(schema)
        check_buffers(table)
        self._recorded = recorded_tokens(schema)
        self.columns: dict[str, Column] = {}
        self.sizes: dict[str, Ints] = {}
        """For each column, the number of values in each pack."""
        for name in schema.names:
            self.columns[name], self.sizes[name] = index_lists(name, table.column(name))

        self.counts = self.sizes[SEQ_LENGTHS]
        self.offsets = offsets_of(self.counts)
        """Pack `p` holds the pieces from `offsets[p]` up to `offsets[p + 1]`."""
        self.lengths = self.integers(SEQ_LENGTHS)
        """The tokens that each piece stores."""
        output_offsets = offsets_of(self.lengths)
        self.fills = np.diff(output_offsets[self.offsets])
        """The number of tokens in each pack."""
        self.starts = output_offsets[:-1] - np.repeat(
            output_offsets[self.offsets[:-1]], self.counts
        )
        """Where each piece starts in its pack."""

        after = schema.names[schema.get_field_index(SEQ_LENGTHS) :]
        self.added = [name for name in after if name in _ADDED]
        self.streams = {name: self._stream(table, name, after) for name in streams_in(schema)}
        """The second token streams, each as packs of its own."""
        self._widths = self.fills
        if SEGMENT_IDS in self.added:
            self._widths, self.starts = self.sizes[SEGMENT_IDS], self._starts_between_padding()
        others = {*self.streams, *self.added, *{PREFIX_LENGTHS} & set(after)} - set(_ADDED)
        self.tokens = [
            name
            for name, sizes in self.sizes.items()
            if name != SEQ_LENGTHS and name not in others and self._holds_tokens(name, sizes)
        ]

        self.tree_column = tree_column(schema, self.tokens)
        """In tree packs, the stored name of the column of ids."""
        self.shared = np.zeros_like(self.lengths)
        """The tokens that each piece takes from the sequence before it."""
        if self.tree_column is not None:
            self.added.append(PREFIX_LENGTHS)
            self.shared = self.integers(PREFIX_LENGTHS)
            check_prefix_lengths(self.lengths, self.shared, self.offsets)
        elif self.tokens and PREFIX_LENGTHS in after:
            self._refuse_renamed_trees()

    def _refuse_renamed_trees(self) -> None:
        """A `row_index` may be called `prefix_lengths` too, but only trees start each pack at 0."""
        shared = self.integers(PREFIX_LENGTHS)
        if shared.any() and not shared[self.offsets[:-1][self.counts > 0]].any():
            raise InvalidValueError(
                f"These are tree packs, but no token column starts with {TREE!r}, so each piece "
                f"would be read without its prefix. Keep the name {TREE + INPUT_IDS!r}."
            )

    def _stream(self, table: pa.Table, name: str, after: list[str]) -> Packs:
        names = {
            added_name(name, added): added for added in _ADDED if added_name(name, added) in after
        }
        self.added += names
        lengths = self.integers(added_name(name, SEQ_LENGTHS))
        stream_table = table.select([name, *names]).rename_columns([name, *names.values()])
        try:
            stream = Packs(stream_table.replace_schema_metadata(tokens_metadata([name])))
        except RowError as error:
            after_row = ". One of these columns was changed after packing."
            raise RowError(
                f"Column {name!r} doesn't match {', '.join(names)} in", error.row, after_row
            ) from None
        if name not in stream.tokens and len(lengths):
            raise InvalidValueError(f"Column {name!r} doesn't match {next(iter(names))!r}.")
        return stream

    def rows(self, schema: pa.Schema, order: Ints, offsets: Ints) -> Iterator[pa.RecordBatch]:
        """Row `r` joins the pieces `order[offsets[r]:offsets[r + 1]]`."""
        if self.tree_column is not None:
            return self._rows_of_trees(schema, order, offsets)
        columns = {name: self._by_piece(name) for name in schema.names}
        return build_rows(schema, columns, self.piece_lengths(), order, offsets)

    def _rows_of_trees(
        self, schema: pa.Schema, order: Ints, offsets: Ints
    ) -> Iterator[pa.RecordBatch]:
        """As `rows`, with the fragments of each piece's path in the place of the piece."""
        paths = Paths.of(self.lengths, self.shared)
        counts = np.diff(paths.offsets)
        owners = np.repeat(np.arange(len(counts)), counts)
        columns, lengths = {}, {}
        stored_names = {self.unpacked_name(stored): stored for stored in self.columns}
        for name in schema.names:
            stored = stored_names[name]
            gatherer, locations = self._by_piece(stored)
            if stored not in self.tokens:
                columns[name] = Column(gatherer, locations[owners])
                continue
            lengths[name] = paths.lengths
            columns[name] = Column(gatherer, locations[paths.sources])
            if (value := untrained_value(stored, gatherer.dtype)) is not None:
                columns[name] = paths.with_prefixes_off(columns[name], value)
        fragments = ranges(paths.offsets[order], counts[order])
        return build_rows(schema, columns, lengths, fragments, offsets_of(counts[order])[offsets])

    def piece_lengths(self) -> dict[str, Ints]:
        """For each column that has a value per token, in any stream."""
        streams = {name: stream.lengths for name, stream in self.streams.items()}
        return dict.fromkeys(self.tokens, self.lengths) | streams

    def pieces(self, schema: pa.Schema, order: Ints | None = None) -> pa.Table:
        """One row per piece, in `order` or as they are stored."""
        every = np.arange(len(self.lengths) + 1)
        batches = self.rows(schema, every[:-1] if order is None else order, every)
        return pa.Table.from_batches(batches, schema)

    def _by_piece(self, name: str) -> Column:
        """A column, with the location of each piece in it."""
        if name in self.streams:
            return self.streams[name]._by_piece(name)
        gatherer, locations = self.columns[name]
        if name in self.tokens:
            return Column(gatherer, np.repeat(locations, self.counts) + self.starts)
        return Column(gatherer, ranges(locations, self.counts))

    def values(self, name: str) -> pa.Array:
        """All values of a column, concatenated."""
        lists = self._table.column(name)
        if lists.num_chunks == 1 and not lists.null_count:
            return lists.chunk(0).flatten()  # without a copy
        (gatherer, locations), sizes = self.columns[name], self.sizes[name]
        return gatherer.gather(Runs(locations, sizes, int(sizes.sum())))

    def unpadded(self, name: str) -> pa.Array:
        """The values of a token column in all pieces, concatenated."""
        if name in self.tokens and SEGMENT_IDS not in self.added:
            return self.values(name)
        gatherer, locations = self._by_piece(name)
        return gatherer.gather(Runs(locations, self.lengths, int(self.fills.sum())))

    def integers(self, name: str) -> Ints:
        """A column with one non-negative integer per piece."""
        if not np.array_equal(self.sizes[name], self.counts):
            raise InvalidValueError(f"Column {name!r} has a value per token, not one per piece.")
        values = self.values(name)
        if not len(values):
            return np.empty(0, np.int64)
        if pa.types.is_integer(values.type) and not values.null_count:
            numbers: Ints = as_numpy(values).astype(np.int64)
            if numbers.min() >= 0 and (name != SEQ_LENGTHS or numbers.max() < 1 << 31):
                return numbers
        raise InvalidValueError(
            f"Column {name!r} must hold non-negative integers, without nulls. It was changed "
            "after packing, or it isn't the column that packing added."
        )

    def unpacked_schema(self, without: str | None = None) -> pa.Schema:
        kept = [field for field in self._schema if field.name not in (*self.added, without)]
        carried = [field.name for field in kept if field.name not in self.piece_lengths()]
        fields = [
            field.with_type(
                field.type.value_type if field.name in carried else plain_list(field.type)
            )
            for field in kept
        ]
        features = features_metadata(
            pa.schema(kept, self._schema.metadata), carried, lambda item: item.get("feature", item)
        )
        schema = pa.schema(fields, features or None)
        if self.tree_column is None:
            return schema
        return renamed(schema, self.tree_column, self.unpacked_name(self.tree_column))

    def unpacked_name(self, name: str) -> str:
        return name.removeprefix(TREE) if name == self.tree_column else name

    def _starts_between_padding(self) -> Ints:
        edges = offsets_of(self.sizes[SEGMENT_IDS])
        sizes, is_padding = decode_segments(as_numpy(self.values(SEGMENT_IDS)), edges)
        starts, lengths = offsets_of(sizes)[:-1][~is_padding], sizes[~is_padding]

        marked = np.flatnonzero(self.lengths)  # under budgets, a piece may be empty in a stream
        wrong = np.flatnonzero(
            np.searchsorted(starts, edges[1:]) != np.searchsorted(marked, self.offsets[1:])
        )
        if not len(wrong):
            pieces = marked[lengths != self.lengths[marked]]
            wrong = np.searchsorted(self.offsets, pieces, "right") - 1
        if len(wrong):
            after = f", compared with {SEQ_LENGTHS!r}. One of the two was changed after packing."
            raise RowError(f"Column {SEGMENT_IDS!r} marks other pieces in", wrong[0], after)
        within = np.zeros_like(self.lengths)
        within[marked] = starts - np.repeat(edges[:-1], self.counts)[marked]
        return within

    def _holds_tokens(self, name: str, sizes: Ints) -> bool:
        per_token, per_piece = sizes == self._widths, sizes == self.counts
        if per_token.all() != per_piece.all():
            return bool(per_token.all())
        if not per_token.all():
            row = int(max(per_token.argmin(), per_piece.argmin()))
            raise RowError(
                f"Column {name!r} has {sizes[row]} values in",
                row,
                f", where {SEQ_LENGTHS!r} counts {self._widths[row]} tokens in {self.counts[row]} "
                "pieces. A packed column has a value for each token in every row, or one for each "
                "piece in every row. Remove this one before unpacking.",
            )
        # Each pack has as many tokens as pieces, so the column could be either.
        if name in self.added:
            return True
        if self._recorded is not None:
            return name in self._recorded
        if (
            name.endswith(_USUALLY_TOKENS)
            or len(self.columns) - len(self.added) - len(self.streams) == 1
        ):
            return True
        if len(self.lengths):
            raise InvalidValueError(
                "Every piece is one token long and the table has lost its metadata, so column "
                f"{name!r} could be per token or per sequence. Remove it, or unpack more packs at "
                "a time."
            )
        return False


def tree_column(schema: pa.Schema, tokens: Sequence[str]) -> str | None:
    """Which of the token columns of a packed table holds the ids, if it has tree packs."""
    after = schema.names[schema.get_field_index(SEQ_LENGTHS) :]
    if PREFIX_LENGTHS in after:
        found = next((name for name in tokens if name.startswith(TREE)), None)
        if found is not None and (old_name := found.removeprefix(TREE)) in schema.names:
            raise InvalidValueError(
                f"Tree packs have their tokens in {found!r}, but these have {old_name!r} too. "
                f"Remove {old_name!r}."
            )
        return found
    if TREE + INPUT_IDS in tokens:
        raise InvalidValueError(
            f"Tree packs need the column {PREFIX_LENGTHS!r}, after {SEQ_LENGTHS!r}. Without it, "
            "their sequences lack their starts. Keep the columns as packing made them."
        )
    return None


def require_packed(schema: pa.Schema) -> None:
    require_unique(schema.names)
    if SEQ_LENGTHS not in schema.names:
        raise InvalidValueError(
            f"The input has no column {SEQ_LENGTHS!r}, so it isn't packed, or the boundaries of "
            "its sequences were removed."
        )
    for field in schema:
        if not is_list(field.type):
            raise InvalidTypeError(
                f"Every column of a packed table is a list, but {field.name!r} is {field.type}. "
                "Remove it before unpacking."
            )
