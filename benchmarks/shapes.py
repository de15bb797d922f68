"""Synthetic inputs with log-normal lengths."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

LIKE_TRL = {"overflow": "truncate", "position_ids": False}


class Shape(NamedTuple):
    name: str
    rows: int
    mu: float
    sigma: float
    seq_length: int

    def lengths(self, scale: float = 1, seed: int = 0) -> np.ndarray:
        drawn = np.random.default_rng(seed).lognormal(self.mu, self.sigma, int(self.rows * scale))
        return np.maximum(1, drawn.astype(np.int64))

    def table(self, scale: float = 1, seed: int = 0) -> pa.Table:
        offsets = np.concatenate([[0], self.lengths(scale, seed).cumsum()])
        tokens = np.random.default_rng(seed).integers(0, 50_000, offsets[-1], dtype=np.int32)
        columns = {"input_ids": tokens, "labels": tokens.astype(np.int64)}
        return pa.table({name: pa.ListArray.from_arrays(offsets, v) for name, v in columns.items()})


def batches_of(table: pa.Table) -> list[pa.Table]:
    """Of 1,000 rows, each with buffers of its own, as in a dataset."""
    return [
        pa.table([pa.concat_arrays([column]) for column in batch.columns], table.column_names)
        for batch in table.to_batches(1000)
    ]


SHORT = Shape("short", 1_000_000, 3.7, 0.6, 512)
CHAT = Shape("chat", 200_000, 5.7, 0.9, 2048)
LONG = Shape("long", 20_000, 7.6, 1.1, 8192)
SHAPES = [SHORT, CHAT, LONG]
