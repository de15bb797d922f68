"""`PackedDataset`: packed folders as a map-style dataset."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.loading.base import Dataset
from arrowpack.loading.columns import require_mixable
from arrowpack.loading.epoch_reader import DatasetEpochs
from arrowpack.loading.groups import RowGroups
from arrowpack.loading.shares.order import quotas_of
from arrowpack.sources.listing import Location
from arrowpack.sources.uris import without_credentials
from arrowpack.storage.packed import PackedOutput
from arrowpack.util.checks import integer

_MAX_TOKENS = 1 << 48


class _DefaultSeed(int):
    """A 0 that can be told from one that the user gave."""


_DEFAULT_SEED = _DefaultSeed(0)


class PackedDataset(Dataset):
    """The packs of one or more jobs. `dataset[i]` is a dict of NumPy arrays.

    It depends only on the packs, the seed, the epoch and `i`. The order is already shuffled, so
    read it in rising order: a random index decodes a whole row group.

    Args:
        source: A packed folder or file, local or remote. Or a dict from each of several to its
            share of the tokens, but `Mix` does that better.
        seed: Shuffles the packs, differently in each epoch. None keeps the stored order.
        tokens: The size of an epoch. A source that runs out starts again in a new order. By
            default, the epoch ends when the first source runs out.
    """

    _epochs: DatasetEpochs

    def __init__(
        self,
        source: Location | Mapping[Any, float],
        *,
        seed: int | None = _DEFAULT_SEED,
        tokens: int | None = None,
    ) -> None:
        shares = _shares(source)
        has_default_seed = seed is _DEFAULT_SEED
        seed = None if seed is None else integer("seed", seed, 0, (1 << 64) - 1)
        tokens = None if tokens is None else integer("tokens", tokens, 1, _MAX_TOKENS)
        sources = [RowGroups(PackedOutput.open(name)) for name in shares]
        outputs = [groups.packed for groups in sources]
        for packed in outputs:
            if not packed.report.packs:
                raise InvalidValueError(f"{packed.source} has no packs.")
        require_mixable(outputs)
        quotas = quotas_of([packed.report for packed in outputs], list(shares.values()), tokens)
        self._names = list(shares)
        self._epochs = DatasetEpochs(sources, quotas, seed)
        self._epochs.has_default_seed = has_default_seed

    @property
    def passes(self) -> dict[Any, float]:
        """How many times each source is read in an epoch."""
        found = zip(self._names, self._epochs.quotas, self._epochs.sources, strict=True)
        return {name: quota / groups.packed.report.packs for name, quota, groups in found}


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
