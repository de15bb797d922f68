"""`unpack`: packs back to rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.core.batches import through_arrow
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.schema import require_column
from arrowpack.errors import Arg, InvalidValueError
from arrowpack.util.arrays import Ints
from arrowpack.util.checks import boolean
from arrowpack.util.fingerprint import versioned


@versioned
def unpack(table: Any, *, row_index: str | None = None, keep_index: bool = False) -> Any:
    """Turn packs back into rows, one for each piece.

    The rows have no padding, and none of the columns that `pack` added.

    >>> from arrowpack import pack
    >>> rows = {"input_ids": [[1], [2, 3, 4, 5, 6]]}
    >>> unpack(pack(rows, 3, overflow="split"))
    {'input_ids': [[2, 3, 4], [5, 6], [1]]}
    >>> unpack(pack(rows, 3, overflow="split", row_index="row"), row_index="row") == rows
    True

    Args:
        table: Packs, in any form that `pack` takes.
        row_index: The column that the `row_index` option of `pack` added. It is used to restore the
            order of the input, and to join the pieces of split sequences. It is then left out.
        keep_index: Keep the `row_index` column. Empty and dropped sequences give no row, so you
            need this column to match the rows with the input.

    Returns:
        A dict for a plain dict, and a pyarrow `Table` for anything else.
    """

    require_index_to_keep(row_index, keep_index)

    def to_table(packed: pa.Table) -> pa.Table:
        packs = Packs(packed)
        schema = packs.unpacked_schema(without=None if keep_index else row_index)
        if row_index is None:
            return packs.pieces(schema)
        require_column(packed.column_names, row_index, "row_index")
        joins = by_input_row(packs.integers(row_index), packs.lengths, packs.offsets, row_index)
        return pa.Table.from_batches(packs.rows(schema, *joins), schema)

    return through_arrow(table, to_table)


def require_index_to_keep(row_index: str | None, keep_index: bool) -> None:
    if boolean("keep_index", keep_index) and row_index is None:
        raise InvalidValueError(
            Arg("keep_index"), " needs ", Arg("row_index"), ", to name the column."
        )


def by_input_row(rows: Ints, lengths: Ints, offsets: Ints, row_index: str) -> tuple[Ints, Ints]:
    """The pieces in input order, and the offsets of each input row among them.

    `rows` and `lengths` describe each piece, and `offsets` each pack.
    """
    # Packs that kept the input's order hold a sequence's pieces in order. In any others, the
    # full-length pieces are in order, and the remainder may be anywhere.
    in_order = bool((rows[1:] >= rows[:-1]).all())
    order = np.arange(len(rows)) if in_order else np.lexsort((-lengths, rows))
    continues = np.flatnonzero(np.diff(rows[order]) == 0)

    # A sequence is cut only where a pack ends. Equal numbers elsewhere are different sequences.
    ends_a_pack = np.zeros(len(rows) + 1, np.bool_)
    ends_a_pack[offsets] = True
    continued = order[continues]
    is_cut = ends_a_pack[continued + 1]
    if not in_order:
        is_cut &= lengths[continued] == lengths.max()
    repeats = continued[~is_cut]
    if len(repeats):
        raise InvalidValueError(
            f"Number {rows[repeats[0]]} is used by more than one sequence in column {row_index!r}. "
            "Each call of pack counts from 0, so these packs are from several calls. Pack all rows "
            "in one call, as pack_dataset does, or unpack without row_index."
        )
    return order, np.delete(np.arange(len(rows) + 1), continues + 1)
