"""To and from the `PackedSequence` of PyTorch's recurrent layers."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import PackedSequence

from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError
from arrowpack.layouts.ragged import Ragged
from arrowpack.layouts.time_steps import lengths_from_batch_sizes, reordered, transposed


def to_packed_sequence(sequences: Any) -> PackedSequence:
    """Make a torch `PackedSequence`, without padding the sequences first.

    The result equals that of `pack_sequence(..., enforce_sorted=False)`.

    Args:
        sequences: Sequences in any form that `arrowpack.pad` takes. A list of tensors keeps its
            device and its gradients. Any other form gives a tensor on the CPU.
    """
    tensors = None
    if isinstance(sequences, list) and sequences and isinstance(sequences[0], torch.Tensor):
        try:
            tensors = torch.cat(sequences)
        except (RuntimeError, TypeError) as error:
            raise InvalidTypeError(f"Expected tensors of one step shape: {error}") from None
        # Reorder row numbers, and index the tensor with them afterwards.
        steps = np.arange(len(tensors))
        lengths = np.fromiter(map(len, sequences), np.int64)
    else:
        steps, lengths = Ragged.of(sequences)
    if not len(lengths):
        raise InvalidValueError("Expected at least one sequence, but the batch is empty.")
    if not lengths.all():
        raise RowError("Expected at least one step in", lengths.argmin(), ", but it is empty.")

    order = np.argsort(-lengths, kind="stable")
    data = torch.from_numpy(reordered(steps, lengths, order, to_time=True))
    if tensors is not None:
        data = tensors[data.to(tensors.device)]
    batch_sizes = torch.from_numpy(transposed(lengths[order]))
    return PackedSequence(data, batch_sizes, torch.from_numpy(order).to(data.device))


def from_packed_sequence(packed: PackedSequence) -> pa.Array:
    """Return the sequences of a `PackedSequence` in their original order, as an Arrow list array.

    Args:
        packed: A torch `PackedSequence`. bfloat16 values become float32.
    """
    if not isinstance(packed, PackedSequence):
        raise InvalidTypeError(f"Expected a PackedSequence, but found {type(packed).__name__}.")
    descending = lengths_from_batch_sizes(packed.batch_sizes.numpy())
    order = np.arange(len(descending))
    if packed.sorted_indices is not None:
        order = packed.sorted_indices.numpy(force=True).astype(np.int64)
    is_permutation = np.array_equal(np.sort(order), np.arange(len(descending)))
    if len(packed.data) != descending.sum() or not is_permutation:
        raise InvalidValueError(
            f"Expected {descending.sum()} steps and an order of {len(descending)} sequences, as "
            f"batch_sizes says, but found {len(packed.data)} steps and the order {order}."
        )
    lengths = np.empty_like(descending)
    lengths[order] = descending
    data = packed.data.float() if packed.data.dtype == torch.bfloat16 else packed.data
    steps = reordered(data.numpy(force=True), lengths, order, to_time=False)
    return Ragged(steps, lengths).to_arrow()
