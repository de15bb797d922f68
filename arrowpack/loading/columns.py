"""Whether packed folders can be mixed, and the columns that all their packs then have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from arrowpack.core.columns.names import INPUT_IDS, LOSS_MASKS, PREFIX_LENGTHS, TREE
from arrowpack.core.columns.schema import (
    SEGMENT_IDS,
    SEQ_LENGTHS,
    added_name,
    require_column,
    stored_name,
)
from arrowpack.errors import Arg, InvalidValueError
from arrowpack.loading.row_groups import Pack
from arrowpack.options import IGNORE_INDEX
from arrowpack.storage.packed_output import PackedOutput


def require_mixable(outputs: Sequence[PackedOutput]) -> None:
    """Raise unless the folders agree in the options that shape a pack, and in the tokenizer."""
    first_seen: dict[str, tuple[Any, PackedOutput]] = {}
    for packed in outputs:
        options = packed.settings.options
        properties = {
            "the columns with budgets": [name for name, _ in options.budgets],
            "position_start": options.position_start,
            "padding": options.pad or options.align > 1,
            "share_prefixes": options.share_prefixes,
        }
        if not packed.is_saved:  # saved packs don't record their capacities
            properties = _capacities(packed) | properties
        for name, value in properties.items():
            expected, other = first_seen.setdefault(name, (value, packed))
            if value != expected:
                raise _differing(other, packed, name, expected, value)
    if any(packed.is_saved for packed in outputs):
        _require_likely_lengths(outputs)
    require_one_tokenizer(outputs)


def require_one_tokenizer(outputs: Sequence[PackedOutput]) -> None:
    """Packs that were made from token ids name no tokenizer, so they go with any."""
    by_tokenizer = {
        packed.settings.tokenizer["tokenizer_sha256"]: packed
        for packed in outputs
        if packed.settings.tokenizer is not None
    }
    if len(by_tokenizer) > 1:
        (expected, first), (value, second), *_ = by_tokenizer.items()
        raise _differing(first, second, "the tokenizer's sha256", expected, value)


def _capacities(packed: PackedOutput) -> dict[str, Any]:
    options = packed.settings.options
    return {"seq_length": options.seq_length, "budgets": dict(options.budgets)}


def _require_likely_lengths(outputs: Sequence[PackedOutput]) -> None:
    """Compare the longest pack of each saved file with the `seq_length` of the other outputs.

    Packs that all fill half of it or less were made for another length: two would fit in one.
    """
    reference = max(outputs, key=lambda packed: (not packed.is_saved, packed.report.seq_length))
    length = reference.report.seq_length
    for packed in outputs:
        longest = packed.report.seq_length
        if longest > length or (packed.report.packs > 1 and 2 * longest <= length):
            raise _differing(reference, packed, "seq_length", length, longest)


def _differing(
    first: PackedOutput, second: PackedOutput, name: str, expected: object, value: object
) -> InvalidValueError:
    return InvalidValueError(
        f"Can't mix {first.source} and {second.source}: they differ in {name}, {expected} and "
        f"{value}. Pack both with the same options."
    )


def common_columns(
    found: Sequence[tuple[PackedOutput, Sequence[str]]], wanted: Sequence[str] | None = None
) -> list[str]:
    """The columns of every pack. `found` has each folder with its stored columns.

    Only a loss mask may be missing from some folders.
    """
    names = list(dict.fromkeys(name for _, stored in found for name in stored))
    if wanted is not None:
        names = _selected(names, wanted)
    for packed, stored in found:
        ids = stored_name(INPUT_IDS, packed.settings.options)
        has_ids = ids in stored and ids in names
        for name in names:
            can_be_added = name in LOSS_MASKS and has_ids
            if name not in stored and not can_be_added:
                raise InvalidValueError(
                    f"Can't mix the folders: they differ in the columns, since {packed.source} has "
                    f"no {name!r}. In a Mix, name those to keep with ",
                    Arg("columns", ...),
                    ".",
                )
    return names


def _selected(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The wanted columns, with the loss masks and the boundaries of sequences."""
    for name in wanted:
        if name not in LOSS_MASKS:
            require_column(names, name, "columns")
    masks = [name for name in names if name in LOSS_MASKS]  # without these, prompts are trained
    wanted = [*wanted, *masks]
    boundaries = SEQ_LENGTHS, SEGMENT_IDS, PREFIX_LENGTHS  # which say what a sequence sees
    stream_boundaries = [added_name(name, boundary) for name in wanted for boundary in boundaries]
    kept = {*wanted, *boundaries, *stream_boundaries}
    return [name for name in dict.fromkeys([*names, *wanted]) if name in kept]


def with_masks(pack: Pack, names: Sequence[str]) -> Pack:
    """Add each loss mask that the pack lacks, as one that trains every token."""
    if len(pack) == len(names):
        return pack
    return {name: pack[name] if name in pack else _full_mask(name, pack) for name in names}


def _full_mask(name: str, pack: Mapping[str, Any]) -> Any:
    ids = pack.get(INPUT_IDS, pack.get(TREE + INPUT_IDS))
    is_token = pack[SEGMENT_IDS] != 0 if SEGMENT_IDS in pack else np.ones(len(ids), np.bool_)
    if name == "labels":
        return np.where(is_token, ids.astype(np.int64), IGNORE_INDEX)
    return is_token.view(np.int8)
