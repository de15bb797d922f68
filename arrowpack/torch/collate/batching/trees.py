"""Tree packs, whose pieces take a prefix from the sequence before them.

A batch has only the stored tokens. Each token follows the nearest one before it whose position is
one lower, so the positions describe the tree:

    sequences      S S Q a b    S S Q c d    S S R e

    input_ids      S S Q a b    Q c d        R e
    position_ids   0 1 2 3 4    2 3 4        2 3

A model that doesn't know this would run each piece without its prefix. So the batch is marked
twice: by the type of its `input_ids`, and by a keyword, for code that copies tensors.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from arrowpack.core.columns.names import INPUT_IDS, PREFIX_LENGTHS, TREE
from arrowpack.core.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.errors import InvalidValueError
from arrowpack.torch.collate.batching.segments import Row, integers_of
from arrowpack.util.arrays import Ints, offsets_of

TREE_INPUT_IDS = TREE + INPUT_IDS
IS_TREE = "is_tree"
"""The keyword that marks a batch."""
ORDINARY_PACKS = "pack without share_prefixes"
"""The remedy that is always there."""


class TreeIds(torch.Tensor):
    """The `input_ids` of a tree. No embedding takes them until a model's guard has read the tree.

    Their copies and slices keep that type. A result that can't be ids is a plain tensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding or func is torch.embedding:
            raise InvalidValueError(
                "These input_ids are from tree packs, and this model would run each piece without "
                "its prefix. Call enable_packing on each model that gets them, such as a reference "
                "model, and pass the whole batch to its forward."
            )
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, cls):
            plain = result.as_subclass(torch.Tensor)
            return result if plain.dtype in (torch.int64, torch.int32) else plain
        return result

    def __deepcopy__(self, memo: Any) -> TreeIds:
        return self.clone().as_subclass(TreeIds)


def is_tree_pack(row: Row) -> bool:
    return row.get(TREE_INPUT_IDS) is not None


def with_input_ids(row: Row) -> Row:
    """The row, with the stored tokens of a tree pack as its `input_ids`."""
    if not is_tree_pack(row):
        _refuse_renamed(row)
        return row
    if row.get(INPUT_IDS) is not None:
        raise InvalidValueError(
            f"A row has both {TREE_INPUT_IDS!r} and {INPUT_IDS!r}. Remove the one that you added."
        )
    for name in (SEQ_LENGTHS, PREFIX_LENGTHS):
        if row.get(name) is None:
            raise InvalidValueError(
                f"A tree pack has no {name!r}. Keep all columns of the packs. If a trainer removed "
                "it, set remove_unused_columns=False."
            )
    return {**row, INPUT_IDS: row[TREE_INPUT_IDS]}


def prefixes_of(row: Row, count: int) -> Ints:
    """For each of a row's `count` sequences, the tokens that it takes from the one before it."""
    if not is_tree_pack(row):
        return np.zeros(count, np.int64)
    lengths = integers_of(row, SEQ_LENGTHS)
    prefixes = integers_of(row, PREFIX_LENGTHS)
    if not len(prefixes) == len(lengths) == count:
        raise InvalidValueError(
            f"A tree pack has {count} pieces with tokens, but {len(lengths)} {SEQ_LENGTHS!r} and "
            f"{len(prefixes)} {PREFIX_LENGTHS!r}. Keep its columns as arrowpack.pack made them."
        )
    available = np.append(0, prefixes + lengths)[:-1]
    is_wrong = (prefixes < 0) | (prefixes > available)
    if is_wrong.any():
        piece = is_wrong.argmax()
        raise InvalidValueError(
            f"{PREFIX_LENGTHS!r} says that piece {piece} of a tree pack takes {prefixes[piece]} "
            f"tokens from the sequence before it, but there are {available[piece]}. Don't cut or "
            "reorder the pieces of a pack."
        )
    return prefixes


def _refuse_renamed(row: Row) -> None:
    """Raise for a tree pack whose column was renamed. Its positions go on from its prefixes."""
    if row.get(PREFIX_LENGTHS) is None or np.ndim(row.get(SEQ_LENGTHS, 0)) != 1:
        return
    lengths = integers_of(row, SEQ_LENGTHS)
    if np.shape(row[PREFIX_LENGTHS]) != lengths.shape:
        return
    shifts = np.asarray(row[PREFIX_LENGTHS])
    if shifts.dtype.kind not in "iu" or not shifts.any() or shifts[0]:
        return
    if POSITION_IDS in row:
        firsts = integers_of(row, POSITION_IDS).take(offsets_of(lengths)[:-1], mode="clip")
        if not np.array_equal(firsts - firsts[0], shifts):
            return
    raise InvalidValueError(
        f"A pack has {PREFIX_LENGTHS!r}, but its tokens are in {INPUT_IDS!r}, so each piece would "
        f"be trained without its prefix. Keep the name {TREE_INPUT_IDS!r}, and use "
        f"Collator.for_model(model). If this is no tree pack, rename {PREFIX_LENGTHS!r}."
    )
