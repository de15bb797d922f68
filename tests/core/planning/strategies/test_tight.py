"""`tight`, and the lower bound of every strategy."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.core.planning.strategies.tight.fill import fill
from arrowpack.util.threads import stopped_by
from tests.helpers import histogram, shared


def optimum(lengths, capacity, most):
    """By trying every order of filling packs."""

    @cache
    def fewest(left, room, slots):
        if not left:
            return 0
        fitting = [i for i, length in enumerate(left) if length <= room and slots]
        options = [fewest(left[:i] + left[i + 1 :], room - left[i], slots - 1) for i in fitting]
        return min(options) if options else 1 + fewest(left, capacity, most or len(left))

    return fewest(tuple(sorted(lengths)), 0, 0)


def checked(lengths, capacity, most=None):
    lengths = np.asarray(lengths, np.int64)
    plan = ap.plan(lengths, capacity, "tight", max_sequences=most)
    assert sorted(plan.order) == list(range(len(lengths)))
    assert (np.add.reduceat(lengths[plan.order], plan.offsets[:-1]) <= capacity).all()
    assert 0 < np.diff(plan.offsets).min() <= np.diff(plan.offsets).max() <= (most or capacity)
    assert plan.lower_bound <= len(plan) <= len(ap.plan(lengths, capacity, max_sequences=most))
    return plan


@st.composite
def problems(draw, most_items):
    # Sizes from a sixth to two thirds of a pack are where greedy rules go wrong.
    capacity = draw(st.integers(6, 150))
    sizes = st.integers(capacity // 6, 2 * capacity // 3) | st.integers(1, capacity)
    lengths = draw(st.lists(sizes, min_size=most_items // 2, max_size=most_items))
    return lengths, capacity, draw(st.none() | st.integers(1, 5))


@settings(max_examples=3 * settings().max_examples)
@given(problems(11))
def test_no_bound_is_above_the_optimum(problem):
    lengths, capacity, most = problem
    best = optimum(*problem)
    assert checked(*problem).lower_bound <= best
    for strategy in ("bfd", "ffd", "sequential"):
        assert ap.plan(lengths, capacity, strategy, max_sequences=most).lower_bound <= best


@given(problems(40), st.integers(1, 50))
def test_larger_plans_are_lawful_and_close_to_their_bound(problem, copies):
    lengths, capacity, most = problem
    plan = checked(lengths * copies, capacity, most)
    assert len(plan) <= plan.lower_bound + 1


@pytest.mark.parametrize("seed", range(5))
def test_the_lps_bound_holds_where_the_optimum_is_known(seed):
    # Each pack has three pieces and at most one token to spare, so no packing has fewer.
    rng = np.random.default_rng(seed)
    first, second = rng.integers(51, 75, (2, 60))
    lengths = np.concatenate([first, second, 200 - first - second - rng.integers(0, 2, 60)])
    plan = checked(lengths, 200)
    assert plan.lower_bound == 60 >= len(plan) - 1
    assert len(ap.plan(lengths, 200)) > 62


def test_the_lp_proves_more_than_the_cheap_bound():
    lengths = histogram("squad_1_1_384")
    assert ap.plan(lengths, 384).lower_bound < checked(lengths, 384).lower_bound == 40_195


@pytest.mark.parametrize("steps", [0, 10**4, 10**6, 10**7])
def test_running_out_of_work_leaves_a_lawful_plan(monkeypatch, steps):
    for name, value in {"_FILL_STEPS": steps, "_LP_STEPS": steps, "_MIN_LP_ROUNDS": 0}.items():
        monkeypatch.setattr(f"arrowpack.core.planning.strategies.tight.search.{name}", value)
    lengths = np.random.default_rng(0).integers(60, 140, 2000)
    assert np.array_equal(checked(lengths, 300).order, checked(lengths, 300).order)


def test_one_pack_of_very_many_items_cannot_overrun_the_work():
    patterns, spent = fill(np.array([2]), np.array([1 << 17]), (1 << 18) - 1, 1 << 18, 10**6)
    assert patterns.packs == 0
    assert spent < 2 * 10**6


def test_the_optima_of_the_or_library():
    lines = shared("binpacking/or3_u500.jsonl").read_text().splitlines()
    for instance in map(json.loads, lines):
        plan = checked(instance["lengths"], instance["capacity"])
        assert len(plan) == plan.lower_bound == instance["optimum"]


def test_the_largest_capacity():
    assert len(checked(np.array([4, 4, 3, 3, 3, 3]) * 1_677_721, 1 << 24)) <= 3


def test_no_lengths():
    plan = ap.plan([0], 8, "tight")
    assert (len(plan), plan.lower_bound) == (0, 0)


def test_a_search_can_be_stopped_from_another_thread():
    checks = iter(range(5))
    lengths = np.random.default_rng(0).normal(700, 150, 3000).clip(1).astype(int)
    with stopped_by(lambda: next(checks)), pytest.raises(StopIteration):
        ap.plan(lengths, 2048, "tight")
