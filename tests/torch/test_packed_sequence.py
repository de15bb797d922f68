import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.testing import random_packed_sequence, random_sequences
from tests.helpers import need

torch = need("torch")
rnn = torch.nn.utils.rnn
from arrowpack.torch import from_packed_sequence, to_packed_sequence  # noqa: E402


@given(st.integers(1, 8), st.integers(1, 6), st.integers(1, 3), st.integers(0, 99))
def test_it_equals_torchs_own_in_effect(batch_size, max_length, width, seed):
    sequences = random_sequences(batch_size, max_length, width, seed=seed)
    tensors = [torch.tensor(steps) for steps in sequences.to_pylist()]
    theirs, lstm = rnn.pack_sequence(tensors, enforce_sorted=False), torch.nn.LSTM(width, 2)
    assert from_packed_sequence(theirs).equals(sequences)
    assert (
        ap.lengths_from_batch_sizes(theirs.batch_sizes).tolist() == sorted(map(len, tensors))[::-1]
    )
    for ours in (to_packed_sequence(sequences), to_packed_sequence(tensors)):
        assert from_packed_sequence(ours).equals(sequences)
        (steps, state), (their_steps, their_state) = lstm(ours), lstm(theirs)
        torch.testing.assert_close(state, their_state)
        torch.testing.assert_close(*map(rnn.pad_packed_sequence, (steps, their_steps)))


def test_tensors_keep_their_gradients():
    steps = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    (to_packed_sequence([steps[:1], steps[1:]]).data * torch.tensor([1, 2, 3])).sum().backward()
    assert steps.grad.tolist() == [2, 1, 3]


def test_random_data_is_seeded_and_sorted_on_request():
    packed = random_packed_sequence(500, 4, 2, sorted=True, seed=1)
    assert packed.sorted_indices is packed.unsorted_indices is None
    assert from_packed_sequence(packed).equals(random_sequences(500, 4, 2, sorted=True, seed=1))
    assert set(ap.lengths_from_batch_sizes(packed.batch_sizes)) == {1, 2, 3, 4}
    assert packed.data.std() == pytest.approx(1, abs=0.1)
    assert not random_sequences(5, 4, 2, seed=1).equals(random_sequences(5, 4, 2, seed=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_packed_sequence([[1], []]), "row 1, but it is empty"),
        (lambda: to_packed_sequence([]), "batch is empty"),
        (lambda: ap.lengths_from_batch_sizes([1, 2]), "never increase"),
        (
            lambda: from_packed_sequence(rnn.PackedSequence(torch.ones(2), torch.tensor([3]))),
            "3 steps",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        call()
