"""Megatron-Bridge's packed Parquet, for fine-tuning."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.core.columns.index import as_arrow, list_array
from arrowpack.core.columns.packs import Packs
from arrowpack.exports.base import Create, Export, Read
from arrowpack.util.arrays import offsets_of
from arrowpack.util.atomic import arrow_sink

_FILE = "packs.parquet"
_SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "seq_start_id": pa.list_(pa.int32()),
    }
)
_TOKENS_PER_GROUP = 1 << 14  # its reader decodes a whole row group for each shuffled row


class Bridge(Export):
    name = "Megatron-Bridge"

    def files(self, destination: str) -> dict[str, str]:
        return {_FILE: destination} if destination.lower().endswith(".parquet") else {}

    def encode(self, packs: Packs) -> pa.Table:
        ids, edges, offsets = self.ids(packs), offsets_of(packs.lengths), offsets_of(packs.fills)
        next_is_trained = np.ones(len(ids), np.bool_)
        for _, excluded in self.masks(packs, ids):
            next_is_trained[:-1] &= ~excluded[1:]
        next_is_trained[edges[1:] - 1] = False
        starts = edges[:-1] - np.repeat(offsets[:-1], packs.counts)
        ids_type, mask_type, starts_type = _SCHEMA.types
        arrays = [
            list_array(ids_type, offsets, as_arrow(ids.astype(np.int32, copy=False))),
            list_array(mask_type, offsets, as_arrow(next_is_trained.view(np.int8))),
            list_array(starts_type, packs.offsets, as_arrow(starts.astype(np.int32))),
        ]
        return pa.Table.from_arrays(arrays, schema=_SCHEMA)

    def write(self, read: Read, create: Create) -> None:
        # Without a dictionary, Parquet stores each value of the mask in four bytes.
        encoding = {
            "use_dictionary": ["loss_mask.list.element"],
            "write_statistics": False,
            "compression": "none",
        }
        with (
            create(_FILE) as file,
            arrow_sink(file) as sink,
            pq.ParquetWriter(sink, _SCHEMA, **encoding) as writer,
        ):
            for table in read():
                writer.write_table(table, max(_TOKENS_PER_GROUP // self.seq_length, 1))

    def usage(self, destination: str) -> str:
        return (
            f"PackedSequenceSpecs(packed_sequence_size={self.seq_length}, "
            f"packed_train_data_path={destination!r})"
        )
