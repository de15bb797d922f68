"""`share_prefixes=True`: the stored form, the options, and the way back."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.generators import LISTS, VALUES, stored
from tests.trees import chats, sequences_in, tree_rows

S, Q, R = 1, 2, 3
EXAMPLE = {
    "input_ids": [[S, S, Q, 10, 11], [S, S, Q, 12, 13], [S, S, R, 14]],
    "completion_mask": [[0, 0, 0, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0, 1]],
}
OVERFLOWS = ["truncate", "truncate_left", "drop", "split"]


def trees(rows, seq_length, **options):
    """The packs, and their report."""
    reports = []
    packs = ap.pack(rows, seq_length, share_prefixes=True, on_report=reports.append, **options)
    return packs, reports[0]


def test_the_stored_form():
    packs, report = trees(EXAMPLE, 10)
    assert packs == {
        "tree_input_ids": [[S, S, Q, 10, 11, Q, 12, 13, R, 14]],
        "completion_mask": [[0, 0, 0, 1, 1, 0, 1, 1, 0, 1]],
        "seq_lengths": [[5, 3, 2]],
        "prefix_lengths": [[0, 2, 2]],
        "position_ids": [[0, 1, 2, 3, 4, 2, 3, 4, 2, 3]],
    }
    assert (report.tokens_out, report.tokens_shared, report.efficiency) == (14, 4, 1.0)


@given(tree_rows(), st.integers(0, 12), st.data())
def test_packs_hold_each_sequence_and_each_target_once(rows, spare, data):
    seq_length = max(map(len, rows["input_ids"])) + spare
    options = {
        "max_sequences": data.draw(st.none() | st.integers(1, 4)),
        "seed": data.draw(st.none() | st.integers(0, 9)),
        "position_start": data.draw(st.integers(0, 2)),
    }
    packs, report = trees(pa.table(rows), seq_length, row_index="row", **options)
    found = {}
    for pack in packs.drop_columns("group").to_pylist():
        numbers = pack.pop("row")
        assert len(pack["tree_input_ids"]) <= seq_length
        assert len(numbers) <= (options["max_sequences"] or seq_length)
        found |= zip(numbers, sequences_in(pack), strict=True)
        firsts = np.cumsum([0, *pack["seq_lengths"][:-1]])
        for first, shared in zip(firsts, pack["prefix_lengths"], strict=True):
            assert not (shared and pack["completion_mask"][first])
    start = options["position_start"]
    assert [found[row] for row in range(len(found))] == [
        {
            "tree_input_ids": ids,
            "completion_mask": mask,
            "position_ids": list(range(start, start + len(ids))),
        }
        for ids, mask in zip(rows["input_ids"], rows["completion_mask"], strict=True)
    ]
    assert report.tokens_shared == sum(map(sum, packs["prefix_lengths"].to_pylist()))
    assert report.lower_bound <= len(packs) <= len(ap.pack(pa.table(rows), seq_length, **options))


@given(tree_rows(), st.integers(1, 14), st.sampled_from(OVERFLOWS), st.booleans(), st.data())
def test_long_rows_are_cut_as_in_other_packs(rows, seq_length, overflow, pad, data):
    options = {"overflow": overflow, "row_index": "row", "pad": pad, "pad_values": {"input_ids": 0}}
    options["seed"] = data.draw(st.none() | st.integers(0, 9))
    table = pa.table(rows)
    packs, report = trees(table, seq_length, **options)
    plain = ap.pack(table, seq_length, **options)
    assert ap.unpack(packs, row_index="row") == ap.unpack(plain, row_index="row")
    assert report.lower_bound <= len(packs) <= len(plain)
    widths = {len(pack) for pack in packs["tree_input_ids"].to_pylist()}
    assert widths <= ({seq_length} if pad else set(range(seq_length + 1)))


@pytest.mark.filterwarnings("ignore:Truncation left the two sides")
@given(tree_rows(), st.integers(14, 24), st.sampled_from(OVERFLOWS[:3]), st.data())
def test_groups_stay_together_and_in_order(rows, seq_length, overflow, data):
    options = {"group_by": "group", "overflow": overflow, "row_index": "row"}
    options["seed"] = data.draw(st.none() | st.integers(0, 9))
    table, report = trees(pa.table(rows), seq_length, **options)
    packs = table.to_pydict()
    assert max(map(len, packs["tree_input_ids"]), default=0) <= seq_length
    for pack in packs["row"]:
        for at, row in enumerate(pack):
            if row and rows["group"][row] == rows["group"][row - 1]:
                assert at > 0
                assert pack[at - 1] == row - 1
    back = ap.unpack(table, row_index="row", keep_index=True).to_pydict()
    for ids, row in zip(back["input_ids"], back["row"], strict=True):
        whole = rows["input_ids"][row]
        assert ids == (whole[-len(ids) :] if overflow == "truncate_left" else whole[: len(ids)])
    plain = []
    ap.pack(rows, seq_length, on_report=plain.append, **options)
    assert report.tokens_out >= plain[0].tokens_out
    assert report.lower_bound <= report.packs
    assert plain[0].tokens_dropped or report.packs <= plain[0].packs


@given(tree_rows(max_rows=30), st.sampled_from([None, "group"]), st.permutations([1, 2, 3]))
def test_the_plan_does_not_depend_on_how_the_rows_sort(rows, group_by, new_ids):
    renamed = rows | {"input_ids": [[new_ids[n - 1] for n in ids] for ids in rows["input_ids"]]}
    options = {"group_by": group_by, "overflow": "drop", "row_index": "row"}
    assert trees(rows, 20, **options)[0]["row"] == trees(renamed, 20, **options)[0]["row"]


def test_a_group_needs_room_only_for_what_it_stores():
    rows = EXAMPLE | {"group": [0, 0, 0]}
    packs, _ = trees(rows, 10, group_by="group", overflow="error")
    assert packs["seq_lengths"] == [[5, 3, 2]]
    packs, _ = trees(rows, 9, group_by="group", overflow="truncate")
    assert packs["seq_lengths"] == [[5, 2, 2]]
    with pytest.raises(ap.ArrowpackError, match="3 sequences and 10 tokens"):
        trees(rows, 9, group_by="group", overflow="error")


@given(tree_rows(), st.sampled_from(VALUES), st.sampled_from(LISTS), st.booleans(), st.data())
def test_other_token_columns_are_shared_only_where_equal(rows, values, listed, with_nulls, data):
    kind, make = values
    numbers = [
        [n + data.draw(st.sampled_from([0] * 7 + [1])) for n in r] for r in rows["input_ids"]
    ]
    other = [[None if with_nulls and n == 2 else make(n) for n in row] for row in numbers]
    mask_type = data.draw(st.sampled_from([pa.bool_(), pa.int8(), pa.float32()]))
    masks = pa.array(rows["completion_mask"]).cast(pa.list_(mask_type))
    columns = {
        "input_ids": (rows["input_ids"], pa.list_(pa.int32())),
        "completion_mask": (masks.to_pylist(), masks.type),
        "other": (other, listed(kind)),
    }
    whole = pa.table({name: pa.array(*column) for name, column in columns.items()})
    chunked = pa.table({name: data.draw(stored(*column)) for name, column in columns.items()})
    packs, _ = trees(chunked, 16, row_index="row")
    assert ap.unpack(packs, row_index="row").to_pydict() == whole.to_pydict()
    assert packs.to_pydict() == trees(whole, 16, row_index="row")[0].to_pydict()


def with_labels(name, shift=0):
    rows = zip(EXAMPLE["input_ids"], EXAMPLE["completion_mask"], strict=True)
    labels = [np.where(mask, ids, -100).tolist()[shift:] + [-100] * shift for ids, mask in rows]
    return {"input_ids": EXAMPLE["input_ids"], name: labels}


@pytest.mark.parametrize(
    ("rows", "shared"),
    [
        (with_labels("labels"), [0, 2, 2]),
        (with_labels("shift_labels", 1), [0, 1, 1]),
        (EXAMPLE | with_labels("labels"), [0, 2, 2]),
        (EXAMPLE | {"labels": EXAMPLE["input_ids"]}, [0, 0, 0]),
        ({"input_ids": EXAMPLE["input_ids"]}, [0, 0, 0]),
        (EXAMPLE | {"weights": [[0.5] * 5, [0.5, 1, 1, 1, 1], [0.5] * 4]}, [0, 2, 1]),
    ],
    ids=["labels", "shift_labels", "two masks", "labels on", "no mask", "other values"],
)
def test_what_each_kind_of_column_lets_rows_share(rows, shared):
    packs, _ = trees(rows, 16, row_index="row")
    assert sorted(packs["prefix_lengths"][0]) == sorted(shared)
    assert ap.unpack(packs, row_index="row") == rows


def test_a_row_that_goes_on_from_an_answer_shares_that_answer():
    rows = {"input_ids": [[1, 2, 3, 4, 5, 6], [1, 2, 3]], "loss_mask": [[0] * 5 + [1], [0, 1, 1]]}
    assert trees(rows, 6)[0]["prefix_lengths"] == [[0, 3]]


def test_padded_rows_share_their_real_tokens():
    rows = {
        "input_ids": [[0, S, Q, 7], [S, Q, 8, 9]],
        "attention_mask": [[0, 1, 1, 1], [1] * 4],
        "completion_mask": [[0, 0, 0, 1], [0, 0, 1, 1]],
    }
    assert trees(rows, 8)[0]["tree_input_ids"] == [[S, Q, 8, 9, Q, 7]]


def test_the_order_of_the_rows_does_not_matter():
    table = pa.table(chats(60))
    shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
    (_, ordered), (_, mixed) = trees(table, 128), trees(shuffled, 128)
    assert mixed.packs == ordered.packs <= ordered.lower_bound + 1
    assert 2 * mixed.packs < len(ap.pack(table, 128))


@pytest.mark.usefixtures("small_blocks")
def test_every_entry_point_gives_the_same_packs():
    table = pa.table(chats(40))
    options = {"seq_length": 96, "share_prefixes": True, "seed": 3, "row_index": "row"}
    expected = ap.pack(table, **options)
    assert ap.packed_schema(table.schema, **options) == expected.schema
    assert pa.Table.from_batches(ap.pack_stream(table.to_batches(7), **options)) == expected
    dataset = datasets.Dataset(table)
    for packs in (
        ap.pack_dataset(dataset, **options),
        ap.pack_dataset(dataset.to_iterable_dataset(), **options),
    ):
        assert list(packs) == expected.to_pylist()
    mapped = dataset.map(ap.pack, batched=True, fn_kwargs=options | {"row_index": None})
    assert list(mapped) == expected.drop_columns("row").to_pylist()
    assert (
        ap.pack_dataset(dataset, **options).features["tree_input_ids"]
        == dataset.features["input_ids"]
    )


@pytest.mark.parametrize("form", [None, "numpy", "pandas", "arrow"])
@pytest.mark.parametrize("is_iterable", [False, True])
def test_map_makes_trees_in_any_format(form, is_iterable):
    dataset = datasets.Dataset.from_dict(EXAMPLE)
    dataset = (dataset.to_iterable_dataset() if is_iterable else dataset).with_format(form)
    options = {"seq_length": 10, "share_prefixes": True}
    packs = dataset.map(ap.pack, batched=True, fn_kwargs=options, remove_columns="input_ids")
    [pack] = packs.with_format(None)
    assert {name: [list(values)] for name, values in pack.items()} == trees(EXAMPLE, 10)[0]


def test_the_old_ids_beside_the_trees_are_refused():
    """Without `remove_columns`, map keeps them if each row of a dict happens to fill a pack."""
    with pytest.raises(ap.ArrowpackError, match="Remove 'input_ids'"):
        ap.unpack(EXAMPLE | trees(EXAMPLE, 5)[0])


@pytest.mark.parametrize("group_by", [None, "chat"])
def test_windows_and_batches_lose_nothing(group_by):
    table = pa.table(chats(80))
    options = {"share_prefixes": True, "row_index": "row", "group_by": group_by}
    reports = []
    stream = pa.Table.from_batches(
        ap.pack_stream(table, 96, window=500, on_report=reports.append, **options)
    )
    by_batch = ap.pack_dataset(
        datasets.Dataset(table), 96, "bfd", {"batch_size": 50}, on_report=reports.append, **options
    )
    for packs, report in zip((stream, by_batch.data.table), reports, strict=True):
        assert ap.unpack(packs, row_index="row").to_pydict() == table.to_pydict()
        assert report.tokens_shared == sum(map(sum, packs["prefix_lengths"].to_pylist())) > 0
    assert len(stream) <= trees(table, 96, group_by=group_by)[1].packs + 2


@pytest.mark.parametrize("rows", [[], [[], None]])
def test_no_tokens_give_no_packs(rows):
    column = pa.array(rows, pa.list_(pa.int32()))
    packs, _ = trees(pa.table({"input_ids": column, "labels": column}), 8)
    assert len(packs) == 0
    assert ap.unpack(packs).column_names == ["input_ids", "labels"]


@pytest.mark.parametrize(
    "options",
    [
        *({"strategy": name} for name in ("ffd", "tight", "sequential", "wrapped", "balanced")),
        {"align": 2},
        {"keep_last": 1},
        {"budgets": {"completion_mask": 8}},
    ],
    ids=str,
)
def test_an_option_that_trees_cant_follow_is_refused(options):
    with pytest.raises(ap.ArrowpackError, match=f"{next(iter(options))}.*share_prefixes"):
        trees(EXAMPLE, 16, **options)


@pytest.mark.parametrize("name", ["prefix_lengths", "tree_input_ids", "tree_depths"])
def test_a_column_that_would_pass_for_a_mark_of_trees_is_refused(name):
    with pytest.raises(ap.ArrowpackError, match=f"Rename the input's column '{name}'"):
        trees(EXAMPLE | {name: EXAMPLE["input_ids"]}, 16)


def test_another_column_of_tokens_comes_back_beside_a_carried_tree_id():
    rows = {"tree_id": [7, 8, 9], "ids": EXAMPLE["input_ids"], "labels": with_labels("x")["x"]}
    packs, _ = trees(rows, 16, row_index="row")
    assert packs["tree_ids"] == [[S, S, Q, 10, 11, Q, 12, 13, R, 14]]
    assert ap.unpack(packs, row_index="row") == rows


@pytest.mark.parametrize("shared", [[1, 2, 2], [0, 6, 2], [0, 2, 6], [0, -1, 2], [0, 2], None])
def test_changed_prefix_lengths_are_refused(shared):
    packs, _ = trees(EXAMPLE, 16)
    packs["prefix_lengths"] = [shared]
    if shared is None:
        del packs["prefix_lengths"]
    with pytest.raises(ap.ArrowpackError, match="prefix_lengths"):
        ap.unpack(packs)


def test_trees_whose_ids_were_renamed_are_refused():
    packs, _ = trees(EXAMPLE, 16)
    renamed = {name.removeprefix("tree_"): values for name, values in packs.items()}
    with pytest.raises(ap.ArrowpackError, match="Keep the name 'tree_input_ids'"):
        ap.unpack(renamed)
    numbered = ap.pack(EXAMPLE, 10, row_index="prefix_lengths")
    assert ap.unpack(numbered, row_index="prefix_lengths") == EXAMPLE
