from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests import reference

STRATEGIES = ["bfd", "ffd", "sequential"]


def packs_of(plan):
    return [plan.order[start:stop].tolist() for start, stop in pairwise(plan.offsets)]


@st.composite
def problems(draw):
    # Capacities on both sides of each size at which the segment tree gains a row.
    capacity = draw(st.sampled_from([1, 7, 63, 64, 65, 4095, 4096, 262143, 262144, 1 << 24]))
    sizes = draw(st.lists(st.integers(0, capacity), min_size=1, max_size=12))
    return draw(st.lists(st.sampled_from(sizes), max_size=60)), capacity


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(problems(), st.none() | st.integers(1, 5))
def test_plans_equal_the_naive_planners(strategy, problem, max_sequences):
    lengths, capacity = problem
    plan = ap.plan(lengths, capacity, strategy, max_sequences=max_sequences)
    assert packs_of(plan) == reference.place(lengths, capacity, strategy, max_sequences)
    assert plan.efficiency == (sum(lengths) / (len(plan) * capacity) if len(plan) else 1)
    assert plan.lower_bound <= len(plan)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_many_distinct_rooms(strategy):
    lengths = np.random.default_rng(0).integers(0, 5000, 700).tolist()
    assert packs_of(ap.plan(lengths, 5000, strategy)) == reference.place(lengths, 5000, strategy)


@pytest.mark.parametrize("kind", [np.uint8, np.int16, np.uint64])
def test_any_integer_type_plans_alike(kind):
    lengths = [200, 100, 55, 155]
    expected = packs_of(ap.plan(lengths, 255))
    assert packs_of(ap.plan(np.array(lengths, kind), kind(255))) == expected
    assert packs_of(ap.plan(pa.chunked_array([np.array(lengths, kind)]), 255)) == expected
    assert packs_of(ap.plan(np.repeat(lengths, 2)[::2], 255)) == expected


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([1], 0), ValueError, "from 1 to 16,777,216"),
        (([1], (1 << 24) + 1), ValueError, "from 1 to 16,777,216"),
        (([1], 8.0), TypeError, "must be an integer"),
        (([1], True), TypeError, "must be an integer"),
        (([1, 9], 8), ValueError, "row 1 is 9, above seq_length=8"),
        ((np.array([2**63], np.uint64), 8), ValueError, "above seq_length"),
        (([1, -2], 8), ValueError, "row 1 is -2"),
        (([1.5], 8), TypeError, "integers"),
        (([[1], [2, 3]], 8), TypeError, "flat"),
        ((pa.array([1, None]), 8), TypeError, "without nulls"),
        (([1], 8, "wrapped"), ValueError, "whole sequences"),
        (([1], 8, "bdf"), ValueError, "no strategy 'bdf'"),
    ],
)
def test_bad_input_is_refused(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        ap.plan(*arguments)
    assert isinstance(caught.value, ap.ArrowpackError)
