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
    """Make random sequences of vectors, as an Arrow list array.

    The values are float32, from the normal distribution.

    Args:
        batch_size: The number of sequences.
        max_length: The lengths are uniform from 1 to this number.
        width: The number of values in each step of a sequence.
        sorted: Put the longest sequence first.
        seed: The same seed gives the same sequences.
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
    """Make the sequences of `random_sequences`, as a torch `PackedSequence`.

    Args:
        batch_size: The number of sequences.
        max_length: The lengths are uniform from 1 to this number.
        width: The number of values in each step of a sequence.
        sorted: Put the longest sequence first. The result then has no index tensors.
        seed: The same seed gives the same sequences.
    """
    from arrowpack.torch import to_packed_sequence

    sequences = random_sequences(batch_size, max_length, width, sorted=sorted, seed=seed)
    packed = to_packed_sequence(sequences)
    return type(packed)(packed.data, packed.batch_sizes) if sorted else packed
