"""Megatron-Core's `.bin` and `.idx`.

`GPTDataset` joins the stored items and cuts them every `seq_length` tokens. Only the boundaries of
items reach its fast kernels and all pipeline stages, so each sequence is an item. The EOD is the id
that ends a document.
"""

from __future__ import annotations

import shlex
import struct
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.columns.packs import Packs
from arrowpack.exports.base import Create, Export, Read
from arrowpack.util.arrays import Ints

_TYPE_CODES = {"<u2": 8, "<i4": 4}


class _TooNarrowError(Exception):
    pass


class _Items(NamedTuple):
    ids: NDArray[Any]
    lengths: Ints
    eods: int
    """How many ids of the sequences are the EOD."""
    final_eods: int
    """How many of those end a sequence."""


class Megatron(Export):
    """Each sequence is an item."""

    name = "Megatron"
    advice = (
        "Megatron joins and cuts the sequences itself. --dataloader-inter-document-masking keeps "
        "them apart. It needs Transformer Engine, and megatron-core 0.19 or later."
    )
    _eod_marks_ends = False
    """Whether the EOD ends sequences, and is nowhere else. `write` finds that out."""

    def files(self, destination: str) -> dict[str, str]:
        return {suffix: destination + suffix for suffix in (".bin", ".idx")}

    def encode(self, packs: Packs) -> _Items:
        ids = self.ids(packs)
        for name, excluded in self.masks(packs, ids):
            if excluded.any():
                raise self.cant_hold(packs, excluded, name, "is a loss mask that excludes tokens")
        dtype = "<u2" if int(ids.max()) < 1 << 16 else "<i4"
        ids = ids.astype(dtype)
        eods = np.count_nonzero(ids == self.eod)
        final_eods = np.count_nonzero(ids[np.cumsum(packs.lengths) - 1] == self.eod)
        return _Items(ids, packs.lengths, int(eods), int(final_eods))

    def write(self, read: Read, create: Create) -> None:
        for dtype in _TYPE_CODES:  # a large vocabulary almost always shows in the first batch
            with suppress(_TooNarrowError), create(".bin") as file:
                found = [np.empty(0, "<i4")]
                eods = final_eods = 0
                for items in read():
                    if not np.can_cast(items.ids.dtype, dtype):
                        raise _TooNarrowError
                    file.write(items.ids.astype(dtype, copy=False).data)
                    found.append(items.lengths.astype("<i4"))
                    eods += items.eods
                    final_eods += items.final_eods
                break
        self._eod_marks_ends = 0 < final_eods == eods
        count = len(lengths := np.concatenate(found))
        with create(".idx") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _TYPE_CODES[dtype], count, count + 1))
            file.write(lengths.data)
            file.write(((lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize).data)
            file.write(np.arange(count + 1, dtype="<i8").data)  # each item is a document

    def usage(self, destination: str) -> str:
        # Without --split, Megatron holds out the last 3.1% of the items.
        data = f"--data-path {shlex.quote(destination)} --split 100,0,0"
        return f"{data} --seq-length {self.seq_length} {self._boundary_flags()}"

    def _boundary_flags(self) -> str:
        # --eod-mask-loss removes the target after each EOD. Inside a sequence, that one is needed.
        if self._eod_marks_ends:
            return "--eod-mask-loss --dataloader-inter-document-masking"
        return "--dataloader-inter-document-masking"
