import gc
import pickle
import pydoc

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import lists, python, random_table, table_of


def full_report(columns, *args, **options):
    reports = []
    ap.pack(columns, *args, on_report=reports.append, **options)
    return reports[0]


def test_a_slice_packs_like_a_fresh_copy():
    table = pa.table({"input_ids": [[21, 22], [31, 32]]})
    assert ap.pack(table.slice(1), 2, "wrapped")["input_ids"].to_pylist() == [[31, 32]]


def test_one_empty_list_gives_no_rows_and_the_full_schema():
    packed = ap.pack(table_of([0]), 4)
    assert len(packed) == 0
    assert packed.schema == pa.schema(
        {
            "id": pa.list_(pa.int64()),
            "input_ids": pa.list_(pa.int32()),
            "labels": pa.list_(pa.int64()),
            "seq_lengths": pa.list_(pa.int32()),
            "position_ids": pa.list_(pa.int32()),
        }
    )


@pytest.mark.parametrize("seq_length", [8, 9])
def test_a_capacity_need_not_be_a_power_of_two(seq_length):
    assert len(ap.pack(table_of([2, 2, 2, 2]), seq_length)) == 1


def test_split_keeps_every_token():
    assert ap.pack(table_of([7]), 3, overflow="split")["seq_lengths"].to_pylist() == [[3], [3], [1]]


def test_truncation_that_was_not_chosen_warns_at_the_callers_line():
    with pytest.warns(ap.ArrowpackWarning, match="dropped 4 of 7 tokens") as caught:
        ap.pack(table_of([7]), 3)
    assert [warning.filename for warning in caught] == [__file__]
    assert full_report(table_of([7]), 3, overflow="truncate").tokens_dropped == 4


def test_keep_last_saves_the_eos_in_every_column():
    rows = {"input_ids": [[40, 41, 42, 2]], "mask": [[0, 1, 2, 3]]}
    packed = ap.pack(rows, 3, overflow="truncate", keep_last=1)
    assert (packed["input_ids"], packed["mask"]) == ([[40, 41, 2]], [[0, 1, 3]])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("completion_mask", [0, 0, 0, 1]),
        ("assistant_masks", [False, False, False, True]),
        ("labels", [-100, -100, -100, 4]),
    ],
)
def test_a_sequence_left_with_no_trained_token_is_reported(name, values):
    rows = {"input_ids": [[1, 2, 3, 4]] * 2, name: [values, values[::-1]]}
    with pytest.warns(ap.ArrowpackWarning, match="no trained token: 1"):
        ap.pack(rows, 3)
    assert full_report(rows, 3, overflow="truncate").sequences_untrained == 1
    assert full_report(rows, 3, overflow="truncate", keep_last=1).sequences_untrained == 0
    with pytest.warns(ap.ArrowpackWarning, match="packs with no trained token: 1"):
        assert full_report(rows, 3, overflow="split").sequences_untrained == 3
    with pytest.warns(ap.ArrowpackWarning, match="packs with no trained token"):
        ap.pack(rows, 2, overflow="split")


def test_a_token_is_trained_only_if_every_mask_says_so():
    rows = {"input_ids": [[1, 2]], "labels": [[1, -100]], "completion_mask": [[0, 1]]}
    assert full_report(rows, 4).sequences_untrained == 1


def test_carried_columns_have_a_value_for_each_piece():
    rows = {"input_ids": [[1], [2, 3]], "weight": [0.5, 2], "images": [["a"], ["b", "c", "d"]]}
    packed = ap.pack(rows, 4, carry=["images"])
    assert (packed["weight"], packed["images"]) == ([[2, 0.5]], [[["b", "c", "d"], ["a"]]])


@pytest.mark.slow
def test_more_tokens_than_a_list_can_hold():
    chunk = lists([2**30 + 1], np.ones(2**30 + 1, np.int8))
    table = pa.table({"input_ids": pa.chunked_array([chunk, chunk])})
    packed = ap.pack(table, 1 << 20, overflow="split", position_ids=False)["input_ids"]
    assert packed.type == pa.list_(pa.int8())
    assert packed.num_chunks > 1
    assert sum(np.count_nonzero(part.values.to_numpy()) for part in packed.chunks) == 2**31 + 2


def test_the_tokens_are_input_ids_or_else_the_first_list():
    rows = {"tags": [["a"]], "ids": [[1, 2]]}
    assert ap.pack(rows, 4, carry="tags")["seq_lengths"] == [[2]]
    with pytest.raises(ValueError, match="'tags' has 1 values in row 0, but 'ids' has 2"):
        ap.pack(rows, 4, column="ids")
    with pytest.raises(ValueError, match="'tags' has 1 values in row 0, but 'input_ids' has 2"):
        ap.pack({"tags": [["a"]], "input_ids": [[1, 2]]}, 4)


