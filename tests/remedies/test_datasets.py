"""Errors about the datasets library."""

from functools import partial

import datasets
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.remedies.advice import A, B, advised, message_of, pieces

PACK = partial(ap.pack, seq_length=4)


def dataset(**columns):
    return datasets.Dataset.from_dict({"input_ids": A + B, **columns})


def table(rows):
    return pa.Table.from_pylist(list(rows))


def mapped(rows, **options):
    return table(rows.map(PACK, **options))


@pytest.mark.parametrize("rows", [dataset(), dataset().to_iterable_dataset(), dataset(id=range(4))])
def test_map_is_batched(rows):
    message_of("batched=True", mapped, rows)
    assert pieces(mapped(rows, batched=True)) == A + B


@pytest.mark.parametrize(
    ("says", "remedy"),
    [
        ("its map method with batched=True", partial(mapped, batched=True)),
        ("use arrowpack.pack_dataset", lambda rows: table(ap.pack_dataset(rows, 4))),
        ("dataset.with_format('arrow')[:]", lambda rows: PACK(rows.with_format("arrow")[:])),
    ],
)
def test_a_dataset_is_not_given_to_pack(says, remedy):
    message_of(says, PACK, dataset())
    assert pieces(remedy(dataset())) == A + B


@pytest.mark.parametrize("rows", [pa.table({"input_ids": A}), {"input_ids": A}])
def test_a_table_is_not_given_to_pack_dataset(rows):
    message_of("use arrowpack.pack", ap.pack_dataset, rows, 4)
    assert pieces(PACK(rows)) == A


def test_a_column_is_removed_before_map():
    rows = dataset(messages=[[{"role": "user"}]] * 4)
    options = {"batched": True, "remove_columns": ["messages"]}
    message_of("dataset.remove_columns('messages')", mapped, rows, **options)
    assert pieces(mapped(rows.remove_columns("messages"), batched=True)) == A + B


def test_row_numbers_come_from_pack_dataset():
    pack = partial(ap.pack, seq_length=8, row_index="row")
    message_of("pack_dataset", dataset().map, pack, batched=True, batch_size=2)
    packs = pa.concat_tables(map(pack, table(dataset()).to_batches(2)))
    message_of("pack_dataset does, or unpack without row_index", ap.unpack, packs, row_index="row")
    assert pieces(packs) == A + B
    whole = table(ap.pack_dataset(dataset(), 4, row_index="row"))
    assert ap.unpack(whole, row_index="row")["input_ids"].to_pylist() == A + B


@pytest.mark.parametrize("name", ["keep_in_memory", "cache_file_name"])
def test_packs_are_kept_in_one_place(name):
    both = {"keep_in_memory": True, "cache_file_name": "cache.arrow"}
    message_of("but not both", ap.pack_dataset, dataset(), 4, map_kwargs=both)
    assert pieces(table(ap.pack_dataset(dataset(), 4, map_kwargs={name: both[name]}))) == A + B


def test_splits_get_a_cache_file_each():
    splits = datasets.DatasetDict(train=dataset())
    one = {"cache_file_name": "cache.arrow"}
    message = message_of("Did you mean", ap.pack_dataset, splits, 4, map_kwargs=one)
    each = {str(message).split("'")[-2]: {"train": "cache.arrow"}}
    assert pieces(table(ap.pack_dataset(splits, 4, map_kwargs=each)["train"])) == A + B


@pytest.mark.parametrize("seed", [None, 5])
def test_a_state_names_its_seed(seed):
    def packs(**options):
        return ap.pack_dataset(dataset().to_iterable_dataset(), 3, **options)

    def resumed(**options):
        again = packs(**options)
        again.load_state_dict(state)
        return list(again)

    saved = packs(seed=seed)
    first = next(iter(saved))
    state = saved.state_dict()
    message = message_of("another seed", resumed, seed=1)
    assert [first, *resumed(**advised(message, "seed"))] == list(packs(seed=seed))


def test_groups_are_packed_by_pack_dataset():
    rows = dataset(chat=[0, 0, 1, 1])
    pack = partial(ap.pack, seq_length=5, group_by="chat")
    message = message_of("instead of map", rows.map, pack, batched=True)
    packs = table(ap.pack_dataset(rows, 5, **advised(message, "group_by")))
    assert sorted(packs["chat"].to_pylist()) == [[0, 0], [1, 1]]


def with_end(batch):
    return {"input_ids": [[*ids, 9] for ids in batch["input_ids"]]}


def test_a_transform_is_applied_first_or_set_afterwards():
    rows = dataset().with_transform(with_end)
    message_of("dataset.with_format(None).map(transform", ap.pack_dataset, rows, 4)
    applied = rows.with_format(None).map(with_end, batched=True, remove_columns=rows.column_names)
    assert pieces(table(ap.pack_dataset(applied, 4))) == [row["input_ids"] for row in rows]
    assert pieces(table(ap.pack_dataset(rows.with_format(None), 4))) == A + B
