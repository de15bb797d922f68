"""The input, checked and indexed: after this, any piece of it can be copied."""

from __future__ import annotations

from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.budgets import measure_budgets
from arrowpack.core.columns.copying.gather import Runs
from arrowpack.core.columns.copying.kernels import INDEX_BITS
from arrowpack.core.columns.digest import keys_of, starts_group
from arrowpack.core.columns.index import Column, index_lists, index_values, is_number
from arrowpack.core.columns.names import INPUT_IDS
from arrowpack.core.columns.padding import interleaved, pad_chunk
from arrowpack.core.columns.prefix_search import find_prefixes
from arrowpack.core.columns.rows import build_rows
from arrowpack.core.columns.schema import has_pairs, roles_of
from arrowpack.core.columns.sizes import extra_bytes, is_wide, within_bytes
from arrowpack.core.columns.tokens import must_be_complete, refuse_missing_values
from arrowpack.core.columns.unpadding import ATTENTION_MASK, is_all_ones, real_ranges
from arrowpack.core.columns.validity import check_buffers
from arrowpack.core.planning.groups import Groups
from arrowpack.core.planning.pack_plan import PackPlan, plan_packs
from arrowpack.core.planning.pieces import Pieces, cut
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.errors import Arg, Placeholder, RowError
from arrowpack.options import Options
from arrowpack.util.arrays import Ints
from arrowpack.util.in_map import is_in_map
from arrowpack.util.threads import map_in_order

_THREADED_ROWS = 1 << 17
_BATCH_BYTES = 16 << 20
_ALL = slice(None)


