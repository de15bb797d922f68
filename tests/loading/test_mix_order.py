"""The order of `Mix`, on manifests that stand for large sources."""

import hashlib
import json
from collections import Counter
from fractions import Fraction
from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.loading.mix.schedule import Schedule
from arrowpack.loading.mix.source import MixSource
from arrowpack.storage.packed_output import PackedOutput
from tests.helpers import ROOT
from tests.loading.naive_mix import naive_order

MANIFEST = json.loads((ROOT / "tests/storage/format-1/folder/_arrowpack.json").read_text())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Makes a folder that has only a manifest."""

    def make(packs, parts=1, fill=2048):
        folder, total = tmp_path_factory.mktemp("source"), packs * parts
        listed = [
            {
                "name": f"part-{n:05d}.parquet",
                "size": packs * 5000,
                "sha256": f"{packs}-{n}",
                "packs": packs,
            }
            for n in range(parts)
        ]
        report = MANIFEST["report"] | {
            "seq_length": 2048,
            "packs": total,
            "tokens_out": total * fill,
        }
        options = MANIFEST["options"] | {"seq_length": 2048}
        manifest = MANIFEST | {"parts": listed, "report": report, "options": options}
        (folder / "_arrowpack.json").write_text(json.dumps(manifest))
        return folder

    return make


def order(mix, indices=None):
    origins = map(mix.origin, indices or range(len(mix)))
    return [(name, part[-13:-8], row) for name, part, row in origins]


SHARES = st.dictionaries(st.sampled_from("abc"), st.sampled_from([1, 3, 50]), min_size=1)
STAGES = st.lists(st.tuples(st.integers(1, 400), SHARES), min_size=1, max_size=5)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.integers(1, 400), min_size=3, max_size=3),
    STAGES,
    st.sampled_from([1, 5, 8, 192]),
    st.data(),
)
def test_no_pack_comes_twice_before_its_source_is_used_up(source, sizes, stages, lanes, data):
    sources = {name: source(size, 2) for name, size in zip("abc", sizes, strict=True)}
    mix = ap.Mix(sources, stages, lanes=lanes)
    found = order(mix)
    assert mix.passes == {
        name: sum(one[0] == name for one in found) / (2 * size)
        for name, size in zip("abc", sizes, strict=True)
    }
    mix.set_epoch(1)
    both = found + order(mix)
    for name, size in zip("abc", sizes, strict=True):
        own = [one for one in both if one[0] == name]
        for start in range(0, len(own), 2 * size):
            assert len(set(one_pass := own[start : start + 2 * size])) == len(one_pass)

    # Another future leaves the past as it was.
    kept = data.draw(st.integers(0, len(stages) - 1))
    past = [*stages[:kept], (data.draw(st.integers(1, stages[kept][0])), stages[kept][1])]
    other = ap.Mix({"new": source(7), **sources}, [*past, (9, {"new": 1, "a": 1})], lanes=lanes)
    assert order(other)[:-9] == found[: len(other) - 9]


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.integers(1, 400), min_size=3, max_size=3),
    STAGES,
    st.sampled_from([1, 5, 8, 24]),
    st.integers(0, 3),
)
def test_the_schedule_equals_its_naive_definition(source, sizes, stages, lanes, seed):
    sources = {
        name: MixSource(name, [PackedOutput.open(source(size, fill=fill))], seed)
        for name, size, fill in zip("abc", sizes, (2048, 1500, 700), strict=True)
    }

    def shares_of(stage):
        total = sum(stage[1].values())
        return {sources[name]: Fraction(share, total) for name, share in sorted(stage[1].items())}

    joined = [(sum(packs for packs, _ in same), own) for own, same in groupby(stages, shares_of)]
    schedule = Schedule([(stage[0], shares_of(stage)) for stage in stages], lanes, seed)
    for index, (own, pass_, position) in enumerate(naive_order(joined, lanes, seed)):
        assert schedule.locate(index)[1:] == (own, *own.pack_at(pass_, position))


def test_equal_shares_are_one_stage_however_they_are_written(source):
    sources = {"a": source(900), "b": source(500), "c": "not opened"}
    stages = [(300, {"b": 3, "a": 7}), (0, {"b": 1}), (700, {"a": 0.7, "b": 0.3, "c": 0})]
    assert order(ap.Mix(sources, stages)) == order(ap.Mix(sources, [(1000, {"a": 70, "b": 30})]))


def test_the_order_never_changes(source):
    sources = {
        "a": [source(3000, 5), source(70, 3)],
        "b": source(450, 2, fill=1500),
        "c": source(3),
    }
    stages = [(9000, {"a": 85, "b": 14, "c": 1}), (70, {"b": 1}), (10**12, {"a": 0.7, "b": 0.3})]
    digests = []
    for options in ({}, {"seed": 1, "lanes": 8}):
        found = order(ap.Mix(sources, stages, **options), [*range(20_000), *range(-500, 0)])
        digests.append(hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16])
    assert digests == ["de4f17b36da6bd70", "87b408a9a14b8ffc"]


@pytest.mark.parametrize("lanes", [8, 192])
def test_shares_are_of_tokens_and_hold_everywhere(source, lanes):
    fills = {"a": 2048, "b": 1000, "c": 300}
    sources = {name: source(20_000, 30, fill) for name, fill in fills.items()}
    stages = [(1234, {"a": 1}), (30_000, shares := {"a": 0.85, "b": 0.14, "c": 0.01})]
    names = np.array([one[0] for one in order(ap.Mix(sources, stages, lanes=lanes))[1234:]])
    sums = {name: np.cumsum((names == name) * fills[name]) for name in fills}
    windows = {name: own[5000:] - own[:-5000] for name, own in sums.items()}
    for name, share in shares.items():
        assert np.abs(windows[name] / sum(windows.values()) - share).max() < 0.002


@pytest.mark.parametrize(("ranks", "packs"), [(8, 8000), (64, 4_000_000)])
def test_round_shares_pin_no_source_to_a_rank(source, ranks, packs):
    mix = ap.Mix(
        {"a": source(20_000, 300), "b": source(20_000, 300)}, [(packs, {"a": 0.75, "b": 0.25})]
    )
    for rank in range(0, ranks, ranks // 8):
        names = [one[0] for one in order(mix, range(rank, packs, ranks * (1 + 30 * (ranks > 8))))]
        assert names.count("a") / len(names) == pytest.approx(0.75, abs=0.03)
    assert {one[0] for one in order(mix, range(8))} == {"a", "b"}


@pytest.mark.parametrize("tiny", [0, 9])
def test_a_step_draws_from_all_over_a_source_with_or_without_tiny_ones(source, tiny):
    sources = {"web": source(16_000, 40), **{f"{n}": source(50) for n in range(tiny)}}
    mix = ap.Mix(sources, [(500_000, dict.fromkeys(sources, 0.0001) | {"web": 1})])
    for first in range(0, 499_000, 49_999):
        parts = Counter(one[1] for one in order(mix, range(first, first + 512)) if one[0] == "web")
        assert len(parts) == 40
        assert max(parts.values()) <= 24


def test_seeds_and_passes_have_other_orders(source):
    sources = {"a": source(3000)}
    first, second = (order(ap.Mix(sources, [(6000, {"a": 1})], seed=seed)) for seed in (0, 1))
    for one, other in ((first[:3000], first[3000:]), (first[:3000], second[:3000])):
        assert len(set(pairwise(one)) & set(pairwise(other))) < 100


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([], "needs a stage"),
        ({"a": 1}, "Stage 0 must be a number of packs and a dict"),
        ([(5, {"a": 1}), (5, {"A": 1})], "Stage 1 names 'A'"),
        ([(5, {"a": -1})], "a number from 0"),
        ([(5, {"a": float("nan")})], "a number from 0"),
        ([(5, {"a": 0})], "a share above 0"),
        ([(0.5, {"a": 1})], "packs of stage 0"),
    ],
)
def test_bad_stages(source, stages, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.Mix({"a": source(5)}, stages)
