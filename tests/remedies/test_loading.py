"""Errors of `PackedDataset` and `Mix`. tests/torch/test_resume*.py follow those about trainers."""

import re

import pytest

import arrowpack as ap
from tests.remedies.advice import advised, message_of, write

FIRSTS = {"a": range(20), "b": range(100, 120)}


def pack(name, destination=None, seq_length=2, columns=None, **options):
    """Twenty packs, each of which starts with an id of its own."""
    rows = {"input_ids": [[first, 1] for first in FIRSTS[name]], **(columns or {})}
    source = write(f"{name}.parquet", rows)
    ap.pack_files(source, destination or name, seq_length, overwrite=True, **options)


@pytest.fixture(autouse=True)
def _folders():
    pack("a")
    pack("b")


def firsts(dataset, start=0):
    return [int(dataset[index]["input_ids"][0]) for index in range(start, len(dataset))]


def mix(stages=((20, {"a": 1}), (20, {"b": 1})), sources=None, **options):
    return ap.Mix(sources or {"a": "a", "b": "b"}, stages, **options)


def assert_has_all_packs(dataset):
    assert sorted(firsts(dataset)) == [*FIRSTS["a"], *FIRSTS["b"]]


@pytest.mark.parametrize(
    "other",
    [{"seq_length": 3}, {"position_start": 2}, {"pad": True, "pad_values": {"input_ids": 0}}],
)
def test_folders_are_packed_with_the_same_options(other):
    pack("b", **other)
    message_of("Pack both with the same options", mix)
    pack("a", **other)
    assert_has_all_packs(mix())


def test_the_columns_to_keep_are_named():
    pack("b", columns={"id": list(range(20))})
    message = message_of("has no 'id'", mix)
    assert_has_all_packs(mix(**advised(message, "columns", ["input_ids"])))


def test_a_folder_is_named_once():
    message_of("Name it once", mix, sources={"a": ["a", "a"], "b": "b"})
    assert_has_all_packs(mix())


def test_a_source_without_packs_is_left_out():
    ap.pack_files(write("c.parquet", [[1, 2, 3]]), "c", 2, overflow="drop")
    message_of("Leave it out", mix, [(20, {"a": 1, "c": 1})], {"a": "a", "c": "c"})
    assert sorted(firsts(mix([(20, {"a": 1})], {"a": "a"}))) == [*FIRSTS["a"]]


def test_a_misspelled_source_is_corrected():
    sources = {"books": "a"}
    message = message_of("Did you mean", mix, [(20, {"boks": 1})], sources)
    meant = str(message).split("'")[-2]
    assert sorted(firsts(mix([(20, {meant: 1})], sources))) == [*FIRSTS["a"]]


def state_after(dataset, packs):
    dataset.__getitems__(range(packs))
    return dataset.state_dict()


def test_a_state_in_the_stored_order_names_its_seed():
    state = state_after(saved := ap.PackedDataset("a", seed=None), 5)
    message = message_of("stored order", ap.PackedDataset("a").load_state_dict, state)
    resumed = ap.PackedDataset("a", **advised(message, "seed"))
    resumed.load_state_dict(state)
    assert firsts(resumed, 5) == firsts(saved, 5)


@pytest.mark.parametrize(
    ("other", "says"),
    [(lambda: ap.PackedDataset("b"), "Open the same dataset"), (mix, "Open the dataset that")],
)
def test_a_state_is_loaded_into_its_own_dataset(other, says):
    state = state_after(saved := ap.PackedDataset("a"), 5)
    message_of(says, other().load_state_dict, state)
    resumed = ap.PackedDataset("a")
    resumed.load_state_dict(state)
    assert firsts(resumed, 5) == firsts(saved, 5)


def test_a_changed_mix_starts_a_new_stage_where_the_state_is():
    state = state_after(saved := mix([(20, {"a": 1})]), 7)
    message = message_of("start a new stage", mix([(20, {"b": 1})]).load_state_dict, state)
    packs = int(re.search(r"up to pack (\d+)", str(message))[1])
    resumed = mix([(packs, {"a": 1}), (20, {"b": 1})])
    resumed.load_state_dict(state)
    assert firsts(resumed)[:7] == firsts(saved)[:7]
    assert sorted(firsts(resumed, 7)) == [*FIRSTS["b"]]


def test_a_new_folder_gets_a_source_of_its_own():
    state = state_after(mix([(20, {"a": 1})]), 20)
    grown = mix([(40, {"a": 1})], {"a": ["a", "b"]})
    message_of("Give new folders a source of their own", grown.load_state_dict, state)
    resumed = mix([(20, {"a": 1}), (20, {"b": 1})])
    resumed.load_state_dict(state)
    assert_has_all_packs(resumed)


def test_the_earlier_stages_stay_in_the_list():
    state = state_after(mix([(20, {"a": 1})]), 20)
    message_of("Keep the earlier stages", mix([(5, {"b": 1})]).load_state_dict, state)
    resumed = mix([(20, {"a": 1}), (20, {"b": 1})])
    resumed.load_state_dict(state)
    assert_has_all_packs(resumed)


@pytest.mark.parametrize("option", [{"seed": 3}, {"lanes": 4}])
def test_a_state_of_another_order_names_the_option_to_restore(option):
    state = state_after(saved := mix(**option), 7)
    message = message_of("lost and repeated", mix().load_state_dict, state)
    resumed = mix(**advised(message, next(iter(option))))
    resumed.load_state_dict(state)
    assert firsts(resumed, 7) == firsts(saved, 7)


def test_a_loop_goes_on_in_the_epoch_of_its_state():
    saved = ap.PackedDataset("a")
    saved.set_epoch(2)
    state = state_after(saved, 5)
    resumed = ap.PackedDataset("a")
    resumed.set_epoch(0)
    message = message_of("Start the loop with set_epoch", resumed.load_state_dict, state)
    resumed.set_epoch(int(re.search(r"set_epoch\((\d+)\)", str(message))[1]))
    resumed.load_state_dict(state)
    assert firsts(resumed, 5) == firsts(saved, 5)
