import numpy as np
import pyarrow as pa

import arrowpack as ap
from tests.helpers import need, table_of


def test_a_record_batch_gives_a_table():
    table = table_of([1, 2, 3])
    assert ap.pack(table.to_batches()[0], 4).equals(ap.pack(table, 4))


def test_a_data_frames_index_is_no_column():
    table = table_of([1, 2, 3])
    assert ap.pack(table.to_pandas().set_axis([9, 4, 7]), 4).equals(ap.pack(table, 4))


def test_a_dict_of_arrow_arrays_stays_in_arrow():
    table = table_of([1, 2, 3])
    packed = ap.pack({name: table[name] for name in table.column_names}, 4)
    assert pa.table(packed).equals(ap.pack(table, 4))


def test_a_dict_of_numpy_rows_keeps_their_type():
    rows = {"input_ids": [np.array([1], np.uint16), np.array([2, 3], np.uint16)]}
    [pack] = ap.pack(rows, 4)["input_ids"]
    assert (pack.tolist(), pack.dtype) == ([2, 3, 1], np.uint16)


def test_rows_of_vectors():
    rows = {"input_ids": np.array([[1, 2], [3, 4]]), "steps": np.arange(8).reshape(2, 2, 2)}
    assert ap.pack(rows, 4)["steps"] == [[[0, 1], [2, 3], [4, 5], [6, 7]]]


def test_objects_that_arrow_cannot_hold_are_carried_as_they_are():
    first, second = object(), object()
    packed = ap.pack({"input_ids": [[1], [2, 3]], "image": [first, second]}, 4)
    assert packed["image"] == [[second, first]]


def test_a_dict_with_no_tokens_gives_no_packs():
    nothing = {"input_ids": [], "seq_lengths": [], "position_ids": []}
    for rows in ([], [[]], [None]):
        assert ap.pack({"input_ids": rows}, 4) == nothing
    assert ap.pack({"input_ids": [None], "id": [1]}, 4) == {**nothing, "id": []}


def test_a_list_of_rows():
    rows = [{"input_ids": [1], "reward": 0.5}, {"input_ids": np.array([2, 3])}]
    packed = ap.pack(rows, 4, position_ids=False).to_pylist()
    assert packed == [{"input_ids": [2, 3, 1], "reward": [None, 0.5], "seq_lengths": [2, 1]}]
    assert len(ap.pack([], 4)) == 0


def test_tensors_in_bfloat16_or_with_gradients_are_token_columns():
    torch = need("torch")
    logps = [
        torch.tensor(one, dtype=torch.bfloat16, requires_grad=True) for one in ([0.5], [1.0, 2])
    ]
    columns = {
        "input_ids": [[1], [2, 3]],
        "logps": logps,
        "reward": torch.tensor([3, 4]).bfloat16(),
    }
    packed = ap.pack(columns, 4)
    assert (packed["logps"][0].tolist(), packed["reward"][0].tolist()) == ([1, 2, 0.5], [4, 3])
