"""Megatron-Core's `.bin` and `.idx`.

`GPTDataset` joins the stored items and cuts them every `seq_length` tokens. So a pack stays whole
only as an item of exactly that length. It is padded with the end-of-document token (EOD).
"""

from __future__ import annotations

import shlex
import struct
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrowpack.columns.packs import Packs
from arrowpack.errors import Arg, RowError
from arrowpack.formats.export import BOUNDARIES, Create, Export, Read

_TYPE_CODES = {"<u2": 8, "<i4": 4}


class _TooNarrowError(Exception):
    pass


class Megatron(Export):
    name = "Megatron"

    def files(self, destination: str) -> dict[str, str]:
        return {suffix: destination + suffix for suffix in (".bin", ".idx")}

    def encode(self, packs: Packs) -> NDArray[Any]:
        ids = self.ids(packs)
        for name, excluded in self.masks(packs, ids):
            if excluded.any():
                raise self.cant_hold(packs, excluded, name, "is a loss mask that excludes tokens")
        if self.keeps_boundaries:
            self._require_eod_between_pieces(packs, ids)
        dtype = "<u2" if max(int(ids.max()), self.eod or 0) < 1 << 16 else "<i4"
        items = np.full((len(packs.fills), self.seq_length), self.eod, dtype)
        items[
            np.arange(self.seq_length, dtype=np.int32) < packs.fills.astype(np.int32)[:, None]
        ] = ids
        return items

    def _require_eod_between_pieces(self, packs: Packs, ids: NDArray[Any]) -> None:
        lasts = ids[np.cumsum(packs.lengths) - 1]
        is_open = lasts != self.eod
        is_open[packs.offsets[1:] - 1] &= packs.fills < self.seq_length
        if is_open.any():
            piece = is_open.argmax()
            raise RowError(
                f"A sequence ends with the id {lasts[piece]} in",
                np.searchsorted(packs.offsets, piece, "right") - 1,
                f". Megatron ends a sequence only at the EOD id, {self.eod}. Check ",
                Arg("eod"),
                ", or add that token before packing. To let sequences see each other, pass ",
                Arg("drop", [BOUNDARIES]),
                ".",
            )

    def write(self, read: Read, create: Create) -> None:
        for dtype in _TYPE_CODES:  # a large vocabulary almost always shows in the first batch
            with suppress(_TooNarrowError), create(".bin") as file:
                count = 0
                for items in read():
                    if not np.can_cast(items.dtype, dtype):
                        raise _TooNarrowError
                    file.write(items.astype(dtype, copy=False).data)
                    count += len(items)
                break
        with create(".idx") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _TYPE_CODES[dtype], count, count + 1))
            numbers = np.arange(count + 1, dtype="<i8")  # each item is a document
            file.write(np.full(count, self.seq_length, "<i4").data)
            file.write((numbers[:-1] * self.seq_length * np.dtype(dtype).itemsize).data)
            file.write(numbers.data)

    def usage(self, destination: str) -> str:
        return (
            f"--data-path {shlex.quote(destination)} --seq-length {self.seq_length} "
            "--eod-mask-loss --reset-position-ids --reset-attention-mask"
        )
