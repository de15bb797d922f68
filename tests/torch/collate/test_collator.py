import copy

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import need

torch = need("torch")
from arrowpack.torch import Collator  # noqa: E402

PAD = {"pad": True, "pad_values": {"input_ids": 2}}


def packs(columns, seq_length=8, without=(), **options):
    packed = ap.pack(columns, seq_length, "sequential", **options)
    names = [name for name in packed if name not in without]
    return [dict(zip(names, row, strict=True)) for row in zip(*map(packed.get, names), strict=True)]


def test_names_and_types_are_those_of_transformers():
    sequences = [[1, 2], [3, 4, 5], [6]]
    flattening = need("transformers").DataCollatorWithFlattening
    theirs = flattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
        [{"input_ids": ids} for ids in sequences]
    )
    ours = Collator(flash_attention=True, seq_idx=True)(packs({"input_ids": sequences}, 5))
    assert ours.pop("use_cache") is False
    torch.testing.assert_close(ours, theirs)  # which compares keys and types too
    assert type(ours["max_length_q"]) is int
    assert ours["cu_seq_lens_q"].tolist() == [0, 2, 5, 6]


def test_padding_is_one_segment_that_cu_seq_lens_covers():
    batch = Collator(flash_attention=True)(packs({"input_ids": [[5, 2, 6]]}, **PAD))
    assert batch["cu_seq_lens_k"].tolist() == [0, 3, 8]
    assert batch["labels"].tolist() == [[-100, 2, 6, *[-100] * 5]]


def test_token_types_stay_with_their_tokens():
    columns = {"input_ids": [[5, 6, 7], [8, 9]], "token_type_ids": [[0, 1, 1], [0, 1]]}
    batch = Collator(flatten=True)(packs(columns, **PAD))
    assert batch["token_type_ids"].tolist() == [[0, 1, 1, 0, 1, 0, 0, 0]]


def test_no_attention_mask_turns_isolation_off():
    batch = Collator(flatten=True)(
        packs({"input_ids": [[1, 2], [3, 4]], "attention_mask": [[1, 1], [1, 1]]})
    )
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1]]
    assert "attention_mask" not in batch


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_each_first_label_is_masked_once_and_rows_are_untouched(form):
    ids = [[1, 2, 3], [4, 5, 6]]
    rows = [
        {k: form(v) for k, v in row.items()} for row in packs({"input_ids": ids, "labels": ids})
    ]
    before = copy.deepcopy(rows)
    assert Collator(flatten=True)(rows)["labels"].tolist() == [[-100, 2, 3, -100, 5, 6]]
    np.testing.assert_equal(
        *({k: np.asarray(v) for k, v in one[0].items()} for one in (rows, before))
    )


def test_loss_masks_all_apply():
    columns = {
        "input_ids": [[1, 2, 3, 4]],
        "completion_mask": [[0, 0, 1, 1]],
        "assistant_masks": [[True, True, True, False]],
    }
    assert Collator(flatten=True)(packs(columns))["labels"].tolist() == [[-100, -100, 3, -100]]


@pytest.mark.parametrize("position_start", [0, 1, 2])
@pytest.mark.parametrize(
    "without",
    [
        ["seq_lengths", "segment_ids"],
        ["seq_lengths"],
        ["segment_ids"],
        ["position_ids"],
        ["seq_lengths", "position_ids"],
    ],
)
def test_any_one_kind_of_boundary_is_enough(without, position_start):
    columns, options = (
        {"input_ids": [[1, 2, 3], [4], [5, 6]]},
        {"align": 2, "position_start": position_start, **PAD},
    )
    pruned = Collator(flatten=True)(packs(columns, 12, without, **options))
    assert pruned["labels"].tolist() == [[-100, 2, 3, -100, -100, -100, -100, 6, *[-100] * 4]]
    assert (pruned["position_ids"][0].diff()[[2, 3, 4, 5, 7]] != 1).all()


def test_an_unflattened_batch_has_a_block_diagonal_mask():
    rows = packs({"input_ids": [[1], [2, 3], [4]]}, 3)
    batch = Collator(flatten=False, pad_token_id=9)(rows)
    assert batch["input_ids"].tolist() == [[1, 2, 3], [4, 9, 9]]
    assert (batch["attention_mask"][0, 0] == 0).int().tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 1]]
    both_ways = Collator(flatten=False, causal=False, seq_length=4)(rows)["attention_mask"]
    assert (both_ways[0, 0] == 0).int().tolist()[1] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}], "a row of its own"),
        ([{"input_ids": [1, 2, 0], "seq_lengths": [2]}], "remove_unused_columns=False"),
        ([{"input_ids": [1], "seq_lengths": [2], "position_ids": [0]}], "max_length=None"),
        ([{"input_ids": [1, 2], "seq_lengths": [2], "labels": [1]}], "'labels' of a row"),
        ([{"input_ids": [1.5], "seq_lengths": [1]}], "must hold integers"),
        ([], "one or more rows"),
        ([{"input_ids": [1], "seq_lengths": [1], "pixel_values": [[0.5]]}], "'pixel_values'"),
        ([{"input_ids": [1], "seq_lengths": [1], "position_ids": [[0, 0, 0]]}], "one per token"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(rows, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        Collator(flatten=True)(rows)


@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_a_version_that_ignores_positions_is_refused(monkeypatch, name):
    need("transformers")
    monkeypatch.setattr("arrowpack.torch.collate.batching.guards._ISOLATES_FROM", {name: "999"})
    with pytest.raises(ap.ArrowpackError, match=f"With {name} .* attend to each other"):
        Collator(flatten=True)
    Collator(flatten=False)
    Collator(flash_attention=True)


@pytest.mark.parametrize("settings", [{}, {"sequence_ids": True}, {"pad_token_id": 3}])
def test_a_collator_does_not_guess_its_form(settings):
    with pytest.raises(ap.ArrowpackError, match=r"needs a form.*for_model"):
        Collator(**settings)
