import json
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.helpers import shared


@st.composite
def problems(draw, most=40):
    capacities = draw(st.lists(st.integers(1, 30), min_size=1, max_size=8))
    sizes = st.tuples(*(st.integers(0, capacity) | st.integers(0, 1) for capacity in capacities))
    rows = draw(st.lists(sizes, max_size=most))
    return np.array(rows, np.int64).reshape(-1, len(capacities)), np.array(capacities)


def packs_of(sizes, capacities, strategy, **options):
    plan = ap.plan(sizes, tuple(capacities), strategy, **options)
    packs = [plan.order[start:stop].tolist() for start, stop in pairwise(plan.offsets)]
    assert sorted(plan.order) == np.flatnonzero(sizes.any(axis=1)).tolist()
    assert all(pack and (sizes[pack].sum(axis=0) <= capacities).all() for pack in packs)
    assert plan.lower_bound <= len(packs)
    return packs


@given(problems(), st.sampled_from(["bfd", "ffd"]))
def test_each_step_takes_the_best_item_that_fits(problem, strategy):
    sizes, capacities = problem
    packs = packs_of(sizes, capacities, strategy)
    left, loads = {item for pack in packs for item in pack}, sizes.sum(axis=0) / capacities
    for pack in packs:
        room = capacities.copy()
        for item in pack:
            weights = loads * room / capacities if strategy == "bfd" else 1
            scores = (sizes / capacities * weights).sum(axis=1)
            best = max(scores[one] for one in left if (sizes[one] <= room).all())
            assert scores[item] == pytest.approx(best)
            room -= sizes[item]
            left.remove(item)
        assert not any((sizes[one] <= room).all() for one in left)


@given(problems())
def test_sequential_starts_a_pack_only_when_the_next_item_does_not_fit(problem):
    sizes, capacities = problem
    packs = packs_of(sizes, capacities, "sequential")
    order = [item for pack in packs for item in pack]
    assert order == sorted(order)
    for pack, following in pairwise(packs):
        assert (sizes[[*pack, following[0]]].sum(axis=0) > capacities).any()


@given(problems(), st.none() | st.integers(1, 4))
def test_tight_is_never_worse_than_the_greedy_rules(problem, limit):
    packs = {one: packs_of(*problem, one, max_sequences=limit) for one in ("tight", "bfd", "ffd")}
    assert len(packs["tight"]) == min(map(len, packs.values()))
    assert all(len(pack) <= (limit or 99) for found in packs.values() for pack in found)


@given(problems(most=7))
def test_the_lower_bound_is_at_most_the_optimum(problem):
    sizes, capacities = problem

    def fewest(items, packs):
        if not len(items):
            return len(packs)
        choices = [[*packs[:at], one + items[0], *packs[at + 1 :]] for at, one in enumerate(packs)]
        choices = [one for one in choices if (np.array(one) <= capacities).all()]
        return min(fewest(items[1:], one) for one in [*choices, [*packs, items[0]]])

    optimum = fewest(sizes[sizes.any(axis=1)], [])
    assert ap.plan(sizes, capacities, "tight").lower_bound <= optimum


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capacities", "floor", "grain"),
    [((256, 448), 1642, 1778), ((512, 512), 1406, 1441), ((512, 896), 821, 863)],
)
def test_questions_and_answers(capacities, floor, grain):
    masks = pq.read_table(shared("tokens/gsm8k_gpt2.parquet"))["completion_mask"].to_pylist()
    sizes = np.minimum([(len(mask) - sum(mask), sum(mask)) for mask in masks], capacities)
    assert ap.plan(sizes, capacities).lower_bound == floor
    assert len(packs_of(sizes, capacities, "bfd")) < grain
    assert len(packs_of(sizes, capacities, "tight")) <= 1.005 * floor


@pytest.mark.slow
def test_tight_beats_the_published_heuristics():
    lines = shared("binpacking/vector3.jsonl").read_text(encoding="utf-8").splitlines()
    found = published = 0
    for one in map(json.loads, lines[::20]):
        sizes, capacities = np.array(one["sizes"]), np.array(one["capacities"])
        assert ap.plan(sizes, capacities).lower_bound <= one["optimum"]
        found += len(packs_of(sizes, capacities, "tight"))
        published += one["best_heuristic"]
    assert found < published


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2, 3]], (4, 4)), "a row of 2 sizes"),
        (([1, 2], (4, 4)), "a row of 2 sizes"),
        (([[1, 2], [3]], (4, 4)), "a row of 2 sizes"),
        (([[1, 1], [1, 5]], (4, 4)), "row 1"),
        (([[1, -1]], (4, 4)), "row 0"),
        (([[1.5, 1]], (4, 4)), "integers"),
        (([[1] * 9], (4,) * 9), "1 to 8 capacities"),
        (([[1, 1]], (4, 0)), "seq_length"),
        (([[1, 1]], (4, 4), "balanced"), "strategy"),
    ],
)
def test_bad_sizes_are_refused(arguments, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.plan(*arguments)
