"""The kernels that plan tree packs, against their naive twins."""

from functools import cache
from itertools import pairwise, permutations

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.items import Items
from arrowpack.core.planning.strategies.prefix_tree import TreeOrder, best_fit_in_tree
from arrowpack.options import Options
from tests.trees import common, limit, naive_plan, tree_rows


def prefixes_of(rows):
    return Sequences(pa.table(rows), Options(1 << 20)).find_prefixes()


def stretched(rows, times):
    """Long rows reach the kernel's loop over cache lines, and the packs that wait for a node."""
    return {
        name: [
            [value for at, value in enumerate(row) for _ in range(times[at % len(times)])]
            for row in rows[name]
        ]
        for name in ("input_ids", "completion_mask")
    }


STRETCHES = st.lists(st.sampled_from([1, 1, 7, 40, 150]), min_size=1, max_size=4)


@given(tree_rows(max_rows=30), STRETCHES, st.randoms())
def test_any_two_rows_have_their_true_prefix_in_common(rows, times, random):
    rows = stretched(rows, times)
    ids = rows["input_ids"]
    prefixes = prefixes_of(rows)
    order = random.sample(range(len(ids)), len(ids))
    lengths = np.array([len(ids[row]) for row in order])
    expected = [0, *(common(ids[a], ids[b]) for a, b in pairwise(order))]
    assert prefixes.in_common(np.array(order), lengths).tolist() == expected
    assert prefixes.limits.tolist() == list(map(limit, rows["completion_mask"]))


@given(tree_rows(max_rows=30), st.data())
def test_in_tree_order_cut_rows_repeat_no_prefix(rows, data):
    cut = [ids[: data.draw(st.integers(0, len(ids)))] for ids in rows["input_ids"]]
    lengths = np.array(list(map(len, cut)))
    _, in_common = prefixes_of(rows).in_order(np.arange(len(cut)), lengths)
    distinct = {tuple(ids[: stop + 1]) for ids in cut for stop in range(len(ids))}
    assert lengths.sum() - in_common.sum() == len(distinct)


@given(tree_rows(max_rows=30), STRETCHES, st.integers(0, 30), st.sampled_from([2, 3, 99]))
def test_best_fit_in_a_tree_equals_its_twin(rows, times, spare, max_pieces):
    rows = stretched(rows, times)
    ids = rows["input_ids"]
    lengths = np.array(list(map(len, ids)))
    capacity = int(lengths.max()) + spare * max(times)
    prefixes = prefixes_of(rows)
    tree = TreeOrder(*prefixes.in_order(np.arange(len(ids)), lengths))
    found = best_fit_in_tree(Items(lengths, capacity, max_pieces), tree, prefixes.limits)
    packs = [found.order[start:stop].tolist() for start, stop in pairwise(found.offsets)]
    limits = prefixes.limits.tolist()
    twins = [naive_plan(ids, limits, capacity, max_pieces, waiting) for waiting in (1 / 64, 0)]
    assert packs == min(twins, key=len)


def fewest_packs(rows, capacity):
    """By trying every order of every subset."""
    ids, limits = rows["input_ids"], list(map(limit, rows["completion_mask"]))

    def stored(order):
        shared = sum(min(common(ids[a], ids[b]), limits[b]) for a, b in pairwise(order))
        return sum(len(ids[row]) for row in order) - shared

    @cache
    def fewest(left):
        orders = (order for size in range(len(left)) for order in permutations(left, size + 1))
        packs = {frozenset(order) for order in orders if stored(order) <= capacity}
        return min((1 + fewest(left - pack) for pack in packs), default=0)

    return fewest(frozenset(range(len(ids))))


@given(tree_rows(max_rows=6), st.integers(0, 6))
def test_no_packing_beats_the_lower_bound(rows, spare):
    capacity = max(map(len, rows["input_ids"])) + spare
    reports = []
    ap.pack(rows, capacity, share_prefixes=True, on_report=reports.append)
    assert 1 <= reports[0].lower_bound <= fewest_packs(rows, capacity) <= reports[0].packs


def test_the_bound_counts_that_each_pack_repeats_the_prefix():
    """There are 90 distinct tokens, but only 20 of each pack's 50 are left for the answers."""
    prompt = list(range(30))
    rows = {
        "input_ids": [prompt + [100 + row] * 10 for row in range(6)],
        "completion_mask": [[0] * 39 + [1]] * 6,
    }
    reports = []
    ap.pack(rows, 50, share_prefixes=True, on_report=reports.append)
    assert (reports[0].packs, reports[0].lower_bound) == (3, 3)


def test_a_long_path_is_shared_though_each_branch_adds_little():
    """As in a tree search: a long private end leaves the path at every second token."""
    path = list(range(1, 201))
    ids = [path[:stop] + [1000 + stop] * 300 for stop in range(100, 200, 2)]
    rows = {"input_ids": ids, "completion_mask": [[0] * (len(row) - 1) + [1] for row in ids]}
    reports = []
    ap.pack(rows, 3300, share_prefixes=True, on_report=reports.append)
    assert reports[0].packs == reports[0].lower_bound == 5


def test_rows_that_fit_exactly_are_joined():
    """One row leaves the prompt a token early, so the others would lose little by waiting."""
    prompt = list(range(1, 101))
    ids = [prompt + [200 + row] * 100 for row in range(20)] + [[*prompt[:-1], 0]]
    rows = {"input_ids": ids, "completion_mask": [[0] * (len(row) - 1) + [1] for row in ids]}
    assert len(ap.pack(rows, 300, share_prefixes=True)["seq_lengths"]) == 11
