import numpy as np
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.remedies.advice import A, message_of

FULL = np.array([1, 255, 2], np.uint8)
VECTORS = [[[1, 2], [3, 4]], [[5, 6]]]
FIXED = pa.array(VECTORS, pa.list_(pa.list_(pa.int64(), 2)))
PADDED_VECTORS = [[[1, 2], [3, 4]], [[5, 6], [8, 9]]]
PADDED = [[1, 2, 3], [4, 5, 0]]


def padded(sequences, *args, **options):
    return ap.pad(sequences, *args, **options)[0].tolist()


def split(*args):
    return ap.split_marked(*args).to_pylist()


def marked(*args, **options):
    return ap.pack_marked(*args, **options)[0].tolist()


def encoded(symbols, text, **options):
    return ap.Vocabulary(symbols, **options).encode([text]).to_pylist()


def given(*args, **options):
    return args, options


# The function, wrong arguments, what the error says, the arguments that follow it, and the result.
REMEDIES = [
    (
        split,
        given([5, 1, 6, 1], 1, 1),
        "pass start=None",
        given([5, 1, 6, 1], None, 1),
        [[5, 1], [6, 1]],
    ),
    (
        marked,
        given(FULL, 4, 1, 2),
        "Pass pad_value",
        given(FULL, 4, 1, 2, pad_value=0),
        [[1, 255, 2, 0]],
    ),
    (padded, given(A, length=2), "has 3. Raise length", given(A, length=3), PADDED),
    (padded, given(A, length=2), "or leave it out", given(A), PADDED),
    (padded, given(tuple(A)), "pass a list, not a tuple", given(A), PADDED),
    (padded, given([[1, None]]), "fill them first", given([[1, 7]]), [[1, 7]]),
    (padded, given(VECTORS, [8, 9]), "fixed_size_list hold", given(FIXED, [8, 9]), PADDED_VECTORS),
    (
        padded,
        given(VECTORS, [8, 9]),
        "Only arrays",
        given([*map(np.array, VECTORS)], [8, 9]),
        PADDED_VECTORS,
    ),
    (
        encoded,
        given("a", "ab"),
        "'b' in row 0 isn't in the vocabulary. Add",
        given("ab", "ab"),
        [[1, 3, 4, 2]],
    ),
    (encoded, given("_a", "a", pad="_"), "Leave it out", given("a", "a", pad="_"), [[1, 3, 2]]),
    (
        encoded,
        given(["<eos>"], ["<eos>"]),
        "or eos=",
        given(["<eos>"], ["<eos>"], eos="$"),
        [[1, 3, 2]],
    ),
]


@pytest.mark.parametrize(("function", "wrong", "says", "right", "result"), REMEDIES)
def test_the_advice_gives_the_layout(function, wrong, says, right, result):
    message_of(says, function, *wrong[0], **wrong[1])
    assert function(*right[0], **right[1]) == result
