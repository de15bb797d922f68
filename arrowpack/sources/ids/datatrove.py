"""datatrove's `.ds`. Its `.ds.index` has the end of each document, and `.ds.loss` a loss mask."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arrowpack.sources.base import File
from arrowpack.sources.ids.arrays import StoredArray, looks_wider
from arrowpack.sources.ids.indexed import DocumentIndex, IndexedIds
from arrowpack.util.arrays import Ints


@dataclass(frozen=True)
class DatatroveIds(IndexedIds):
    suffixes = (".ds",)

    def companions(self, path: str) -> list[str]:
        return [f"{path}.index", f"{path}.loss"]

    def index(self, file: File) -> DocumentIndex:
        return _DatatroveIndex(file)


class _DatatroveIndex:
    """The index has the number of ids, so the file's size shows their type: uint16 or uint32."""

    def __init__(self, file: File) -> None:
        index, *losses = file.companions
        self.documents, rest = divmod(index.size, 8)
        self._ends = StoredArray(index, np.dtype("<i8"), 0, self.documents)
        [tokens] = self.starts(self.documents, self.documents).tolist()
        dtype = np.dtype("<u2" if file.size == 2 * tokens else "<u4")
        self.ids = StoredArray(file, dtype, 0, tokens)
        # Exactly half of a file of uint32 has the size of a whole file of uint16.
        if rest or self.ids.end != file.size or (dtype.itemsize == 2 and looks_wider(self.ids)):
            raise pa.ArrowInvalid(f"it doesn't hold the {tokens:,} tokens that its index counts")

        self.loss_mask: StoredArray | None = None
        for loss in losses:
            if loss.size != tokens:
                raise pa.ArrowInvalid(f"{loss.name} has {loss.size:,} values for {tokens:,} tokens")
            self.loss_mask = StoredArray(loss, np.dtype(np.int8), 0, tokens)

    def starts(self, first: int, stop: int) -> Ints:
        if first == 0:
            return np.append(0, self._ends.read(0, stop))
        return self._ends.read(first - 1, stop).copy()
