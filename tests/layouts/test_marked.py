import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap

streams = st.lists(st.integers(0, 4), max_size=60)


def split(tokens, start, end):
    found, current = [], [] if start is None else None
    for token in tokens:
        current = [] if token == start else current
        if current is not None:
            current.append(token)
            if token == end:
                found.append(current)
                current = [] if start is None else None
    return found


@given(streams, st.sampled_from([0, None]))
def test_split_equals_a_loop_and_counts_the_rest(tokens, start):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = ap.split_marked(tokens, start, 1).to_pylist()
    assert found == split(tokens, start, 1)
    rest = len(tokens) - sum(map(len, found))
    assert [str(one.message).split()[2] for one in caught] == [str(rest)] * bool(rest)


@given(st.lists(st.lists(st.integers(0, 99), max_size=3)), st.booleans())
def test_sorting_is_stable_both_ways(rows, descending):
    assert ap.sort_by_length(rows, descending).to_pylist() == sorted(
        rows, key=len, reverse=descending
    )


@pytest.mark.filterwarnings("ignore::arrowpack.ArrowpackWarning")
@given(streams, st.sampled_from([0, None]), st.booleans(), st.integers(0, 4))
def test_pack_marked_is_first_fit(tokens, start, descending, spare):
    tokens = [0, 1, *tokens]
    rows = sorted(split(tokens, start, 1), key=len, reverse=descending)
    capacity = max(map(len, rows)) + spare
    expected = []
    for row in rows:
        if not any(len(pack) + len(row) <= capacity for pack in expected):
            expected.append([])
        next(pack for pack in expected if len(pack) + len(row) <= capacity).extend(row)

    stream = np.array(tokens, np.uint16)
    packs, mask = ap.pack_marked(stream, capacity, start, 1, pad_value=2, descending=descending)
    assert packs.dtype == np.uint16
    assert packs.tolist() == [pack + [2] * (capacity - len(pack)) for pack in expected]
    assert mask.tolist() == [[at < len(pack) for at in range(capacity)] for pack in expected]
    assert (
        ap.efficiency(mask) == ap.efficiency(mask.astype(int)) == sum(map(len, rows)) / packs.size
    )


def test_the_default_pad_value_follows_the_kept_tokens():
    with pytest.warns(ap.ArrowpackWarning, match="Left out 1 of 7"):
        packs, _ = ap.pack_marked([0, 5, 1, 99, 0, 3, 1], 4, 0, 1)
    assert packs.tolist() == [[0, 5, 1, 6], [0, 3, 1, 6]]


@pytest.mark.parametrize(
    ("tokens", "start", "message"),
    [
        ([], 0, "an empty stream"),
        ([0, 5], 0, "none among 2 tokens"),
        ([0, 1, 0, 5, 5, 5, 1], 0, "at token 2 has 5"),
        ([1, 5, 1], 1, "start=None"),
        (np.array([0, 255, 1], np.uint8), 0, "Pass pad_value"),
        ([[0, 1]], 0, r"flat array .* shape \(1, 2\)"),
    ],
)
def test_bad_streams(tokens, start, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.pack_marked(tokens, 4, start, 1)


def test_tokens_are_no_mask():
    with pytest.raises(ap.ArrowpackError, match="booleans"):
        ap.efficiency([[5, 0]])
