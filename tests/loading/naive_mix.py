"""The slow, obvious definition of a mix's order: deal out each block, cell by cell."""

from collections import deque
from itertools import count, groupby

from arrowpack.loading.mix.random_choices import random_below, stride


def naive_order(stages, lanes, seed):
    """The source, pass and position of each index. Adjacent stages must have different shares."""
    queues = {source: Queue(source.packs) for _, shares in stages for source in shares}
    order = []
    for length, shares in stages:
        start = len(order)
        for block in blocks(shares, lanes, random_below(1 << 32, seed, start)):
            given, taken = deal(block, queues)
            used = given[: start + length - len(order)]
            order += used
            for source, pass_, position in reversed(taken):
                if (source, pass_, position) not in used:
                    queues[source].appendleft((pass_, position))
            if len(order) == start + length:
                break
    return order


class Queue(deque):
    """A source's unread positions, pass after pass."""

    def __init__(self, packs):
        self.packs = packs
        self.passes = count()

    def take(self):
        if not self:
            pass_ = next(self.passes)
            self.extend((pass_, position) for position in range(self.packs))
        return self.popleft()


def blocks(shares, lanes, key):
    """For each block: each source's cells, lane by lane."""
    weights = {source: share / source.mean_tokens for source, share in shares.items()}
    total = sum(weights.values())
    rows_to_use_up = max(source.packs * total // (weights[source] * lanes) for source in shares)
    rows = min(max(source.run for source in shares), max(rows_to_use_up, 16))
    for number in count():
        shift = (key + number * 0x9E3779B9) % 2**32 * lanes // 2**32
        sorted_lanes = sorted(range(lanes), key=stepping(lanes, shift))
        sorted_rows = sorted(range(rows), key=stepping(rows, 0))
        cells = iter([(row, lane) for lane in sorted_lanes for row in sorted_rows])
        before = share_out(number * rows * lanes, weights)
        after = share_out((number + 1) * rows * lanes, weights)
        block = {}
        for source in shares:
            own = [next(cells) for _ in range(after[source] - before[source])]
            by_lane = groupby(own, key=lambda cell: cell[1])
            block[source] = [cell for _, in_lane in by_lane for cell in sorted(in_lane)]
        yield block


def stepping(size, shift):
    step = stride(size)
    return lambda number: (number * step + shift) % size


def share_out(packs, weights):
    """Each source in turn takes its share of the rest, rounded down."""
    counts = {}
    rest = sum(weights.values())
    for source, weight in weights.items():
        counts[source] = packs * weight // rest
        packs -= counts[source]
        rest -= weight
    return counts


def deal(block, queues):
    """The block's packs in the order of its indices, and in the order in which they were taken."""
    given = {}
    taken = []
    for source, cells in block.items():
        packs = [(source, *queues[source].take()) for _ in cells]
        taken += packs
        # Earlier indices get the earlier pass. Within a pass, packs go lane by lane.
        pass_of = {cell: pack[1] for cell, pack in zip(sorted(cells), packs, strict=True)}
        given.update(zip(sorted(cells, key=pass_of.get), packs, strict=True))
    return [given[cell] for cell in sorted(given)], taken
