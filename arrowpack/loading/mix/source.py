"""One source of a mix: its folders, and the order of its packs in each pass.

The packs of all folders are numbered in their stored order, and cut into *runs* at a random offset.
A pass takes the runs by a random stride, so any runs in a row come from all over the source. Within
a run, each *chunk* of adjacent packs is shuffled. Reading a run in order then decodes each of its
row groups once.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, chain

from arrowpack.errors import InvalidValueError
from arrowpack.loading.mix.random_choices import permutation, random_below, stride
from arrowpack.storage.manifest import digest
from arrowpack.storage.packed_output import PackedOutput

_CHUNK_TOKENS = 1 << 15
_CHUNK_BYTES = 1 << 18
_MAX_CHUNK = 64
_CHUNKS_PER_RUN = 32


class MixSource:
    """The packs of one name in a mix. `chunk` and `run` are numbers of packs."""

    def __init__(self, name: str, folders: Sequence[PackedOutput], seed: int) -> None:
        self.name = name
        self.folders = folders
        self._seed = seed
        self.fingerprint = digest([packed.fingerprint for packed in folders])
        packs_by_folder = [
            [part.packs for part in packed.parts] or [packed.report.packs] for packed in folders
        ]
        self._folder_starts = list(accumulate(map(len, packs_by_folder), initial=0))
        self._part_starts = list(accumulate(chain.from_iterable(packs_by_folder), initial=0))
        self.packs = self._part_starts[-1]
        for packed, part_packs in zip(folders, packs_by_folder, strict=True):
            if sum(part_packs) != packed.report.packs:
                packed.require_intact(names=())
        tokens = sum(packed.report.tokens_out for packed in folders)
        if not tokens:
            raise InvalidValueError(f"The source {name!r} has no packs. Leave it out.")
        self.mean_tokens = Fraction(tokens, self.packs)
        stored_bytes = sum(part.size for packed in folders for part in packed.parts)
        pack_bytes = stored_bytes // self.packs + 1
        fitting = min(_CHUNK_TOKENS // folders[0].report.seq_length, _CHUNK_BYTES // pack_bytes)
        self.chunk = min(max(fitting, 1), _MAX_CHUNK)
        self.run = self.chunk * _CHUNKS_PER_RUN

    def pack_at(self, pass_: int, position: int) -> tuple[int, int]:
        """The number of the pack at this position of a pass, and of the first one in its chunk."""
        key = (self._seed, self.name, pass_)
        runs = self.packs // self.run
        within = position % self.chunk
        offset, step = _start_and_stride(key, self.packs, runs)
        run, first = divmod(position - within, self.run)
        if run < runs:  # a last, shorter run keeps its place
            run = run * step % runs
        first += offset + run * self.run
        size = min(self.chunk, self.packs - position + within)
        return (first + _shuffled(key, size)[within]) % self.packs, first % self.packs

    def part_of(self, number: int) -> tuple[int, int, int]:
        """The folder of a pack, its part in that folder, and its row there."""
        part = bisect_right(self._part_starts, number) - 1
        folder = bisect_right(self._folder_starts, part) - 1
        return folder, part - self._folder_starts[folder], number - self._part_starts[part]


@lru_cache(4096)
def _start_and_stride(key: tuple[int, str, int], packs: int, runs: int) -> tuple[int, int]:
    start = random_below(packs, *key, "start")
    step = stride(runs, *key, "stride") if runs > 1 else 1
    return start, step


@lru_cache(4096)
def _shuffled(key: tuple[int, str, int], size: int) -> list[int]:
    return permutation(size, *key, "chunk")
