import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.generators import stored


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=6),
    st.sampled_from([(), (3,), (2, 2)]),
    st.sampled_from([np.bool_, np.uint8, np.int64, np.float16, np.float32]),
    st.booleans(),
    st.data(),
)
def test_pad_equals_a_loop_and_unpad_undoes_it(lengths, step, kind, time_major, data):
    values = np.random.default_rng(0).integers(0, 9, (sum(lengths), *step)).astype(kind)
    offsets = np.cumsum([0, *lengths])
    arrays, width = np.split(values, offsets[1:-1]), max(lengths) + 1
    pad_value = data.draw(st.sampled_from([1, np.eye(1, int(np.prod(step))).reshape(step)]))
    expected = np.full((len(lengths), width, *step), pad_value, kind)
    for row, array in enumerate(arrays):
        expected[row, : len(array)] = array
    expected = expected.swapaxes(0, 1) if time_major else expected

    back = ap.unpad(expected, lengths, time_major=time_major)
    assert back.to_pylist() == [array.tolist() for array in arrays]
    chunked = data.draw(stored(back.to_pylist(), back.type)) if kind != np.float16 else back
    for form in (arrays, (values, offsets), back, chunked):
        padded, found = ap.pad(form, pad_value, length=width, time_major=time_major)
        assert (padded.dtype, padded.tolist(), found.tolist()) == (kind, expected.tolist(), lengths)


def test_levels_of_nested_lists():
    documents = [[[1, 2], [3]], [[4]]]
    assert [part.tolist() for part in ap.pad(documents)] == [[[1, 2, 3], [4, 0, 0]], [3, 1]]
    assert ap.pad(pa.array(documents), level=1)[1].tolist() == [2, 1, 1]


def test_normalize_divides_values_but_not_padding():
    padded, lengths = ap.pad([[2.0, 4.0], [], [3.0]], 8, normalize=True)
    assert padded.tolist() == [[1, 2], [8, 8], [3, 8]]
    assert ap.unpad(padded, lengths, normalize=True).to_pylist() == [[0.5, 1], [], [3]]


def test_nothing_to_pad():
    assert ap.pad([])[0].shape == (0, 0)
    assert ap.pad([[], None], length=2)[0].tolist() == [[0, 0], [0, 0]]
    padded, lengths = ap.pad(pa.array([], pa.list_(pa.list_(pa.float32(), 3))), length=2)
    assert (padded.shape, padded.dtype) == ((0, 2, 3), np.float32)
    assert len(ap.unpad(padded, lengths)) == 0


BYTES = [np.array([1], np.uint8)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ap.pad([[1], [2, 3]], length=1), "at most length=1 steps, but row 1 has 2"),
        (lambda: ap.pad(BYTES, -1), "uint8 can hold, but found -1"),
        (lambda: ap.pad(BYTES, 0.5), "uint8 can hold"),
        (lambda: ap.pad([np.ones(1, np.float16)], 1e9), "float16 can hold"),
        (lambda: ap.pad([np.ones((1, 3))], [0, 0]), r"shape \(3,\), but found the shape \(2,\)"),
        (lambda: ap.pad([np.ones((1, 3)), np.ones((1, 2))]), "one type and step"),
        (lambda: ap.pad([[1]], normalize=True), "floats to normalize, but found int64"),
        (lambda: ap.pad([[1]], level=1), "level must be from 0 to 0"),
        (lambda: ap.pad(([1, 2, 3], [0, 2])), "from 0 to 3, the number of values"),
        (lambda: ap.pad([1, 2]), "found a flat array"),
        (lambda: ap.pad([["a"]]), "found string"),
        (lambda: ap.pad([[1], [2, None]]), "null step in row 1"),
        (lambda: ap.unpad([[1, 2]], [3]), "from 0 to 2 for row 0, but found 3"),
        (lambda: ap.unpad([[1, 2]], [1, 1]), r"\(2, length, ...\) .* found \(1, 2\)"),
    ],
)
def test_errors_say_what_was_expected_and_found(call, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        call()
