"""Which source each index of a mix comes from, and from which position in which pass.

A stage is a series of *blocks*. A block is a grid with a column for each *lane*, and indices fill
its cells row by row. The sources share out the cells lane by lane:

    lane    0   1   2   3   4
    row 0   a0  b0  a4  a8  b4      `a` has 2.5 lanes, and so has `b`
    row 1   a1  b1  a5  b8  b5
    row 2   a2  b2  a6  a9  b6      A lane reads consecutive positions of one source,
    row 3   a3  b3  a7  b9  b7      or of a few if their shares meet in it

So a reader holds about one row group for each lane, however many sources there are. If a pass ends
within a block, the earlier cells get all its remaining packs. Where a stage ends, the positions
that it didn't reach go back to the front of their source.

`tests/loading/naive_mix.py` does just that, cell by cell. Here it is integer arithmetic, so that no
earlier index has to be visited.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate, cycle

from arrowpack.loading.mix.block import Block
from arrowpack.loading.mix.random_choices import random_below
from arrowpack.loading.mix.source import MixSource

Shares = Mapping[MixSource, Fraction]
"""Shares of the tokens. They are above 0, add up to 1, and are sorted by the source's name."""
_MIN_ROWS = 16
_GOLDEN_RATIO = 0x9E3779B9  # its fraction, times 2 ** 32


class Unread:
    """The positions of a source that are left when a stage starts, in the order of their use.

    They are numbered from `start`, which is how many packs the source has given in all its passes.
    """

    def __init__(self, packs: int, start: int = 0, positions: Sequence[range] = ()) -> None:
        """`positions` are the positions that are left in this pass. By default, the last ones."""
        self.start = start
        self._packs = packs
        self._positions = positions or [range(start % packs, packs)]
        self._starts = list(accumulate(map(len, self._positions), initial=start))

    def __getitem__(self, number: int) -> tuple[int, int]:
        """The pass of the pack with this number, and its position in that pass."""
        if number >= self._starts[-1]:
            return divmod(number, self._packs)
        at = bisect_right(self._starts, number) - 1
        return number // self._packs, self._positions[at][number - self._starts[at]]

    def keeping(self, start: int, left: Iterable[range]) -> Unread:
        """What the next stage gets, if these numbers of the current pass are left."""
        positions = [span for numbers in left for span in self._positions_of(numbers)]
        return Unread(self._packs, start, positions)

    def _positions_of(self, numbers: range) -> Iterator[range]:
        start = numbers.start
        while start < numbers.stop:
            at = bisect_right(self._starts, start)
            stop = min([numbers.stop, *self._starts[at : at + 1]])
            _, first = self[start]
            yield range(first, first + stop - start)
            start = stop


class MixStage:
    """One stage of a mix. Its order does not depend on its length."""

    def __init__(
        self, start: int, shares: Shares, unread: Mapping[MixSource, Unread], lanes: int, seed: int
    ) -> None:
        self.start = start
        self.shares = shares
        self.unread = unread
        self._lanes = lanes
        self._key = random_below(1 << 32, seed, start)
        self._weights = {source: share / source.mean_tokens for source, share in shares.items()}
        total = sum(self._weights.values())
        # A lane reads a whole run in a block, unless that would use up every source.
        most_rows = max(
            source.packs * total // (self._weights[source] * lanes) for source in shares
        )
        longest_run = max(source.run for source in shares)
        self._rows = min(longest_run, max(most_rows, _MIN_ROWS))
        self.block_size = lanes * self._rows

    def block(self, number: int) -> Block:
        before = self._counts(number)
        after = self._counts(number + 1)
        numbers = {source: range(before[source], after[source]) for source in self.shares}
        # The sources' lanes move in each block, so that no rank keeps one source.
        turn = (self._key + number * _GOLDEN_RATIO) % (1 << 32)
        shift = (turn * self._lanes) >> 32
        return Block(self._lanes, self._rows, shift, numbers)

    def unread_at(self, index: int) -> dict[MixSource, Unread]:
        """For all sources, what a stage gets that starts at this index."""
        number, cell = divmod(index - self.start, self.block_size)
        block = self.block(number)
        unread = dict(self.unread)
        for source in self.shares:
            unread[source] = unread[source].keeping(*block.left_at(cell, source))
        return unread

    def _counts(self, blocks: int) -> dict[MixSource, int]:
        """What each source has given after these blocks. No count falls as `blocks` grows."""
        counts = {}
        rest = blocks * self.block_size
        for source, share in self._shares_of_rest.items():
            given = rest * share.numerator // share.denominator
            counts[source] = self.unread[source].start + given
            rest -= given
        return counts

    @cached_property
    def _shares_of_rest(self) -> dict[MixSource, Fraction]:
        """Each source's share of the packs that the sources before it leave."""
        rests = reversed(list(accumulate(reversed(self._weights.values()))))
        return {source: weight / next(rests) for source, weight in self._weights.items()}


class Schedule:
    """The stages, repeated for each epoch. Adjacent stages with the same shares are one."""

    def __init__(self, stages: Sequence[tuple[int, Shares]], lanes: int, seed: int) -> None:
        self._lanes = lanes
        self._seed = seed
        self._later = cycle(stages)
        unread = {source: Unread(source.packs) for _, shares in stages for source in shares}
        _, first_shares = stages[0]
        self._stages = [MixStage(0, first_shares, unread, lanes, seed)]
        is_endless = all(shares == first_shares for _, shares in stages)
        self._known = float("inf") if is_endless else 0
        """The stages are made up to this index."""
        self._block = lru_cache(4)(MixStage.block)

    def stages_before(self, stop: int) -> list[MixStage]:
        return self._stages[: self._stage_number(stop - 1) + 1] if stop else []

    def counts_before(self, stop: int) -> dict[MixSource, int]:
        """How many packs each source gives before this index."""
        unread = self._stages[self._stage_number(stop - 1)].unread_at(stop)
        return {source: unread[source].start for source in unread}

    def locate(self, index: int) -> tuple[Block, MixSource, int, int]:
        """The block and source of an index, and what `MixSource.pack_at` gives."""
        stage = self._stages[self._stage_number(index)]
        block_number, cell = divmod(index - stage.start, stage.block_size)
        block = self._block(stage, block_number)
        source, number = block[cell]
        pass_, position = stage.unread[source][number]
        return block, source, *source.pack_at(pass_, position)

    def _stage_number(self, index: int) -> int:
        """The number of the stage that has this index. Stages are made as they are needed."""
        while self._known <= index:
            packs, shares = next(self._later)
            last = self._stages[-1]
            if shares != last.shares:
                start = int(self._known)
                unread = last.unread_at(start)
                self._stages.append(MixStage(start, shares, unread, self._lanes, self._seed))
            self._known += packs
        return bisect_right(self._stages, index, key=lambda stage: stage.start) - 1