def test_the_inputs_own_position_ids_are_packed_and_unpacked_as_they_are():
    rows = {"input_ids": [[1, 2], [3]], "position_ids": [[7, 8], [9]]}
    assert ap.pack(rows, 4)["position_ids"] == [[7, 8, 9]]
    assert ap.unpack(ap.pack(rows, 4)) == rows


def test_the_thread_count_changes_nothing(threads, small_blocks):
    table = random_table(500, 30)
    threads(1)
    alone = ap.pack(table, 32)
    threads(5)
    together = ap.pack(table, 32)
    assert together["input_ids"].num_chunks > 5
    assert together.equals(alone)


def test_memory_is_freed_without_the_cycle_collector(small_blocks):
    table = random_table(500, 30)
    ap.pack(table, 32)
    gc.collect()
    gc.disable()
    try:
        before = pa.total_allocated_bytes()
        ap.pack(table, 32)
        assert pa.total_allocated_bytes() == before
    finally:
        gc.enable()


ROWS = {"input_ids": [[1], [2, 3]], "text": ["a", "b"]}


@pytest.mark.parametrize(
    ("rows", "options", "kind", "message"),
    [
        (
            {**ROWS, "labels": [[1], None]},
            {},
            ValueError,
            r"'labels' has 0 values in row 1, but 'input_ids' has 2.*carry=\['labels'\]",
        ),
        ({**ROWS, "seq_lengths": [[1], [2]]}, {}, ValueError, "unpack"),
        ({"text": ["a"]}, {}, TypeError, "No column is a list of token ids"),
        ({"input_ids": ["1 2"], "other": [[1]]}, {}, TypeError, "its type is string"),
        ({"input_ids": [[1]], "id": [1, 2]}, {}, ValueError, "equally many rows"),
        ({"input_ids": [[1, "a"]]}, {}, TypeError, "'input_ids' has no single Arrow type"),
        (pa.table([[[1]], [[1]]], ["a", "a"]), {}, ValueError, "2 columns are named 'a'"),
        ([[1], [2]], {}, TypeError, "not list. Give a single column a name"),
        (pa.chunked_array([[[1]]]), {}, TypeError, "not ChunkedArray. Give a single column a name"),
        (Dataset.from_dict(ROWS), {}, TypeError, "not Dataset.*pack_dataset"),
        (
            {"messages": [[{"role": "user", "content": "Hi"}]]},
            {},
            TypeError,
            "Tokenise the text first",
        ),
        ({"input_ids": [[1], [2] * 5]}, {"overflow": "error"}, ValueError, "row 1 has 5 tokens"),
        (ROWS, {"overflw": "drop"}, TypeError, "Did you mean 'overflow'"),
        (ROWS, {"overflow": "cut"}, ValueError, "Choose from 'truncate'"),
        (ROWS, {"column": "input_id"}, ValueError, "Did you mean 'input_ids'"),
        (ROWS, {"carry": ["tags"]}, ValueError, "carry names the column 'tags'"),
        (ROWS, {"carry": ["input_ids"], "column": "input_ids"}, ValueError, "holds the tokens"),
        (ROWS, {"row_index": "text"}, ValueError, "Choose another name"),
        (ROWS, {"row_index": True}, TypeError, "name of a column"),
        (ROWS, {"keep_last": 5}, ValueError, "keep_last must be from 0 to 4"),
        (ROWS, {"position_start": 2**31}, ValueError, "position_start"),
        (ROWS, {"position_ids": "no"}, TypeError, "True or False"),
        (ROWS, {"strategy": "bfd_split", "overflow": "drop"}, ValueError, "can't be used with"),
        (ROWS, {"strategy": "wrapped", "max_sequences": 2}, ValueError, "can't be used with"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(rows, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        ap.pack(rows, 4, **options)
    assert isinstance(caught.value, ap.ArrowpackError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_importing_loads_nothing_heavy():
    heavy = "{'datasets', 'torch', 'highspy', 'typer', 'pandas'}"
    result = python("-c", f"from arrowpack import *; import sys; print({heavy} & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr


def test_help_shows_the_signature():
    assert "\npack(table: " in pydoc.render_doc(ap.pack, renderer=pydoc.plaintext)


def test_the_report_counts_the_packed_tokens_that_every_mask_trains(small_blocks):
    rows = {
        "input_ids": [[1, 2, 3, 4, 5], [6, 7]] * 9,
        "labels": [[-100, 2, 3, 4, 5], [6, 7]] * 9,
        "completion_mask": [[True, True, False, True, True], [False, True]] * 9,
    }
    reports = []
    ap.pack(rows, 4, overflow="truncate", on_report=reports.append)
    list(ap.pack_stream(pa.table(rows), 4, overflow="split", window=9, on_report=reports.append))
    assert [report.tokens_trained for report in reports] == [3 * 9, 4 * 9]
