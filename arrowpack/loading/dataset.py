"""`PackedDataset`: packed folders as a map-style dataset."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.loading.groups import Pack, RowGroups
from arrowpack.loading.mixing import quotas_of
from arrowpack.loading.reader import Epochs
from arrowpack.storage.packed import PackedOutput
from arrowpack.storage.sources import Location
from arrowpack.storage.uris import without_credentials
from arrowpack.util.checks import integer

_MAX_TOKENS = 1 << 48


class PackedDataset:
    """The packs of one or more jobs. `dataset[i]` is a dict of NumPy arrays.

    It depends only on the packs, the seed, the epoch and `i`. The order is already shuffled, so
    read it in rising order: a random index decodes a whole row group.

    Args:
        source: A packed folder or file, local or remote. To mix several, a dict from each one to
            its share of the tokens.
        seed: Shuffles the packs, differently in each epoch. None keeps the stored order.
        tokens: The size of an epoch. A source that runs out starts again in a new order. By
            default, the epoch ends when the first source runs out.
    """

    def __init__(
        self,
        source: Location | Mapping[Any, float],
        *,
        seed: int | None = None,
        tokens: int | None = None,
    ) -> None:
        shares = _shares(source)
        seed = None if seed is None else integer("seed", seed, 0, (1 << 64) - 1)
        tokens = None if tokens is None else integer("tokens", tokens, 1, _MAX_TOKENS)
        sources = [RowGroups(PackedOutput.open(name)) for name in shares]
        _require_mixable(sources)
        quotas = quotas_of([one.packed.report for one in sources], list(shares.values()), tokens)
        self._names, self._epochs = list(shares), Epochs(sources, quotas, seed)

    @property
    def passes(self) -> dict[Any, float]:
        """How many times each source is read in an epoch."""
        found = zip(self._names, self._epochs.quotas, self._epochs.sources, strict=True)
        return {name: quota / one.packed.report.packs for name, quota, one in found}

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of that epoch, for its loaders and their workers too."""
        self._epochs.current.set(epoch)

    def __len__(self) -> int:
        return self._epochs.length

    def __getitem__(self, index: int) -> Pack:
        try:
            number = operator.index(index)
        except TypeError:
            raise InvalidTypeError(f"An index must be an integer, not {index!r}.") from None
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no pack {number:,} among {len(self):,}.")
        return self._epochs[self._epochs.current.get(), number % len(self)]


def epochs_of(dataset: PackedDataset) -> Epochs:
    return dataset._epochs


def _shares(source: Location | Mapping[Any, float]) -> dict[Any, float]:
    pairs = list(source.items()) if isinstance(source, Mapping) else [(source, 1)]
    if not pairs or not all(isinstance(name, str | os.PathLike) for name, _ in pairs):
        raise InvalidTypeError(
            "Expected a packed folder, or a dict from packed folders to their shares of the "
            f"tokens, not {without_credentials(repr(source)):.80}."
        )
    for name, share in pairs:
        if not isinstance(share, Real) or not 0 < float(share) < math.inf:
            shown = without_credentials(os.fspath(name))
            raise InvalidValueError(
                f"The share of {shown} must be a number above 0, not {share!r}."
            )
    return {name: float(share) for name, share in pairs}


def _require_mixable(sources: Sequence[RowGroups]) -> None:
    first: dict[str, tuple[Any, PackedOutput]] = {}
    for one in sources:
        packed, settings = one.packed, one.packed.settings
        if not packed.report.packs:
            raise InvalidValueError(f"{packed.source} has no packs.")
        properties = {
            "seq_length": settings.options.seq_length,
            "budgets": dict(settings.options.budgets),
            "position_start": settings.options.position_start,
            "the columns": sorted(one.schema.names),
        }
        if settings.text is not None:  # packs that were made from token ids name no tokenizer
            properties["the tokenizer's sha256"] = settings.text["tokenizer_sha256"]
        for name, value in properties.items():
            expected, other = first.setdefault(name, (value, packed))
            if value != expected:
                raise InvalidValueError(
                    f"Can't mix {other.source} and {packed.source}: they differ in {name}, "
                    f"{expected} and {value}. Pack both with the same options."
                )
