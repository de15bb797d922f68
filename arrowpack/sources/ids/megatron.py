"""Megatron's `.bin` and `.idx`.

.idx      header | each sequence's length | its first byte in .bin | each document's first
          sequence, and then the end of the last document
"""

from __future__ import annotations

import struct
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arrowpack.errors import InvalidValueError
from arrowpack.sources.base import File
from arrowpack.sources.ids.arrays import StoredArray, require_size
from arrowpack.sources.ids.indexed import DocumentIndex, IndexedIds, require_ascending
from arrowpack.util.arrays import Ints

_HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the code of the type, and the lengths of the first and last array."""
_MAGIC_AND_VERSION = b"MMIDIDX\0\0", 1
_INTEGER_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class MegatronIds(IndexedIds):
    suffixes = (".bin",)

    def companions(self, path: str) -> list[str]:
        return [path[: -len(".bin")] + ".idx"]

    def index(self, file: File) -> DocumentIndex:
        return _MegatronIndex(file)


class _MegatronIndex:
    """A document is its sequences, joined.

    A writer may never end a document. Each sequence after the last end is then a document, as it
    is in Megatron's training.
    """

    loss_mask: StoredArray | None = None

    def __init__(self, file: File) -> None:
        [index] = file.companions
        with index.open() as stream:
            header = stream.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, version, type_code, sequences, edges = _HEADER.unpack(header)
        if (magic, version) != _MAGIC_AND_VERSION or not edges:
            raise pa.ArrowInvalid(f"{index.name} isn't an index of Megatron")
        self._lengths = StoredArray(index, np.dtype("<i4"), _HEADER.size, sequences)
        self._pointers = StoredArray(index, np.dtype("<i8"), self._lengths.end, sequences)
        self._edges = StoredArray(index, np.dtype("<i8"), self._pointers.end, edges)

        is_multimodal = sequences and index.size == self._edges.end + sequences
        if is_multimodal or type_code not in _INTEGER_TYPES:
            raise InvalidValueError(
                f"{file.name} is multimodal or holds floats, so it isn't a file of token ids. "
                "Leave it out."
            )
        if index.size != self._edges.end:
            raise pa.ArrowInvalid(f"its index has {index.size:,} of {self._edges.end:,} bytes")

        dtype = np.dtype(_INTEGER_TYPES[type_code])
        last = max(sequences - 1, 0), sequences
        tokens = self._pointers.read(*last) // dtype.itemsize + self._lengths.read(*last)
        self.ids = StoredArray(file, dtype, 0, int(tokens.sum()))
        require_size(self.ids, "its index")

        [self._ended_sequences] = self._edges.read(edges - 1, edges).tolist()
        require_ascending(np.array([self._ended_sequences]), sequences)
        self.documents: int = edges - 1 + sequences - self._ended_sequences
        if self.starts(0, 0)[0] != 0:
            raise pa.ArrowInvalid("its index doesn't start at the first token")

    def starts(self, first: int, stop: int) -> Ints:
        ended = self._edges.length - 1
        later = np.arange(max(first, ended + 1), stop + 1) - ended + self._ended_sequences
        sequences = np.append(self._edges.read(first, stop + 1), later)
        require_ascending(sequences, self._lengths.length)

        low = int(sequences[0])
        high = int(sequences[-1])
        pointers = self._pointers.read(low, high + 1)
        if high == self._lengths.length:
            pointers = np.append(pointers, self.ids.end)
        starts, rests = np.divmod(pointers, self.ids.dtype.itemsize)
        if rests.any() or (np.diff(starts) != self._lengths.read(low, high)).any():
            raise pa.ArrowInvalid("the lengths and the places in its index differ")
        found: Ints = starts[sequences - low]
        return found
