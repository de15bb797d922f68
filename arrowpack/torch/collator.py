"""`Collator`: packed rows, as the keyword arguments of a transformers model."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import torch
from packaging.version import Version

from arrowpack.columns.padding import IGNORE_INDEX
from arrowpack.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.columns.trained import IGNORED
from arrowpack.errors import InvalidTypeError, InvalidValueError, warn
from arrowpack.options import MAX_SEQ_LENGTH
from arrowpack.torch.segments import Row, integers_of, segments_of
from arrowpack.util.arrays import Ints, offsets_of, ranges
from arrowpack.util.checks import integer

_ISOLATES_FROM = {"transformers": "4.56", "torch": "2.6"}


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Make a batch for which `model(**batch).loss` is the loss of the unpacked sequences.

    Labels are -100 on each sequence's first token, on padding, and where `completion_mask` or
    `assistant_masks` is 0. The batch has `use_cache=False` and no 2-D `attention_mask`, since
    either would make transformers ignore the boundaries in `position_ids`.

    Args:
        flatten: Join the rows into one. Otherwise the batch is `(batch, seq_length)`, with a
            block-diagonal `attention_mask`.
        causal: False lets a token see its whole sequence, for encoders. That always takes a mask.
        flash_attention: Add `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        seq_idx: Add `seq_idx`, for state-space models.
        seq_length: The width of an unflattened batch; the longest row's by default.
        pad_token_id: Fills shorter rows of an unflattened batch. Nothing attends to it.
        mask_dtype: Of the additive mask. It should be the model's.
    """

    flatten: bool = True
    causal: bool = True
    flash_attention: bool = False
    seq_idx: bool = False
    seq_length: int | None = None
    pad_token_id: int = 0
    mask_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.flash_attention and not (self.flatten and self.causal):
            raise InvalidValueError(
                "flash_attention takes boundaries, not a mask, so it needs flatten=True and "
                "causal=True."
            )
        if self.seq_length is not None:
            integer("seq_length", self.seq_length, 1, MAX_SEQ_LENGTH)
            if self.flatten:
                raise InvalidValueError("seq_length is the width of a batch with flatten=False.")
        if self.flatten and self.causal and not self.flash_attention:
            _warn_if_positions_are_ignored()

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        if (
            not isinstance(rows, Sequence)
            or not rows
            or any("input_ids" not in row for row in rows)
        ):
            raise InvalidTypeError("Expected a list of one or more rows, each with 'input_ids'.")
        first = rows[0]
        if not first.keys() & {SEQ_LENGTHS, *IGNORED}:
            _log_removed_columns()
        ids = [integers_of(row, "input_ids") for row in rows]
        widths = np.array([len(tokens) for tokens in ids])
        width = self.seq_length or int(widths.max())
        if widths.max() > width:
            raise InvalidValueError(f"A row has {widths.max()} tokens, above seq_length={width}.")
        gaps = np.zeros_like(widths) if self.flatten else width - widths

        def joined(parts: list[Ints], fill: int) -> Ints:
            """Always a copy, so the rows are never changed."""
            if gaps.any():
                parts = [
                    one
                    for part, gap in zip(parts, gaps, strict=True)
                    for one in (part, np.full(gap, fill))
                ]
            return np.concatenate(parts)

        def column(name: str, fill: int) -> Ints:
            if any(name not in row for row in rows):
                raise InvalidValueError(f"Some rows have the column {name!r}, and some don't.")
            return joined(
                [
                    integers_of(row, name, len(tokens))
                    for row, tokens in zip(rows, ids, strict=True)
                ],
                fill,
            )

        lengths, is_padding = _all_segments(rows, widths, gaps)
        edges = offsets_of(lengths)
        tokens = joined(ids, self.pad_token_id)
        present = {name for row in rows for name in row}
        labels = column("labels", IGNORE_INDEX) if "labels" in present else tokens.copy()
        labels[edges[:-1]] = IGNORE_INDEX
        if is_padding.any():
            labels[np.repeat(is_padding, lengths)] = IGNORE_INDEX
        for name in present & IGNORED.keys() - {"labels"}:
            labels[column(name, 0) == 0] = IGNORE_INDEX

        start = int(first[POSITION_IDS][0]) if POSITION_IDS in first and widths[0] else 0
        arrays: dict[str, Any] = {
            "input_ids": tokens,
            "labels": labels,
            POSITION_IDS: ranges(np.full_like(lengths, start), lengths),
        }
        if "token_type_ids" in present:
            arrays["token_type_ids"] = column("token_type_ids", 0)
        needs_mask = not (self.flatten and self.causal)
        if self.seq_idx or needs_mask:
            arrays["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

        height = 1 if self.flatten else len(rows)
        batch: dict[str, Any] = {
            name: torch.from_numpy(array.reshape(height, -1)) for name, array in arrays.items()
        }
        if needs_mask:
            batch["attention_mask"] = self._mask(
                batch["seq_idx"] if self.seq_idx else batch.pop("seq_idx")
            )
        if self.flash_attention:
            for side in "qk":
                batch[f"cu_seq_lens_{side}"] = torch.from_numpy(edges.astype(np.int32))
                batch[f"max_length_{side}"] = int(lengths.max())
        if self.causal:
            batch["use_cache"] = False
        return batch

    def _mask(self, segments: torch.Tensor) -> torch.Tensor:
        """Additive, the one form that `eager` and `sdpa` both read correctly."""
        seen = segments[:, None, :, None] == segments[:, None, None, :]
        blocked = torch.tensor(torch.finfo(self.mask_dtype).min, dtype=self.mask_dtype)
        return torch.where(seen.tril() if self.causal else seen, 0, blocked)


def _all_segments(rows: Sequence[Row], widths: Ints, gaps: Ints) -> tuple[Ints, Any]:
    lengths, is_padding = [], []
    for row, width, gap in zip(rows, widths.tolist(), gaps.tolist(), strict=True):
        segments = segments_of(row, width)
        lengths.append(segments.lengths)
        is_padding.append(segments.is_padding)
        if gap:
            lengths.append(np.array([gap]))
            is_padding.append(np.array([True]))
    if not widths.any():
        raise InvalidValueError("Every row of the batch is empty.")
    return np.concatenate(lengths), np.concatenate(is_padding)


def _warn_if_positions_are_ignored() -> None:
    """transformers isn't a required dependency, so its version must be checked here."""
    try:
        found = {name: metadata.version(name) for name in _ISOLATES_FROM}
    except metadata.PackageNotFoundError:
        return
    for name, least in _ISOLATES_FROM.items():
        if Version(found[name]).release < Version(least).release:
            warn(
                f"With {name} {found[name]}, sdpa and eager attention may ignore the boundaries in "
                f"position_ids, so that packed sequences attend to each other. Upgrade to {least}, "
                "or pass flatten=False, or flash_attention=True if the model uses it."
            )


@functools.cache
def _log_removed_columns() -> None:
    """Once per process. A collator can't tell whether a loss mask was among the removed columns."""
    logging.getLogger("arrowpack").warning(
        "The packed rows have lost columns on the way to the collator, and every token is trained "
        "on. If the data has completion_mask or assistant_masks, set remove_unused_columns=False."
    )
