"""`Mix`: sources in shares that change by stage."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

from arrowpack.errors import (
    Arg,
    FileError,
    InvalidTypeError,
    InvalidValueError,
    NewerFormatError,
    suggest,
    warn,
)
from arrowpack.loading.base import Dataset, key_of
from arrowpack.loading.columns import common_columns, require_mixable, with_masks
from arrowpack.loading.epoch import Epochs
from arrowpack.loading.mix.mix_reader import MixReader, warn_of_large_groups
from arrowpack.loading.mix.schedule import MixStage, Schedule, Shares
from arrowpack.loading.mix.source import MixSource
from arrowpack.loading.row_groups import Pack
from arrowpack.sources.listing import parse_sources
from arrowpack.storage.outputs import Locations, open_outputs
from arrowpack.storage.pack_reader import PackReader
from arrowpack.util.checks import column_names, integer

VERSION = 1
"""The version of the order. A loader's state records it."""
DEFAULT_LANES = 192
_MAX_LANES = 1 << 16
_MAX_PACKS = 1 << 48


class Origin(NamedTuple):
    """Where a pack of a mix is stored. `Mix.origin` returns this named tuple.

    Attributes:
        source: The name of the pack's source.
        part: The path or URI of the pack's file.
        row: The pack's row in that file, from 0.
    """

    source: str
    part: str
    row: int