class Sequences:
    """The rows of `table`, or only those in `selection`, in its order."""

    def __init__(self, table: pa.Table, options: Options, selection: Ints | None = None) -> None:
        self.options = options
        self.roles = roles = roles_of(table.schema, options)
        check_buffers(table)
        self.table = table
        self.columns: dict[str, Column] = {}
        self._selection = _ALL if selection is None else selection

        names = [roles.column, *(name for name in roles.tokens if name != roles.column)]
        index = partial(self._index_tokens, table)
        indexed = map_in_order(index, names) if len(table) > _THREADED_ROWS else map(index, names)
        self.columns[roles.column], self.lengths = next(indexed)
        for name, (column, lengths) in zip(names[1:], indexed, strict=True):
            self._require_aligned(name, lengths)
            self.columns[name] = column
        self.padding = self._remove_padding()
        """How many of the table's tokens are not in `lengths`."""
        for name, column in self.columns.items():
            is_found = options.column is None and name == roles.column
            if must_be_complete(name, column.gatherer.dtype, is_found):
                refuse_missing_values(name, column, self.lengths)
        for name in roles.carried:
            self.columns[name] = self._selected(index_values(table.column(name)))
        self.groups = None if options.group_by is None else self._groups(table, options.group_by)

        budgets = measure_budgets(table, roles.streams, options)
        self.budgets = budgets and budgets.take(self._selection)
        self.streams = {
            name: Sequences(table.select([name]), options.for_stream(name), selection)
            for name in roles.streams
        }

    def whole(self) -> Pieces:
        """Each row as it is, even if it is empty or too long."""
        return Pieces.whole(self.lengths, self.budgets)

    def cut(self, tokens_before: int = 0) -> Pieces:
        prefixes = None if self.groups is None else self.prefixes  # only a group's size needs them
        return cut(self.lengths, self.options, self.groups, self.budgets, prefixes, tokens_before)

    def plan(self) -> PackPlan:
        """One plan for all rows."""
        return plan_packs(self.lengths, self.options, self.groups, self.budgets, self.prefixes)

    @cached_property
    def prefixes(self) -> Prefixes | None:
        """What the rows have in common, if the options share it."""
        return self.find_prefixes() if self.options.share_prefixes else None

    def find_prefixes(self, rows: slice = _ALL) -> Prefixes:
        columns = {
            name: Column(self.columns[name].gatherer, self.columns[name].locations[rows])
            for name in self.roles.tokens
        }
        return find_prefixes(columns, self.roles.column, self.lengths[rows])

    def stream_pieces(self, pieces: Pieces) -> list[tuple[Sequences, Pieces]]:
        """Each second token stream, with its side of these pieces."""
        if pieces.budgets is None:
            return []
        rows, kept = (
            pieces.rows,
            dict(zip(dict(self.options.budgets), pieces.budgets.sizes.T, strict=True)),
        )
        return [
            (stream, Pieces.shortened(rows, stream.lengths[rows], kept[name].copy(), self.options))
            for name, stream in self.streams.items()
        ]

    def _remove_padding(self) -> int:
        mask = self.columns.get(ATTENTION_MASK)
        if mask is None or not is_number(mask.gatherer.dtype):
            return 0
        has_all_rows = len(self.lengths) == len(self.table)
        if has_all_rows and is_all_ones(self.table[ATTENTION_MASK]):
            return 0
        starts, lengths = real_ranges(mask, self.lengths)
        padding = int(self.lengths.sum() - lengths.sum())
        if padding:
            self.lengths = lengths
            for name, (gatherer, locations) in self.columns.items():
                self.columns[name] = Column(gatherer, locations + starts)
        return padding

    def _groups(self, table: pa.Table, name: str) -> Groups:
        ids = starts_group(keys_of(table, name)[self._selection]).cumsum()
        column = self.columns[name]
        are_pairs = has_pairs(table.schema)
        return Groups(ids, lambda row: column.at(np.array([row]))[0].as_py(), are_pairs)

    def _selected(self, column: Column) -> Column:
        return Column(column.gatherer, column.locations[self._selection])

    def _index_tokens(self, table: pa.Table, name: str) -> tuple[Column, Ints]:
        options = self.options
        padding = [pad_chunk(self.roles.pad_values[name], options)] if options.pads else []
        column, lengths = index_lists(name, table.column(name), *padding)
        return self._selected(column), lengths[self._selection]

    def _require_aligned(self, name: str, lengths: Ints) -> None:
        differs = lengths != self.lengths
        if differs.any():
            row = int(differs.argmax())
            raise RowError(
                f"Column {name!r} has {lengths[row]} values in",
                row,
                f", but {self.roles.column!r} has {self.lengths[row]}. Token columns must be "
                "equally long.",
                *_unaligned_advice(name, self.table.schema, self.roles.column, self.options),
            )

    def fragments(self, pieces: Pieces) -> Pieces:
        """The ranges of input that `pieces` are copied from.

        Those are the pieces themselves, except under `keep_last`: a truncated piece then has
        two fragments: the start of its sequence, and the end.
        """
        keep = self.options.keep_last
        if not (keep and self.options.truncates):
            return pieces
        full = self.lengths[pieces.rows]
        tails = np.where(pieces.lengths < full, np.minimum(pieces.lengths, keep), 0)
        starts = np.column_stack([pieces.starts, full - tails]).ravel()
        lengths = np.column_stack([pieces.lengths - tails, tails]).ravel()
        return Pieces(np.repeat(pieces.rows, 2), starts, lengths)

    def tokens(
        self, name: str, fragments: Pieces, total: int, pads: Ints | None = None
    ) -> pa.Array:
        """A token column's values in `fragments`, with `pads[i]` pad values after piece `i`."""
        gatherer, locations = self.columns[name]
        starts, lengths = locations[fragments.rows] + fragments.starts, fragments.lengths
        if pads is not None:
            starts = interleaved(starts, len(gatherer.chunks) - 1 << INDEX_BITS, len(pads))
            lengths = interleaved(lengths, pads, len(pads))
        return gatherer.gather(Runs(starts, lengths, total))

    def extra_bytes(self, pieces: Pieces) -> Ints:
        """Of each piece, above what limits on tokens and pieces allow for. For all rows only."""
        if self._extra_bytes is None:
            return np.zeros(len(pieces.rows), np.int64)
        per_row, per_token = self._extra_bytes
        return per_row[pieces.rows] + per_token[pieces.rows] * pieces.lengths

    @cached_property
    def _extra_bytes(self) -> tuple[Ints, Ints] | None:
        if not is_wide(self.table.schema, self.roles):
            return None
        return extra_bytes(self.table, self.roles, self.lengths)

    def in_batches(self, pieces: Pieces) -> list[slice]:
        """Ranges of the pieces that are small enough to extract. A split repeats carried values."""
        return [
            slice(*pair)
            for pair in pairwise(within_bytes(self.extra_bytes(pieces), _BATCH_BYTES).tolist())
        ]

    def extract(self, pieces: Pieces) -> pa.Table:
        """A copy of each piece, as a row of its own."""
        roles, lengths = self.roles, dict[str, Ints]()
        columns: dict[str, Column] = {}
        for sequences, stream_pieces in [*self.stream_pieces(pieces), (self, pieces)]:
            fragments = sequences.fragments(stream_pieces)
            lengths |= dict.fromkeys(sequences.roles.tokens, fragments.lengths)
            for name, (gatherer, locations) in sequences.columns.items():
                starts = locations[fragments.rows] + fragments.starts * (name in lengths)
                columns[name] = Column(gatherer, starts)
        count, each = len(fragments.rows), len(fragments.rows) // max(len(pieces.rows), 1)
        joins = np.arange(count), np.arange(len(pieces.rows) + 1) * each
        return pa.Table.from_batches(
            build_rows(roles.pieces, columns, lengths, *joins), roles.pieces
        )


def _unaligned_advice(
    name: str, schema: pa.Schema, planned: str, options: Options
) -> list[str | Arg]:
    """What to do with a list column whose lengths are not those of the `planned` column."""
    parts: list[str | Arg] = [f" If you don't need {name!r}, remove it"]
    if is_in_map():
        parts += [f" before map, with dataset.remove_columns({name!r}): map removes it too late."]
    else:
        parts += [" before packing."]

    def carrying(tokens: str, carried: str) -> list[str | Arg]:
        carry = Arg("carry", [*options.carry, carried])
        describes = f"{carried!r} describes the whole sequence, pass "
        if options.column is not None or planned == INPUT_IDS:
            return [f" If {describes}", carry, "."]
        column = Arg("column", tokens)
        return [f" If {tokens!r} holds the tokens and {describes}", column, " and ", carry, "."]

    parts += carrying(planned, name)
    if not is_number(schema.field(name).type.value_type):
        return parts
    if options.column is None and planned != INPUT_IDS:
        parts += carrying(name, planned)
    budgets = Arg("budgets", {**dict(options.budgets), name: Placeholder("SIZE")})
    return [*parts, f" If {name!r} is a second stream of tokens, pass ", budgets, "."]
