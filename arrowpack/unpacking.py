"""`unpack`: packs back to rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.batches import through_arrow
from arrowpack.columns.blocks import build_blocks, spans_of
from arrowpack.columns.gather import Runs
from arrowpack.columns.index import list_array
from arrowpack.columns.packs import Packs
from arrowpack.columns.schema import require_column
from arrowpack.errors import InvalidValueError
from arrowpack.fingerprint import versioned
from arrowpack.jit import Ints, offsets_of


@versioned
def unpack(table: Any, *, row_index: str | None = None) -> Any:
    """Give back a row for each piece, without padding and without the columns that `pack` added.

    >>> from arrowpack import pack
    >>> rows = {"input_ids": [[1], [2, 3, 4, 5, 6]]}
    >>> unpack(pack(rows, 3, overflow="split"))
    {'input_ids': [[2, 3, 4], [5, 6], [1]]}
    >>> unpack(pack(rows, 3, overflow="split", row_index="row"), row_index="row") == rows
    True

    Args:
        table: Packed rows, in any form that `pack` takes.
        row_index: The column that `pack` made under this option. It is used to restore the input's
            order and to join split pieces, and is then left out.
    """

    def to_table(packed: pa.Table) -> pa.Table:
        schema, batches = unpack_batches(packed, row_index)
        return pa.Table.from_batches(batches, schema)

    return through_arrow(table, to_table)


def unpack_batches(
    table: pa.Table, row_index: str | None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    packs = Packs(table)
    if row_index is None:
        order, offsets = np.arange(len(packs.lengths)), np.arange(len(packs.lengths) + 1)
    else:
        require_column(table.column_names, row_index, "row_index")
        order, offsets = _by_input_row(packs, row_index)
    schema = packs.unpacked_schema(without=row_index)
    columns = {name: packs.by_piece(name) for name in schema.names}
    places = offsets_of(packs.lengths[order])

    def block(start: int, stop: int) -> pa.RecordBatch:
        pieces, firsts = order[offsets[start] : offsets[stop]], order[offsets[start:stop]]
        ends = places[offsets[start : stop + 1]] - places[offsets[start]]
        arrays = []
        for field in schema:
            source, locations = columns[field.name]
            if field.name in packs.tokens:
                runs = Runs(locations[pieces], packs.lengths[pieces], int(ends[-1]))
                arrays.append(list_array(field.type, ends, source.gather(runs)))
            else:
                arrays.append(source.gather(Runs.singles(locations[firsts])))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    tokens = np.diff(places[offsets])
    row_bytes = np.full(len(tokens), 64.0)
    for name, (source, _) in columns.items():
        row_bytes += source.value_bytes * (tokens if name in packs.tokens else 1)
    return schema, build_blocks(block, spans_of(row_bytes))


def _by_input_row(packs: Packs, row_index: str) -> tuple[Ints, Ints]:
    """The pieces in input order, and the offsets of each input row among them."""
    rows = packs.integers(row_index)
    # Packs that kept the input's order hold a sequence's pieces in order. In any others, the
    # full-length pieces are in order, and the remainder may lie anywhere.
    in_order = bool((rows[1:] >= rows[:-1]).all())
    order = np.arange(len(rows)) if in_order else np.lexsort((-packs.lengths, rows))
    continues = np.flatnonzero(np.diff(rows[order]) == 0)

    # A sequence is cut only where a pack ends. Equal numbers elsewhere are different sequences.
    ends_a_pack = np.zeros(len(rows) + 1, np.bool_)
    ends_a_pack[packs.offsets] = True
    strays = order[continues][~ends_a_pack[order[continues] + 1]]
    if len(strays):
        raise InvalidValueError(
            f"Number {rows[strays[0]]} stands for more than one sequence in column {row_index!r}. "
            "Each call of pack counts from 0, and Dataset.map makes a call for each batch. Pack "
            "with pack_dataset, or unpack without row_index."
        )
    return order, np.delete(np.arange(len(rows) + 1), continues + 1)
