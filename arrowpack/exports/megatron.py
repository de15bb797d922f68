"""Megatron-Core's `.bin` and `.idx`.

`GPTDataset` joins the stored items and cuts them every `seq_length` tokens. Only the boundaries of
items reach its fast kernels and all pipeline stages, so by default each sequence is an item. A pack
stays whole only as an item of exactly that length, padded with the end-of-document token (EOD).
"""

from __future__ import annotations

import shlex
import struct
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.columns.packs import Packs
from arrowpack.errors import Arg, RowError
from arrowpack.exports.base import BOUNDARIES, Create, Export, Read
from arrowpack.util.arrays import Ints, offsets_of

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
        if self.eod is None:
            return _Items(ids, packs.lengths, 0, 0)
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


class MegatronPacks(Megatron):
    """Each pack is an item."""

    advice = (
        "This layout keeps documents apart only with unfused attention, which the last two flags "
        "choose, at most two pipeline stages, and no --window-size. In any other set-up they "
        "attend to each other, with no error. For those, export with --format megatron."
    )

    def encode(self, packs: Packs) -> _Items:
        sequences = super().encode(packs)
        ids = sequences.ids
        if self.keeps_boundaries:
            self._require_eod_between_pieces(packs, ids)
            self._refuse_eod_inside_pieces(packs, ids)
        dtype = ids.dtype if (self.eod or 0) < 1 << 16 else np.dtype("<i4")
        items = np.full((len(packs.fills), self.seq_length), self.eod, dtype)
        cells = np.arange(self.seq_length, dtype=np.int32)
        items[cells < packs.fills.astype(np.int32)[:, None]] = ids
        return sequences._replace(ids=items, lengths=np.full(len(items), self.seq_length))

    def _boundary_flags(self) -> str:
        return (
            "--eod-mask-loss --reset-position-ids --reset-attention-mask "
            "--transformer-impl local --no-masked-softmax-fusion"
        )

    def _refuse_eod_inside_pieces(self, packs: Packs, ids: NDArray[Any]) -> None:
        """One at the start is a BOS, and cuts off nothing else."""
        is_inside, edges = ids == self.eod, offsets_of(packs.lengths)
        is_inside[edges[:-1]] = is_inside[edges[1:] - 1] = False
        if is_inside.any():
            raise RowError(
                f"A sequence has the EOD id, {self.eod}, before its end in",
                np.searchsorted(np.cumsum(packs.fills), is_inside.argmax(), "right"),
                ". Megatron cuts there, so the rest couldn't see the start. Pass ",
                *(Arg("format", "megatron"), ". To accept such cuts, pass "),
                *(self.dropping(BOUNDARIES), "."),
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
                self.dropping(BOUNDARIES),
                ".",
            )
