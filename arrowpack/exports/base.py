"""What another trainer's format must provide, and the checks that such formats share."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.index import as_numpy, is_number
from arrowpack.core.columns.names import LOSS_MASKS
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.trained import is_trained
from arrowpack.errors import Arg, RowError
from arrowpack.options import INT32_MAX
from arrowpack.util.arrays import offsets_of

LARGE_IDS = "large_ids"
"""What `drop` can name besides columns."""
Create = Callable[[str], AbstractContextManager[BinaryIO]]
Read = Callable[[], Iterator[Any]]
"""Each call reads the packs from the start, and gives what `encode` makes of each batch."""

_TRAINING_WORDS = re.compile(
    r"\b(chosen|rejected|weight|advantage|reward|return|label|target|mask|loss|logp"
    r"|log ?prob|logit|pixel|image|video|audio|grid thw|input (feature|value)|embed|decoder"
    r"|prompt len(gth)?|(completion|response|answer) start)s?\b"
)
_METADATA_ENDING = re.compile(r"\b(id|name|source|url|score|count)$")


def changes_training(column: str) -> bool:
    """Whether the name of a carried column says that training needs it.

    >>> [changes_training(name) for name in ("sampleWeight", "pixel_values", "image_id", "score")]
    [True, True, False, False]
    """
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)).lower()
    return bool(_TRAINING_WORDS.search(words)) and not _METADATA_ENDING.search(words)


@dataclass
class Export(ABC):
    name: ClassVar[str]
    holds_any_column: ClassVar[bool] = False
    advice: ClassVar[str] = ""
    """What the command prints below `usage`."""

    seq_length: int
    column: str
    """The one with the token ids."""
    eod: int | None
    dropped: tuple[str, ...]
    tokens_as: str | None

    def dropping(self, *names: str) -> Arg:
        """For advice: the option that leaves out these too."""
        return Arg("drop", [*self.dropped, *names])

    def files(self, destination: str) -> dict[str, str]:
        """The real name for each name that `write` creates. Empty if they go into a folder."""
        return {}

    @abstractmethod
    def encode(self, packs: Packs) -> Any:
        """It runs on several threads."""

    @abstractmethod
    def write(self, read: Read, create: Create) -> None: ...

    @abstractmethod
    def usage(self, destination: str) -> str:
        """The settings with which the trainer reads the export. Call it after `write`."""

    def ids(self, packs: Packs) -> NDArray[Any]:
        """Of all pieces, without padding."""
        if not packs.lengths.all():
            row = np.searchsorted(packs.offsets, packs.lengths.argmin(), "right") - 1
            raise RowError("A sequence has no tokens in", row, f", which {self.name} can't hold.")
        values = packs.unpadded(self.column)
        ids = as_numpy(values)
        if values.null_count or not pa.types.is_integer(values.type):
            where = np.asarray(values.is_null()) if values.null_count else np.ones(1, np.bool_)
            raise _error(packs, where, f"{self.column!r} has no integer id", ". Pack token ids.")
        if ids.min() < 0 or ids.max() > INT32_MAX:
            where = is_large(ids)
            raise _error(
                packs,
                where,
                f"{self.column!r} has the id {ids[where][0]}",
                f", but {self.name} holds ids from 0 to {INT32_MAX:,}. To leave out such packs, "
                "pass ",
                self.dropping(LARGE_IDS),
                ".",
            )
        return ids

    def masks(self, packs: Packs, ids: NDArray[Any]) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Each loss mask, as the tokens it excludes. Other token columns must add nothing."""
        for name in packs.tokens:
            if name == self.column:
                continue
            values = packs.unpadded(name)
            extra = np.ones(1, np.bool_)
            if is_number(values.type) and name in (*LOSS_MASKS, "attention_mask"):
                numbers = as_numpy(values)
                extra = numbers != (ids if name == "labels" else 1)
                if name in LOSS_MASKS:
                    excluded = ~is_trained({name: numbers}, len(ids))
                    extra &= ~excluded
                    excluded[offsets_of(packs.lengths)[:-1]] = False  # never a target anyway
                    yield name, excluded
            elif name in packs.added:
                continue
            if extra.any():
                raise self.cant_hold(packs, extra, name, "has values of its own")

    def cant_hold(self, packs: Packs, where: NDArray[np.bool_], name: str, what: str) -> RowError:
        after = f", which {self.name} can't hold. To train without that column, pass "
        return _error(packs, where, f"{name!r} {what}", after, self.dropping(name), ".")


def is_large(ids: NDArray[Any]) -> NDArray[np.bool_]:
    return (ids < 0) | (ids > INT32_MAX)


def _error(packs: Packs, tokens: NDArray[np.bool_], before: str, *after: str | Arg) -> RowError:
    row = np.searchsorted(np.cumsum(packs.fills), tokens.argmax(), "right")
    return RowError(f"Column {before} in", row, *after)
