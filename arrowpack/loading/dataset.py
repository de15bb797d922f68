"""`PackedDataset`: packed folders as a map-style dataset, and the way from an index to a pack."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from arrowpack.errors import NO_SHUFFLE, InvalidTypeError, InvalidValueError
from arrowpack.loading.base import Dataset
from arrowpack.loading.columns import common_columns, require_mixable, with_masks
from arrowpack.loading.epoch import Epochs
from arrowpack.loading.order import Order, lane_count
from arrowpack.loading.row_groups import Pack, RowGroup, RowGroups
from arrowpack.loading.share_order import ShareOrder, quotas_of
from arrowpack.sources.listing import Location, parse_sources
from arrowpack.sources.locations import without_credentials
from arrowpack.storage.manifest import digest
from arrowpack.storage.outputs import Locations, open_outputs, require_one_dataset
from arrowpack.util.arrays import Ints
from arrowpack.util.checks import integer

_MAX_TOKENS = 1 << 48
_BLOCK_SIZE = 3072
"""How many indices are located together. It is a multiple of every lane count."""


class _DefaultSeed(int):
    """A 0 that can be told from one that the user gave."""


_DEFAULT_SEED = _DefaultSeed(0)


class PackedDataset(Dataset):
    """A map-style dataset that reads the packs of one job or several, shuffled together.

    `dataset[i]` is one pack, as a dict of NumPy arrays. Which pack it is depends only on the stored
    packs, the seed, the epoch and `i`.

    The order is shuffled already, so read the indices in rising order. A random index is slow,
    because it decodes a whole Parquet row group.

    Args:
        source: Packed folders or files, local or remote: one, a list, a glob or their parent
            folder. To give each a share, use `Mix`. A dict of shares is accepted only so that a run
            that began with one can resume.
        seed: The seed that shuffles the packs, differently in each epoch. `None` keeps the stored
            order.
        tokens: The size of an epoch, in tokens. If the packs run out, they start again in a new
            order. By default, an epoch has each pack once.
    """

    _epochs: _DatasetEpochs

    def __init__(
        self,
        source: Location | Sequence[Location] | Mapping[Any, float],
        *,
        seed: int | None = _DEFAULT_SEED,
        tokens: int | None = None,
    ) -> None:
        shares = _shares(source)
        has_default_seed = seed is _DEFAULT_SEED
        seed = None if seed is None else integer("seed", seed, 0, (1 << 64) - 1)
        tokens = None if tokens is None else integer("tokens", tokens, 1, _MAX_TOKENS)
        sources = [_open(locations) for locations in shares]
        require_mixable([packed for groups in sources for packed in groups.outputs])
        quotas = quotas_of(sources, list(shares.values()), tokens)
        self._names = list(shares)
        self._epochs = _DatasetEpochs(sources, quotas, seed)
        self._epochs.has_default_seed = has_default_seed

    @property
    def passes(self) -> dict[Any, float]:
        """How many times each source is read in an epoch."""
        found = zip(self._names, self._epochs.quotas, self._epochs.sources, strict=True)
        return {name: quota / groups.packs for name, quota, groups in found}


def _open(locations: Locations) -> RowGroups:
    outputs = open_outputs(parse_sources(locations))
    if not any(packed.report.packs for packed in outputs):
        raise InvalidValueError(f"{outputs[0].source} has no packs.")
    require_one_dataset(outputs)
    return RowGroups(outputs)


def _shares(source: Locations | Mapping[Any, float]) -> dict[Any, float]:
    """The share of each source. A list is one source, whose name is a tuple."""
    if isinstance(source, Sequence) and not _is_location(source):
        parse_sources(source)  # raises unless all items are paths
        return {tuple(source): 1.0}
    pairs: list[Any] = list(source.items()) if isinstance(source, Mapping) else [(source, 1)]
    if not pairs or not all(_is_location(name) for name, _ in pairs):
        raise InvalidTypeError(
            "Expected a packed folder, a list of them, or a dict from packed folders to their "
            f"shares of the tokens, not {without_credentials(repr(source)):.80}."
        )
    for name, share in pairs:
        if not isinstance(share, Real) or not 0 < float(share) < math.inf:
            shown = without_credentials(os.fspath(name))
            raise InvalidValueError(
                f"The share of {shown} must be a number above 0, not {share!r}."
            )
    return {name: float(share) for name, share in pairs}


def _is_location(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


class _Block(NamedTuple):
    number: int
    places: list[list[int]]
    """For each index: its source, pass, lane, row group, and position in that group's order."""


class _Held(NamedTuple):
    """The decoded row group that a lane is reading, and the order of its rows."""

    pass_and_group: tuple[int, int]
    packs: RowGroup
    rows: Ints


