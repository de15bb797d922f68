"""Reordering more rows than memory holds: each is written to the bucket of its new position.

A spill file is a series of small IPC streams, so one file per shard serves any number of buckets.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import as_arrow
from arrowpack.core.columns.sizes import within_bytes
from arrowpack.errors import FileError
from arrowpack.sources.listing import Source
from arrowpack.storage.target import Target
from arrowpack.util.arrays import Ints
from arrowpack.util.atomic import arrow_sink

_TOKENS_PER_PIECE = 8  # a piece's memory overhead, counted in tokens
_MAX_EXTRA_BYTES = 96 << 20


class Segment(NamedTuple):
    """The bytes of a spill file that hold some rows of one bucket."""

    bucket: int
    path: Source
    start: int
    size: int


def bucket_edges(tokens: Ints, pieces: Ints, extra_bytes: Ints, limit: int) -> Ints:
    """Offsets that divide rows into buckets of about `limit` tokens. There is at least one."""
    ends = np.cumsum(tokens + _TOKENS_PER_PIECE * pieces)
    cuts = np.flatnonzero(np.diff(ends // limit, prepend=0)[:-1]) + 1
    cuts = np.union1d(cuts, within_bytes(extra_bytes, _MAX_EXTRA_BYTES)[1:-1])
    return np.concatenate([[0], cuts, [len(tokens)]])


def spill(
    path: Target,
    tables: Iterable[tuple[pa.Table, Ints]],
    edges: Ints,
    wanted: Collection[int] | None = None,
) -> list[Segment]:
    """Write the rows of the `wanted` buckets, or of all buckets, to one file.

    Each table comes with its rows' new positions, ascending. `edges` bound the buckets.
    """
    segments = []
    with path.create(durable=False) as created, arrow_sink(created) as file:
        for table, positions in tables:
            # Store positions in the last column; a name could clash.
            table = table.append_column("", as_arrow(positions))
            cuts = np.searchsorted(positions, edges)
            for bucket in np.flatnonzero(np.diff(cuts)).tolist():
                if wanted is None or bucket in wanted:
                    start = file.tell()
                    with pa.ipc.new_stream(file, table.schema) as stream:
                        stream.write_table(table[cuts[bucket] : cuts[bucket + 1]])
                    segments.append(Segment(bucket, path, start, file.tell() - start))
    return segments


@contextmanager
def table_writer(path: Target, schema: pa.Schema) -> Iterator[pa.ipc.RecordBatchStreamWriter]:
    """A writer for a temporary file that will be read from start to end."""
    with (
        path.create(durable=False) as file,
        arrow_sink(file) as sink,
        pa.ipc.new_stream(sink, schema) as writer,
    ):
        yield writer


def by_bucket(segments: Iterable[Segment], buckets: int) -> list[list[Segment]]:
    found: list[list[Segment]] = [[] for _ in range(buckets)]
    for segment in segments:
        found[segment.bucket].append(segment)
    return found


def load(segments: Sequence[Segment]) -> tuple[pa.Table, Ints]:
    """The rows of one bucket, and the order that puts them in their new positions."""
    tables = []
    for segment in segments:
        try:
            with segment.path.open() as file:
                file.seek(segment.start)
                tables.append(pa.ipc.open_stream(file.read_buffer(segment.size)).read_all())
        except OSError as error:
            raise FileError(
                f"Can't read {segment.path}: {error}. All workers must see this folder."
            ) from None
    table = pa.concat_tables(tables)
    last = table.num_columns - 1
    return table.remove_column(last), np.argsort(table.column(last).to_numpy())
