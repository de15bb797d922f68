"""Megatron-Core's `.bin` and `.idx`.

`GPTDataset` joins the stored items and cuts them every `seq_length` tokens. So a pack stays whole
only as an item of exactly that length, padded with the end-of-document token (EOD). But its fast
kernels know only the boundaries of items, so for those each sequence must be an item.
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
from arrowpack.util.arrays import Ints, offsets_of

_TYPE_CODES = {"<u2": 8, "<i4": 4}


class _TooNarrowError(Exception):
    pass


class MegatronSequences(Export):
    name = "Megatron"
    advice = "Megatron joins and cuts the sequences itself. The last flag needs megatron-core 0.21."
    _flags = "--dataloader-inter-document-masking"

    def files(self, destination: str) -> dict[str, str]:
        return {suffix: destination + suffix for suffix in (".bin", ".idx")}

    def encode(self, packs: Packs) -> tuple[NDArray[Any], Ints]:
        """The tokens of the items, and their lengths."""
        ids = self.ids(packs)
        for name, excluded in self.masks(packs, ids):
            if excluded.any():
                raise self.cant_hold(packs, excluded, name, "is a loss mask that excludes tokens")
        return ids.astype(
            "<u2" if max(int(ids.max()), self.eod or 0) < 1 << 16 else "<i4"
        ), packs.lengths

    def write(self, read: Read, create: Create) -> None:
        for dtype in _TYPE_CODES:  # a large vocabulary almost always shows in the first batch
            with suppress(_TooNarrowError), create(".bin") as file:
                found = [np.empty(0, "<i4")]
                for ids, own in read():
                    if not np.can_cast(ids.dtype, dtype):
                        raise _TooNarrowError
                    file.write(ids.astype(dtype, copy=False).data)
                    found.append(own.astype("<i4"))
                break
        count = len(lengths := np.concatenate(found))
        with create(".idx") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _TYPE_CODES[dtype], count, count + 1))
            file.write(lengths.data)
            file.write(((lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize).data)
            file.write(np.arange(count + 1, dtype="<i8").data)  # each item is a document

    def usage(self, destination: str) -> str:
        return (
            f"--data-path {shlex.quote(destination)} --seq-length {self.seq_length} {self._flags}"
        )


class Megatron(MegatronSequences):
    """Each pack is an item."""

    advice = (
        "The last two flags choose unfused attention. Only that keeps these documents apart: "
        "Transformer Engine's flash and fused attention, the default, ignore the mask. For those, "
        "export with --format megatron-sequences."
    )
    _flags = (
        "--eod-mask-loss --reset-position-ids --reset-attention-mask "
        "--transformer-impl local --no-masked-softmax-fusion"
    )

    def encode(self, packs: Packs) -> tuple[NDArray[Any], Ints]:
        ids, _ = super().encode(packs)
        if self.keeps_boundaries:
            self._require_eod_between_pieces(packs, ids)
            self._refuse_eod_inside_pieces(packs, ids)
        items = np.full((len(packs.fills), self.seq_length), self.eod, ids.dtype)
        cells = np.arange(self.seq_length, dtype=np.int32)
        items[cells < packs.fills.astype(np.int32)[:, None]] = ids
        return items, np.full(len(items), self.seq_length)

    def _refuse_eod_inside_pieces(self, packs: Packs, ids: NDArray[Any]) -> None:
        """One at the start is a BOS, and cuts off nothing else."""
        is_inside, edges = ids == self.eod, offsets_of(packs.lengths)
        is_inside[edges[:-1]] = is_inside[edges[1:] - 1] = False
        if is_inside.any():
            raise RowError(
                f"A sequence has the EOD id, {self.eod}, before its end in",
                np.searchsorted(np.cumsum(packs.fills), is_inside.argmax(), "right"),
                ". Megatron cuts there, so the rest couldn't see the start. Pass ",
                *(Arg("format", "megatron-sequences"), ". To accept such cuts, pass "),
                *(Arg("drop", [BOUNDARIES]), "."),
            )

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
