"""The rows that are packed are those that the user sees, in whole groups."""

from functools import partial

import pytest
from datasets import Dataset, DatasetDict

import arrowpack as ap
from tests.helpers import need
from tests.storage.test_release_2 import TOKENIZER

GROUPS = {"input_ids": [[n] for n in range(9)], "group": [n // 3 for n in range(9)]}


def add_eos(batch):
    return {"input_ids": [[*ids, 0] for ids in batch["input_ids"]]}


def applied(dataset, transform):
    """As the error advises."""
    return dataset.with_format(None).map(
        transform, batched=True, remove_columns=dataset.column_names
    )


@pytest.mark.parametrize("wrap", [lambda split: split, lambda split: DatasetDict(train=split)])
def test_pack_dataset_refuses_a_transform_until_it_is_applied(wrap):
    dataset = Dataset.from_dict({"input_ids": [[1, 2], [3]]}).with_transform(add_eos)
    with pytest.raises(ValueError, match=r"has a transform.*with_format\(None\)\.map"):
        ap.pack_dataset(wrap(dataset), 8)
    assert ap.pack_dataset(applied(dataset, add_eos), 8)[:]["input_ids"] == [[1, 2, 0, 3, 0]]


def test_tokenize_refuses_a_transform_until_it_is_applied():
    def shout(batch):
        return {"text": [text.upper() for text in batch["text"]]}

    need("transformers")
    dataset = Dataset.from_dict({"text": ["hi"]}).with_transform(shout)
    with pytest.raises(ValueError, match="has a transform"):
        ap.tokenize(dataset, TOKENIZER)
    expected = ap.tokenize({"text": ["HI"]}, TOKENIZER)
    assert ap.tokenize(applied(dataset, shout), TOKENIZER)[:] == expected


def test_tokenize_reads_no_column_that_the_format_hides():
    need("transformers")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    dataset = Dataset.from_dict({"text": ["hi"], "messages": [chat]})
    found = ap.tokenize(dataset.with_format(columns=["text"]), TOKENIZER)
    assert found[:] == ap.tokenize({"text": ["hi"]}, TOKENIZER)


@pytest.mark.parametrize("is_iterable", [False, True])
@pytest.mark.parametrize("form", [None, "arrow", "numpy", "pandas"])
def test_map_refuses_groups_and_pack_dataset_keeps_them_whole(form, is_iterable):
    dataset = Dataset.from_dict(GROUPS)
    dataset = dataset.to_iterable_dataset() if is_iterable else dataset
    pack = partial(ap.pack, seq_length=4, group_by="group")
    for function in (pack, lambda batch: pack(batch)):
        with pytest.raises(ValueError, match=r"cut groups apart.*pack_dataset.*group_by='group'"):
            list(dataset.with_format(form).map(function, batched=True, batch_size=4))
    packs = ap.pack_dataset(dataset, 4, group_by="group")
    assert sorted(pack["group"] for pack in packs) == [[0, 0, 0], [1, 1, 1], [2, 2, 2]]


def test_map_refuses_row_numbers_and_pack_dataset_gives_the_true_ones():
    dataset = Dataset.from_dict({"input_ids": [[row] for row in range(1500)]})
    options = {"seq_length": 4, "row_index": "row"}
    with pytest.raises(ValueError, match=r"start again.*pack_dataset.*row_index='row'"):
        dataset.map(ap.pack, batched=True, fn_kwargs=options)
    packs = ap.pack_dataset(dataset, **options)[:]
    assert packs["row"] == packs["input_ids"]


def test_a_generator_of_a_dataset_may_pack_groups(tmp_path):
    pack = partial(ap.pack, GROUPS, 4, group_by="group")

    def packs():
        yield from ({"group": keys} for keys in pack()["group"])

    assert len(Dataset.from_generator(packs, cache_dir=tmp_path)) == 3


def test_map_packs_the_pairs_of_tokenize_unless_it_cuts_one():
    sides = {"input_ids": [[1], [2], [3], [4]], "pair": [0, 0, 1, 1], "chosen": [True, False] * 2}
    packed = partial(
        Dataset.from_dict(sides).map,
        ap.pack,
        batched=True,
        fn_kwargs={"seq_length": 3, "group_by": "pair"},
    )
    assert packed(batch_size=2)[:]["input_ids"] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="only one side of a pair"):
        packed(batch_size=3)


def test_the_remove_columns_of_map_comes_too_late():
    dataset = Dataset.from_dict({"input_ids": [[1, 2]], "messages": [[{"role": "user"}]]})
    options = {"batched": True, "fn_kwargs": {"seq_length": 4}}
    with pytest.raises(ValueError, match=r"before map, with dataset.remove_columns\('messages'\)"):
        dataset.map(ap.pack, remove_columns=["messages"], **options)
    assert dataset.remove_columns("messages").map(ap.pack, **options)[0]["input_ids"] == [1, 2]
