import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.helpers import CORPUS, assert_groups_are_whole, read_packs, table_of


def sums(plan, values):
    return np.add.reduceat(np.asarray(values)[plan.order], plan.offsets[:-1])


@given(
    st.lists(st.integers(0, 20), max_size=40),
    st.integers(1, 5),
    st.none() | st.integers(1, 4),
    st.data(),
)
def test_the_fewest_packs_that_are_a_multiple(lengths, multiple, most, data):
    costs = data.draw(st.lists(st.integers(0, 99), min_size=len(lengths), max_size=len(lengths)))
    how = {"max_sequences": most, "multiple_of": multiple, "costs": costs}
    packs = -(-len(ap.plan(lengths, 20, "tight", max_sequences=most)) // multiple) * multiple
    if packs > np.count_nonzero(lengths):
        with pytest.raises(ap.ArrowpackError, match=f"needs {packs} packs"):
            ap.plan(lengths, 20, "balanced", **how)
        return
    plan = ap.plan(lengths, 20, "balanced", **how)
    assert plan.lower_bound <= len(plan) <= packs
    assert len(plan) % multiple == 0
    assert sorted(plan.order) == list(np.flatnonzero(lengths))
    assert set(np.diff(plan.offsets)) <= set(range(1, (most or 20) + 1))
    assert not len(plan) or sums(plan, lengths).max() <= 20


@pytest.mark.parametrize("count", [128, 512, 1024])
@pytest.mark.parametrize(
    ("mu", "sigma", "capacity"), [(6.5, 0.8, 4096), (7, 0.7, 8192), (7, 0.5, 4096)]
)
def test_the_largest_cost_is_near_its_bound(count, mu, sigma, capacity):
    for seed in range(10, 14):
        lengths = (
            np.random.default_rng(seed).lognormal(mu, sigma, count).clip(1, capacity).astype(int)
        )
        for costs, allowed in ((lengths, 1.01), (24576 * lengths + lengths**2, 1.06)):
            plan = ap.plan(lengths, capacity, "balanced", multiple_of=8, costs=costs)
            assert sums(plan, costs).max() <= allowed * max(costs.max(), costs.sum() / len(plan))


def test_rollouts_for_eight_ranks_are_each_packed_once():
    table = table_of(np.random.default_rng(0).integers(100, 230, 64))
    assert len(ap.pack(table, 1024)) == 11
    packed = ap.pack(table, 1024, "balanced", multiple_of=8)
    assert len(packed) == 16
    assert ap.unpack(packed).sort_by("id").equals(table)


@pytest.mark.parametrize(
    "options",
    [
        {"group_by": "pair", "max_sequences": 6, "seed": 1},
        {"overflow": "split", "align": 4, "pad_values": {"input_ids": 0}},
        {"overflow": "split", "seed": 2},
    ],
)
def test_with_other_options(options):
    table = CORPUS.append_column("pair", [np.arange(600) // 2])
    seq_length = 96 if "group_by" in options else 32
    packed = ap.pack(table, seq_length, "balanced", multiple_of=7, row_index="row", **options)
    assert len(packed) % 7 == 0
    assert max(map(len, packed["input_ids"].to_pylist())) <= seq_length
    assert ap.unpack(packed, row_index="row").equals(table)
    assert_groups_are_whole(packed, table, options)


def test_streams_and_jobs_need_one_plan(corpus, tmp_path, cli):
    with pytest.raises(ap.ArrowpackError, match="window='all'"):
        ap.pack_stream([CORPUS], 64, "balanced")
    flags = ["--seq-length", 64, "--strategy", "balanced", "--multiple-of", 9]
    assert "--window all" in cli("pack", corpus, tmp_path / "out", *flags).err
    assert cli("pack", corpus, tmp_path / "out", *flags, "--window", "all").code == 0
    assert read_packs(tmp_path / "out").equals(
        ap.pack(CORPUS, 64, "balanced", multiple_of=9, seed=0)
    )
    assert cli("verify", corpus, tmp_path / "out").code == 0
    streamed = ap.pack_stream([CORPUS], 64, "balanced", multiple_of=9, window="all")
    assert pa.Table.from_batches(streamed).equals(read_packs(tmp_path / "out"))


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("bfd", {"multiple_of": 2}, "needs strategy='balanced'"),
        ("bfd", {"costs": [1, 1]}, "needs strategy='balanced'"),
        ("balanced", {"costs": [1]}, "Expected 2 costs"),
        ("balanced", {"costs": [1, np.nan]}, "cost of row 1"),
        ("balanced", {"costs": ["a", "b"]}, "must be numbers"),
        ("balanced", {"multiple_of": 0}, "at least 1"),
    ],
)
def test_bad_options(strategy, options, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.plan([1, 2], 4, strategy, **options)
