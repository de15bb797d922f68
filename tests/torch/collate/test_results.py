import numpy as np
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import need

torch = need("torch")
from arrowpack.torch import Collator, sequence_logprobs, split_sequences  # noqa: E402

LENGTHS = [3, 1, 0, 6, 2, 5]
ROWS = {
    "input_ids": [[(7 * row + at) % 11 for at in range(n)] for row, n in enumerate(LENGTHS)],
    "completion_mask": [[int(at != 1) for at in range(n)] for n in LENGTHS],
    "logps": [[row + at / 8 for at in range(n)] for row, n in enumerate(LENGTHS)],
    "advantage": [row / 2 for row in range(6)],
    "name": list("abcdef"),
}
MODES = [
    {"flatten": True},
    {"flash_attention": True, "seq_idx": True},
    {"flatten": False},
    {"flatten": False, "mask": False, "seq_length": 11},
    {"packed": False},
]


@pytest.mark.parametrize("form", [dict, pa.table, lambda packed: pa.table(packed).to_pylist()])
@pytest.mark.parametrize("padding", [{}, {"pad": True}, {"align": 4}, {"pad": True, "align": 2}])
@pytest.mark.parametrize("mode", MODES)
def test_each_sequence_gets_its_own_values_back(mode, padding, form):
    packed = form(ap.pack(ROWS, 9, row_index="row", pad_values={"input_ids": 5}, **padding))
    batch = Collator(keep=["logps", "advantage", "name", "row"], sequence_ids=True, **mode)(packed)
    rows = batch["row"].tolist()
    assert sorted(rows) == [0, 1, 3, 4, 5]
    assert (batch["advantage"].tolist(), batch["name"]) == tuple(
        [ROWS[name][row] for row in rows] for name in ("advantage", "name")
    )
    for name in ("input_ids", "logps"):
        found = [one.tolist() for one in split_sequences(batch[name], batch)]
        assert found == [ROWS[name][row] for row in rows]
    assert not batch["logps"][batch["sequence_ids"] == -1].any()

    bigrams = torch.randn(11, 11, generator=torch.manual_seed(0)).log_softmax(-1).requires_grad_()
    found = sequence_logprobs(bigrams[batch["input_ids"]], batch)
    expected = [
        sum(bigrams[ids[at - 1], ids[at]].item() for at in range(2, len(ids)))
        for ids in (ROWS["input_ids"][row] for row in rows)
    ]
    assert found.tolist() == pytest.approx(expected, abs=1e-5)
    assert found.requires_grad


def test_vectors_are_kept_per_token_and_per_sequence():
    columns = {
        "input_ids": [[1, 2], [3]],
        "states": [np.ones((2, 4)), np.zeros((1, 4))],
        "pixel_values": np.ones((2, 3, 5)),
    }
    packed = ap.pack(columns, 2, carry=["pixel_values"])
    batch = Collator(keep=["states", "pixel_values"], flatten=False)(packed)
    assert (batch["states"].shape, batch["pixel_values"].shape) == ((2, 2, 4), (2, 3, 5))


def test_what_cannot_be_matched_with_sequences_is_refused():
    packed = ap.pack(ROWS, 9, pad=True, pad_values={"input_ids": 0})
    pruned = {name: packed[name] for name in ("input_ids", "position_ids")}
    batch = Collator(flatten=True, sequence_ids=True)(packed)
    for call, message in [
        (lambda: Collator(flatten=True, sequence_ids=True)(pruned), "remove_unused_columns=False"),
        (lambda: Collator(flatten=True, keep=["reward"])(packed), "no column 'reward'"),
        (
            lambda: Collator(flatten=True, keep=["x"])({**packed, "x": [[]] * len(packed["name"])}),
            "neither",
        ),
        (lambda: Collator(flatten=True, keep=["input_ids"])(packed), "makes itself"),
        (lambda: split_sequences(torch.ones(2, 2), batch), "shape starts with"),
        (
            lambda: sequence_logprobs(torch.ones(1, 18, 2), Collator(flatten=True)(packed)),
            "sequence_ids=True",
        ),
    ]:
        with pytest.raises(ap.ArrowpackError, match=message):
            call()
