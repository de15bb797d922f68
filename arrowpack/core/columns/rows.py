"""Building unpacked rows, one sequence each, from fragments of other rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.copying.blocks import block_ranges, build_blocks
from arrowpack.core.columns.copying.gather import Runs
from arrowpack.core.columns.index import Column, list_array
from arrowpack.util.arrays import Ints, offsets_of


def build_rows(
    schema: pa.Schema,
    columns: Mapping[str, Column],
    lengths: Mapping[str, Ints],
    order: Ints,
    offsets: Ints,
) -> Iterator[pa.RecordBatch]:
    """Row `r` joins the fragments `order[offsets[r]:offsets[r + 1]]`.

    `columns`, and `lengths` for the token columns, have one entry per fragment. Any other column
    takes its value from the row's first fragment.
    """
    distinct = {id(sizes): sizes for sizes in lengths.values()}
    row_offsets = {key: offsets_of(sizes[order])[offsets] for key, sizes in distinct.items()}

    def block(start: int, stop: int) -> pa.RecordBatch:
        fragments, firsts = order[offsets[start] : offsets[stop]], order[offsets[start:stop]]
        arrays = []
        for field in schema:
            gatherer, locations = columns[field.name]
            if (field_lengths := lengths.get(field.name)) is not None:
                offsets_of_rows = row_offsets[id(field_lengths)]
                ends = offsets_of_rows[start : stop + 1] - offsets_of_rows[start]
                runs = Runs(locations[fragments], field_lengths[fragments], int(ends[-1]))
                arrays.append(list_array(field.type, ends, gatherer.gather(runs)))
            else:
                arrays.append(columns[field.name].at(firsts))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    row_bytes = np.full(len(offsets) - 1, 64.0)
    for name in schema.names:
        values = np.diff(row_offsets[id(lengths[name])]) if name in lengths else 1
        row_bytes += columns[name].gatherer.value_bytes * values
    return build_blocks(block, block_ranges(row_bytes))