class _DatasetEpochs(Epochs):
    """The epochs of a `PackedDataset`. Each has `quotas[i]` packs of source `i`."""

    def __init__(self, sources: Sequence[RowGroups], quotas: list[int], seed: int | None) -> None:
        super().__init__(sum(quotas), seed)
        self.sources = sources
        self.quotas = quotas
        self.lanes = 1 if seed is None else lane_count(sum(groups.mean_bytes for groups in sources))
        self._columns = common_columns([found for groups in sources for found in groups.columns])
        self._reader: _EpochReader | None = None

    def __getitem__(self, key: tuple[int, int]) -> Pack:
        epoch, index = key
        reader = self._reader
        if reader is None or reader.epoch != epoch:
            reader = self._reader = _EpochReader(self, epoch)
        return with_masks(reader.pack(index), self._columns)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def identity(self, epoch: int, packs: int) -> dict[str, Any]:
        """A digest of the order, and the fingerprint of each output that is a single file.

        The digest can't tell single files apart, because they have no sha256.
        """
        outputs = [packed for groups in self.sources for packed in groups.outputs]
        files = [packed.fingerprint for packed in outputs if not packed.parts]
        identity: dict[str, Any] = {"dataset": self._fingerprint}
        if files:
            identity["files"] = files
        return identity

    def require_same(self, state: Mapping[str, Any]) -> None:
        expected = self.identity(0, 0)
        # States of release 0.2 have no "files".
        keys_agree = all(state[key] == expected[key] for key in expected if key in state)
        if "dataset" in state and keys_agree:
            return
        if self.seed is not None and state.get("dataset") == self._digest(seed=None, lanes=1):
            raise InvalidValueError(
                "The state was saved in the stored order, and this dataset is shuffled, so packs "
                "would be lost and repeated. Open the dataset with ",
                NO_SHUFFLE,
                ".",
            )
        raise InvalidValueError(
            "The state is of a dataset with other packs, shares, tokens or seed, so packs "
            "would be lost and repeated. Open the same dataset, or start a new epoch. If a parent "
            "folder or a glob has gained an output since, name the earlier ones in a list, sorted "
            "by name."
        )

    @cached_property
    def _fingerprint(self) -> str:
        return self._digest(self.seed, self.lanes)

    def _digest(self, seed: int | None, lanes: int) -> str:
        """A digest of all that decides the order. It stays the same if a folder is moved."""
        contents = []
        for groups in self.sources:
            checksums = [part.sha256 for packed in groups.outputs for part in packed.parts]
            contents.append((checksums, groups.rows.tolist(), groups.tokens))
        return digest(contents, self.quotas, seed, lanes)


class _EpochReader:
    """Reads the packs of one epoch. It holds one row group for each lane in use."""

    def __init__(self, epochs: _DatasetEpochs, epoch: int) -> None:
        self.epoch = epoch
        self._seed = epochs.seed
        self._sources = epochs.sources
        self._lanes = epochs.lanes
        self._length = epochs.length
        self._order = lru_cache(4 * len(self._sources))(self._new_order)
        self._shares = None
        is_one_pass = epochs.quotas == [self._sources[0].packs]
        if not is_one_pass:
            self._shares = ShareOrder(self._sources, epochs.quotas, self._lanes, self._order)
        self._block = _Block(-1, [])
        self._held: dict[tuple[int, int], _Held] = {}
        self._decoded: WeakValueDictionary[tuple[int, int], RowGroup] = WeakValueDictionary()

    def pack(self, index: int) -> Pack:
        number, within = divmod(index, _BLOCK_SIZE)
        block = self._block
        if block.number != number:
            block = self._block = self._locate(number)
        source, pass_, lane, group, position = block.places[within]
        held = self._held.get((source, lane))
        if held is None or held.pass_and_group != (pass_, group):
            # Lanes that meet in a row group share it.
            packs = self._decoded.get((source, group)) or self._sources[source].read(group)
            self._decoded[source, group] = packs
            held = _Held((pass_, group), packs, self._order(source, pass_).rows(group))
            self._held[source, lane] = held
        return held.packs[held.rows[position]]

    def _new_order(self, source: int, pass_: int) -> Order:
        groups = self._sources[source]
        seed = None if self._seed is None else (self._seed, self.epoch, source, pass_)
        return Order(groups.rows, groups.fills, self._lanes, seed)

    def _locate(self, number: int) -> _Block:
        """Find where the packs of this block of indices are stored."""
        start = number * _BLOCK_SIZE
        stop = min(start + _BLOCK_SIZE, self._length)
        if self._shares is None:
            indices = np.arange(start, stop)
            sources = passes = np.zeros_like(indices)
        else:
            sources, passes, indices = self._shares.locate(start, stop)
        places = np.empty((len(indices), 5), np.int64)
        places[:, :3] = np.stack([sources, passes, indices % self._lanes], axis=1)
        for source, pass_ in set(zip(sources.tolist(), passes.tolist(), strict=True)):
            in_pass = np.flatnonzero((sources == source) & (passes == pass_))
            places[in_pass, 3:] = np.stack(
                self._order(source, pass_).locate(indices[in_pass]), axis=1
            )
        return _Block(number, places.tolist())