class Mix(Dataset):
    """A map-style dataset that mixes the packs of several sources, in shares that you choose.

    `mix[i]` is one pack, as a dict of NumPy arrays. No pack comes twice before its source is used
    up.

    The first n packs depend only on `seed`, `lanes`, and the shares and sources up to pack n. So
    you can change the later stages, and go on from a checkpoint.

    The order is shuffled already, so read the indices in rising order. A random index is slow,
    because it decodes a whole Parquet row group.

    Args:
        sources: A dict from names to packed folders or files, local or remote. Each value is one
            path, a list, a glob or a parent folder.
        stages: A list of pairs. Each has the number of packs in the stage, and a dict with each
            source's share of the tokens.
        seed: The seed that shuffles the packs.
        lanes: How many places in the files are read at a time. Make it a multiple of the number of
            ranks.
        columns: The columns to give, besides the boundaries and the loss masks. By default, all.
    """

    _epochs: _MixEpochs

    def __init__(
        self,
        sources: Mapping[str, Locations],
        stages: Iterable[tuple[int, Mapping[str, float]]],
        *,
        seed: int = 0,
        lanes: int = DEFAULT_LANES,
        columns: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise InvalidTypeError("The sources must be a dict from names to packed folders.")
        seed = integer("seed", seed, 0, (1 << 64) - 1)
        lanes = integer("lanes", lanes, 1, _MAX_LANES)
        wanted = None if columns is None else column_names("columns", columns)
        parsed = [_stage(number, stage, sources) for number, stage in enumerate(stages)]
        parsed = [(packs, shares) for packs, shares in parsed if packs]
        if not parsed:
            raise InvalidValueError("A mix needs a stage with at least one pack.")
        used = {name for _, shares in parsed for name in shares}
        opened = {
            name: MixSource(name, open_outputs(parse_sources(sources[name])), seed)
            for name in sources
            if name in used
        }
        opened_stages = [
            (packs, {opened[name]: share for name, share in shares.items()})
            for packs, shares in parsed
        ]
        self._names = list(sources)
        self._epochs = _MixEpochs(opened_stages, seed, lanes, wanted)

    @property
    def passes(self) -> dict[str, float]:
        """How many times each source is read in all stages."""
        counts = self._epochs.schedule.counts_before(len(self))
        passes = {source.name: count / source.packs for source, count in counts.items()}
        return {name: passes.get(name, 0.0) for name in self._names}

    def origin(self, index: int) -> Origin:
        """Return the `Origin` of a pack, which says where it is stored. This reads no file.

        Args:
            index: The index of the pack in the mix.
        """
        epoch, index = key_of(self._epochs, index)
        _, source, number, _ = self._epochs.schedule.locate(epoch * self._epochs.length + index)
        folder, part, row = source.part_of(number)
        return Origin(source.name, str(source.folders[folder].part_source(part)), row)


def _stage(number: int, stage: Any, names: Iterable[str]) -> tuple[int, dict[str, Fraction]]:
    """Check a stage. Returns its number of packs, and its shares as fractions that add up to 1."""
    is_pair = isinstance(stage, Sequence) and len(stage) == 2
    if not (is_pair and isinstance(stage[1], Mapping)):
        raise InvalidTypeError(
            f"Stage {number} must be a number of packs and a dict of shares, not {stage!r:.80}."
        )
    given_packs, given_shares = stage
    for name, share in given_shares.items():
        if name not in names:
            raise InvalidValueError(
                f"Stage {number} names {name!r}, which is no source. {suggest(name, names)}"
            )
        if not isinstance(share, Real) or not 0 <= float(share) < math.inf:
            raise InvalidValueError(
                f"In stage {number}, the share of {name!r} must be a number from 0, not {share!r}."
            )
    shares = {
        name: Fraction(str(float(share))) for name, share in sorted(given_shares.items()) if share
    }
    total = sum(shares.values())
    if not total:
        raise InvalidValueError(f"Stage {number} needs a share above 0.")
    packs = integer(f"the packs of stage {number}", given_packs, 0, _MAX_PACKS)
    return packs, {name: share / total for name, share in shares.items()}  # so 0.7 : 0.3 is 7 : 3


class _MixEpochs(Epochs):
    """The epochs of a `Mix`. Each repeats the stages, and each source goes on where it stopped."""

    has_stages = True

    def __init__(
        self,
        stages: Sequence[tuple[int, Shares]],
        seed: int,
        lanes: int,
        wanted: Sequence[str] | None,
    ) -> None:
        super().__init__(sum(packs for packs, _ in stages), seed)
        self._stages = stages
        self._seed = seed
        self._lanes = lanes
        self._wanted = wanted
        sources = dict.fromkeys(source for _, shares in stages for source in shares)
        self._folders = [packed for source in sources for packed in source.folders]
        require_mixable(self._folders)
        warn_of_large_groups(self._folders)
        manifests_list_columns = all(packed.columns for packed in self._folders)
        self._columns = self._find_columns() if manifests_list_columns else None
        self._readers: dict[int, MixReader] = {}

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_readers": {}}
        state.pop("schedule", None)
        return state

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self._stages, self._lanes, self._seed)

    def _find_columns(self) -> list[str]:
        """The columns of every pack.

        Manifests before release 0.3 don't list the columns, so the first part is read. A folder is
        skipped if that fails, because the parts of a finished stage may be gone.
        """
        found = []
        for packed in self._folders:
            with suppress(FileError):
                names = packed.columns or PackReader([packed.part_file(0)]).schema.names
                found.append((packed, names))
        return common_columns(found, self._wanted)

    def __getitem__(self, key: tuple[int, int]) -> Pack:
        if not self._columns:
            self._columns = self._find_columns()
        columns = self._columns
        reader = self._readers.get(os.getpid())  # a forked process lacks the reader's threads
        if reader is None:
            is_remote = any(packed.source.scheme for packed in self._folders)
            reader = MixReader(self.schedule, self._lanes, columns, is_remote)
            self._readers = {os.getpid(): reader}
        epoch, index = key
        epoch_start = epoch * self.length
        pack = reader.pack(epoch_start + index, stop=epoch_start + self.length)
        return with_masks(pack, columns)

    def identity(self, epoch: int, packs: int) -> dict[str, Any]:
        stop = epoch * self.length + packs
        stages = [_stage_state(stage) for stage in self.schedule.stages_before(stop)]
        # torch.distributed.checkpoint stores a list without dicts as one value. The stages have no
        # key of their own, so that every key is also in what it stored for release 0.3.
        past = {"seed": self._seed, "lanes": self._lanes, "packs": [stop, stages]}
        return {"mix": {"version": VERSION, **past}}

    def require_same(self, state: Mapping[str, Any]) -> None:
        if "mix" not in state:
            raise InvalidValueError("The state is not of a Mix. Open the dataset that it is of.")
        if (version := state["mix"]["version"]) != VERSION:
            raise NewerFormatError(
                f"The state has version {version} of the order. Upgrade arrowpack."
            )
        if state["packs"] > self.length:
            raise InvalidValueError(
                f"The state is at pack {state['packs']:,}, but the stages have {self.length:,}. "
                "Keep the earlier stages in the list."
            )
        saved = _read_past(state["mix"])
        _require_same_order(saved, self._seed, self._lanes)
        current = _read_past(self.identity(state["epoch"], state["packs"])["mix"])
        if difference := _difference(saved, current):
            raise InvalidValueError(
                f"The state was saved with a different mix: {difference}. Packs would be lost and "
                f"repeated. Keep all as it was up to pack {saved['packs']:,}, and start a new "
                "stage there. Give new folders a source of their own. If a parent folder or a glob "
                "has gained one, name the earlier ones in a list, sorted by name."
            )

    def warn_of_ranks(self, ranks: int) -> None:
        if self._lanes % ranks:
            suited = max(round(DEFAULT_LANES / ranks), 1) * ranks
            warn(
                "With ",
                Arg("lanes", self._lanes),
                f", each of the {ranks} ranks reads ",
                f"{ranks // math.gcd(ranks, self._lanes)} times its share of the bytes. With ",
                Arg("lanes", suited),
                " it reads only its share. That changes the order, so ",
                "choose it before a run starts.",
            )


