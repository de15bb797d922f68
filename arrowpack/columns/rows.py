"""Building ordinary rows, a sequence each, from stretches of other rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa

from arrowpack.columns.blocks import build_blocks, spans_of
from arrowpack.columns.gather import Runs
from arrowpack.columns.index import Column, list_array
from arrowpack.jit import Ints, offsets_of


def build_rows(
    schema: pa.Schema,
    columns: Mapping[str, Column],
    tokens: Collection[str],
    lengths: Ints,
    order: Ints,
    offsets: Ints,
) -> Iterator[pa.RecordBatch]:
    """Row `r` joins the stretches `order[offsets[r]:offsets[r + 1]]`.

    `columns` and `lengths` have an entry for each stretch. A column that isn't among `tokens` takes
    its value from the row's first stretch.
    """
    places = offsets_of(lengths[order])

    def block(start: int, stop: int) -> pa.RecordBatch:
        stretches, firsts = order[offsets[start] : offsets[stop]], order[offsets[start:stop]]
        ends = places[offsets[start : stop + 1]] - places[offsets[start]]
        arrays = []
        for field in schema:
            source, locations = columns[field.name]
            if field.name in tokens:
                runs = Runs(locations[stretches], lengths[stretches], int(ends[-1]))
                arrays.append(list_array(field.type, ends, source.gather(runs)))
            else:
                arrays.append(columns[field.name].at(firsts))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    sizes = np.diff(places[offsets])
    row_bytes = np.full(len(sizes), 64.0)
    for name in schema.names:
        row_bytes += columns[name].source.value_bytes * (sizes if name in tokens else 1)
    return build_blocks(block, spans_of(row_bytes))
