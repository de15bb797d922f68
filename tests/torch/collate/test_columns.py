"""Which labels each kind of row gives, and that the advice of each refusal leads to them."""

import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import need

torch = need("torch")
from arrowpack.torch import Collator, sequence_logprobs, split_sequences  # noqa: E402

IDS = [[1, 2, 3], [4, 5]]
MASKS = [[0, 0, 1], [0, 1]]
PAD = {"pad": True, "pad_values": {"input_ids": 0}}
FLAT = Collator(flatten=True)


def packs(options=(), **columns):
    return ap.pack({"input_ids": IDS, **columns}, 7, "sequential", **dict(options))


def without(columns, *names):
    return {name: columns[name] for name in columns if name not in names}


def targets(batch):
    return batch["labels"][batch["labels"] != -100].tolist()


def refused(says, call, *arguments, **options):
    with pytest.raises(ap.ArrowpackError, match=says):
        call(*arguments, **options)


@pytest.mark.parametrize("keep", [[], ["shift_labels"]])
def test_shift_labels_give_the_targets_and_padding_gives_none(keep):
    batch = Collator(flatten=True, keep=keep)(packs(PAD, shift_labels=[[-100, 9, -100], [8, -100]]))
    assert batch["labels"].tolist() == [[-100, -100, 9, -100, 8, -100, -100]]
    if keep:
        assert batch["shift_labels"].tolist() == [[-100, 9, -100, 8, -100, -100, -100]]


def test_a_loss_mask_applies_to_the_targets_of_shift_labels():
    columns = {"shift_labels": [[2, 3, -100], [5, -100]], "completion_mask": MASKS}
    batch = Collator(flatten=True, keep=["shift_labels"])(packs(**columns))
    assert batch["shift_labels"].tolist() == [[-100, 3, -100, 5, -100]]


@pytest.mark.parametrize("keep", [[], ["shift_labels"]])
def test_a_target_after_the_last_token_is_refused_until_it_is_a_token(keep):
    collator = Collator(flatten=True, keep=keep)
    refused("end each sequence", collator, packs(shift_labels=[[2, 3, 9], [5, 8]]))
    longer = {
        "input_ids": [[1, 2, 3, 9], [4, 5, 8]],
        "shift_labels": [[2, 3, 9, -100], [5, 8, -100]],
    }
    assert targets(collator(packs(**longer))) == [2, 3, 9, 5, 8]


def test_an_encoder_takes_every_label_and_no_shift_labels():
    collator = Collator(flatten=True, causal=False)
    refused("own target in 'labels'", collator, packs(shift_labels=[[2, 3, -100], [5, -100]]))
    assert targets(collator(packs(PAD, labels=IDS))) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["label_ids", "targets"])
def test_targets_of_another_name_are_refused_until_they_are_renamed(name):
    values = [[-100, -100, 9], [-100, 8]]
    refused("Rename it to 'labels'", FLAT, packs(**{name: values}))
    assert targets(FLAT(packs(labels=values))) == [9, 8]
    assert Collator(flatten=True, keep=[name])(packs(**{name: values}))[name].shape == (1, 5)
    assert targets(FLAT(packs(**{name: ["some", "text"]}))) == [2, 3, 5]


def test_a_column_of_text_that_is_called_chosen_marks_no_side():
    assert targets(FLAT(packs(chosen=["yes", ""]))) == [2, 3, 5]


@pytest.mark.parametrize("form", [dict, pa.table, lambda rows: pa.table(rows).to_pylist()])
def test_rejected_answers_are_refused_until_the_sequences_are_numbered(form):
    pairs = form(packs({"group_by": "pair"}, pair=[0, 0], chosen=[True, False]))
    refused("sequence_ids=True", FLAT, pairs)
    assert targets(FLAT(packs({"group_by": "pair"}, pair=[0, 0]))) == [2, 3, 5]
    batch = Collator(flatten=True, sequence_ids=True)(pairs)
    found = sequence_logprobs(torch.zeros(1, 5, 10), batch)
    assert found.exp().tolist() == pytest.approx([0.01, 0.1])


@pytest.mark.parametrize("mode", [{"flatten": True}, {"flatten": False}, {"packed": False}])
@pytest.mark.parametrize("form", [dict, pa.table, lambda rows: pa.table(rows).to_pylist()])
def test_rows_that_are_not_packed_give_the_batch_of_packs_of_one(mode, form):
    rows = {"input_ids": IDS, "completion_mask": MASKS, "reward": [0.5, 1.5], "name": ["abc", "de"]}
    rows["logps"] = [[0.5] * 3, [0.25] * 2]
    collator = Collator(keep=["reward", "logps", "name"], sequence_ids=True, **mode)
    found, expected = collator(form(rows)), collator(ap.pack(rows, 3, "sequential"))
    assert found.pop("name") == expected.pop("name")
    torch.testing.assert_close(found, expected, check_dtype=False)


