"""Seeded data for tests of code that handles ragged batches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from arrowpack.layouts.ragged import Ragged
from arrowpack.util.checks import integer

if TYPE_CHECKING:
    from torch.nn.utils.rnn import PackedSequence

__all__ = ["random_packed_sequence", "random_sequences"]


def random_sequences(
    batch_size: int, max_length: int, width: int, *, sorted: bool = False, seed: int = 0
) -> pa.Array:
    """An Arrow list array whose steps are `width` float32 values from the normal distribution.

    Lengths are uniform from 1 to `max_length`, and longest first if `sorted`.
    """
    rng = np.random.default_rng(integer("seed", seed, 0))
    lengths = 1 + rng.integers(
        integer("max_length", max_length, 1), size=integer("batch_size", batch_size, 0)
    )
    values = rng.standard_normal((lengths.sum(), integer("width", width, 1)), np.float32)
    return Ragged(values, -np.sort(-lengths) if sorted else lengths).to_arrow()


def random_packed_sequence(
    batch_size: int, max_length: int, width: int, *, sorted: bool = False, seed: int = 0
) -> PackedSequence:
    """`random_sequences` as a `PackedSequence`. A `sorted` one has no index tensors."""
    from arrowpack.torch import to_packed_sequence

    sequences = random_sequences(batch_size, max_length, width, sorted=sorted, seed=seed)
    packed = to_packed_sequence(sequences)
    return type(packed)(packed.data, packed.batch_sizes) if sorted else packed