def _stage_state(stage: MixStage) -> list[Any]:
    """A stage as a state has it: its start, and each source's name, share and fingerprint."""
    sources = [
        [source.name, str(share), source.fingerprint] for source, share in stage.shares.items()
    ]
    return [stage.start, sources]


def _read_past(mix: Mapping[str, Any]) -> dict[str, Any]:
    """A state's "mix", with "packs" as a number and "stages" apart, as release 0.3 wrote it."""
    if isinstance(mix["packs"], int):
        return dict(mix)
    packs, stages = mix["packs"]
    by_name = [[start, {name: rest for name, *rest in sources}] for start, sources in stages]
    return {**mix, "packs": packs, "stages": by_name}


def _require_same_order(saved: Mapping[str, Any], seed: int, lanes: int) -> None:
    """Raise if the seed or the lanes differ. A new stage can't change them."""
    for name, value in {"seed": seed, "lanes": lanes}.items():
        if saved[name] != value:
            raise InvalidValueError(
                f"The state was saved with a different mix: this one has {name}={value}. Packs "
                "would be lost and repeated. Open the Mix with ",
                Arg(name, saved[name]),
                ".",
            )


def _difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """The first difference between two results of `_read_past`, in words, or None."""
    if before["packs"] != now["packs"]:
        return f"it has packs={before['packs']}, and this mix has {now['packs']}"
    if "stages" not in before:  # a state of release 0.3, from torch.distributed.checkpoint
        return None
    old_stages = dict(before["stages"])
    new_stages = dict(now["stages"])
    for start in sorted(old_stages.keys() | new_stages.keys()):
        old_sources = old_stages.get(start, {})
        new_sources = new_stages.get(start, {})
        old_shares = {name: share for name, (share, _) in old_sources.items()}
        new_shares = {name: share for name, (share, _) in new_sources.items()}
        if old_shares != new_shares:
            return f"the shares or sources differ from pack {start:,} on"
        for name, (_, old_fingerprint) in old_sources.items():
            _, new_fingerprint = new_sources[name]
            if old_fingerprint != new_fingerprint:
                return f"the source {name!r} has other packs"
    return None
