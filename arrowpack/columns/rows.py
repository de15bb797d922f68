"""Building unpacked rows, one sequence each, from fragments of other rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa

from arrowpack.columns.copying.blocks import block_ranges, build_blocks
from arrowpack.columns.copying.gather import Runs
from arrowpack.columns.index import Column, list_array
from arrowpack.util.arrays import Ints, offsets_of


def build_rows(
    schema: pa.Schema,
    columns: Mapping[str, Column],
    tokens: Collection[str],
    lengths: Ints,
    order: Ints,
    offsets: Ints,
) -> Iterator[pa.RecordBatch]:
    """Row `r` joins the fragments `order[offsets[r]:offsets[r + 1]]`.

    `columns` and `lengths` have one entry per fragment. A column that isn't among `tokens` takes
    its value from the row's first fragment.
    """
    output_offsets = offsets_of(lengths[order])

    def block(start: int, stop: int) -> pa.RecordBatch:
        fragments, firsts = order[offsets[start] : offsets[stop]], order[offsets[start:stop]]
        ends = output_offsets[offsets[start : stop + 1]] - output_offsets[offsets[start]]
        arrays = []
        for field in schema:
            gatherer, locations = columns[field.name]
            if field.name in tokens:
                runs = Runs(locations[fragments], lengths[fragments], int(ends[-1]))
                arrays.append(list_array(field.type, ends, gatherer.gather(runs)))
            else:
                arrays.append(columns[field.name].at(firsts))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    sizes = np.diff(output_offsets[offsets])
    row_bytes = np.full(len(sizes), 64.0)
    for name in schema.names:
        row_bytes += columns[name].gatherer.value_bytes * (sizes if name in tokens else 1)
    return build_blocks(block, block_ranges(row_bytes))