def test_the_padding_of_a_row_that_is_not_packed_is_no_sequence():
    rows = {"input_ids": [[0, 1, 2], [4, 5, 0]], "attention_mask": [[0, 1, 1], [1, 1, 0]]}
    batch = Collator(flatten=True, sequence_ids=True)(rows)
    assert targets(batch) == [2, 5]
    assert [part.tolist() for part in split_sequences(batch["input_ids"], batch)] == [
        [1, 2],
        [4, 5],
    ]


@pytest.mark.parametrize("flatten", [True, False])
def test_the_values_of_sequences_are_views_without_their_padding(flatten):
    rows = {"input_ids": [[1, 2, 3], [4], [5, 6, 7, 8, 9]]}
    packs = ap.pack(rows, 8, "sequential", align=2, pad_values={"input_ids": 0})
    batch = Collator(flatten=flatten, sequence_ids=True)(packs)
    values = batch["input_ids"].clone()
    parts = split_sequences(values, batch)
    values.neg_()
    assert [(-part).tolist() for part in parts] == rows["input_ids"]


def test_a_mask_of_another_name_is_refused_until_it_is_renamed_or_kept():
    refused("rename it to 'loss_mask'.*keep=\\['my_mask'\\]", FLAT, packs(my_mask=MASKS))
    assert targets(FLAT(packs(loss_mask=MASKS))) == [3, 5]
    batch = Collator(flatten=True, keep=["my_mask"])(packs(my_mask=MASKS))
    assert batch["my_mask"].tolist() == [[0, 0, 1, 0, 1]]


def test_weights_in_a_loss_mask_are_refused_until_they_are_kept():
    weights = [[0.0, 0.5, 1.0], [0.0, 2.0]]
    refused("another name, and pass it on", FLAT, packs(loss_mask=weights))
    batch = Collator(flatten=True, keep=["scale"])(packs(scale=weights))
    assert batch["scale"].tolist() == [[0.0, 0.5, 1.0, 0.0, 2.0]]


def test_a_model_input_is_refused_until_it_is_kept():
    rows = packs(decoder_input_ids=IDS)
    refused("keep=\\['decoder_input_ids'\\]", FLAT, rows)
    batch = Collator(flatten=True, keep=["decoder_input_ids"])(rows)
    assert batch["decoder_input_ids"].tolist() == [[1, 2, 3, 4, 5]]


def test_a_second_stream_is_refused_until_it_is_carried():
    collator, notes = Collator(flatten=True, keep=["notes"]), [[7], [8, 9, 9, 9]]
    refused("carry=\\['notes'\\]", collator, packs({"budgets": {"notes": 9}}, notes=notes))
    assert collator(packs({"carry": ["notes"]}, notes=notes))["notes"] == notes


def test_targets_with_a_budget_are_refused_until_they_are_joined():
    refused("join each source", FLAT, packs({"budgets": {"labels": 4}}, labels=[[9], [8]]))
    joined = {
        "input_ids": [[1, 2, 3, 9], [4, 5, 8]],
        "labels": [[-100] * 3 + [9], [-100] * 2 + [8]],
    }
    assert targets(FLAT(packs(**joined))) == [9, 8]


def test_a_column_that_was_added_to_packs_is_refused_until_it_is_added_before():
    collator = Collator(flatten=True, keep=["reward"])
    refused("Add it before packing", collator, packs() | {"reward": [0.5]})
    assert collator(packs(reward=[0.5, 1.5]))["reward"].tolist() == [0.5, 1.5]


def test_padded_packs_are_refused_until_they_keep_their_columns():
    rows, collator = packs(PAD), Collator(flatten=True, sequence_ids=True)
    says = "remove_unused_columns=False"
    refused(says, FLAT, without(rows, "segment_ids", "position_ids"))
    refused(says, collator, without(rows, "segment_ids"))
    assert collator(rows)["sequence_ids"].tolist() == [[0, 0, 0, 1, 1, -1, -1]]


def test_a_width_needs_a_batch_that_is_not_flat():
    refused("flatten=False", Collator, flatten=True, seq_length=6)
    refused("Raise it", Collator(flatten=False, seq_length=4), packs())
    assert Collator(flatten=False, seq_length=6)(packs())["input_ids"].shape == (1, 6)


def test_boundaries_need_a_flat_batch():
    refused("needs flatten=True", Collator, flatten=False, flash_attention=True)
    batch = Collator(flatten=True, flash_attention=True)(packs())
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5]


def test_results_for_each_sequence_need_their_numbers():
    refused("sequence_ids=True", split_sequences, torch.ones(1, 5), FLAT(packs()))
    batch = Collator(flatten=True, sequence_ids=True)(packs())
    assert [part.tolist() for part in split_sequences(batch["input_ids"], batch)] == IDS
