import numpy as np
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import lists


def with_offsets(kind, offsets, *buffers, children=None):
    offsets = pa.py_buffer(np.array(offsets, np.int32))
    return pa.Array.from_buffers(kind, 3, [None, offsets, *buffers], children=children)


def test_values_hidden_under_a_null_row_are_not_packed():
    rows = pa.ListArray.from_arrays([0, 2, 4], [1, 2, 3, 4], mask=pa.array([True, False]))
    assert ap.pack(pa.table({"input_ids": rows}), 8)["input_ids"].to_pylist() == [[3, 4]]


def test_list_views_may_overlap_and_run_backwards():
    rows = pa.ListViewArray.from_arrays([2, 0], [2, 3], [1, 2, 3, 4])
    assert ap.pack(pa.table({"input_ids": rows}), 8)["input_ids"].to_pylist() == [[1, 2, 3, 3, 4]]


def test_the_name_of_the_value_field_is_kept():
    kind = pa.large_list(pa.field("token", pa.uint16(), nullable=False))
    packed = ap.pack(pa.table({"input_ids": pa.array([[1], [2]], kind)}), 8)
    assert str(packed["input_ids"].type) == "large_list<token: uint16 not null>"


def test_extension_types_are_kept():
    vectors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2))
    table = pa.table({"steps": lists([1, 2], vectors), "first": vectors[:2]})
    assert ap.unpack(ap.pack(table, 4, row_index="row"), row_index="row").equals(table)


def test_unsound_list_offsets_are_refused_before_any_copy():
    rows = with_offsets(pa.list_(pa.int64()), [0, 1, 10**9, 2], children=[pa.array([1, 2])])
    with pytest.raises(ap.ArrowpackError, match="'input_ids' is damaged in row 1"):
        ap.pack(pa.table({"input_ids": rows}), 8)


def test_unsound_string_offsets_are_refused_before_any_copy():
    text = with_offsets(pa.string(), [0, 1, 10**9, 2], pa.py_buffer(b"ab"))
    with pytest.raises(ap.ArrowpackError, match="damaged"):
        ap.pack(pa.table({"input_ids": [[1]] * 3, "text": text}), 8)


def test_output_is_cut_before_strings_overflow(monkeypatch):
    monkeypatch.setattr("arrowpack.columns.gather.INT32_MAX", 25)
    table = pa.table({"input_ids": [[1]] * 8, "text": [letter * 10 for letter in "abcdefgh"]})
    packed = ap.pack(table, 2)
    assert packed["text"].num_chunks == 4
    assert ap.unpack(packed).equals(table)
    with pytest.raises(ap.ArrowpackError, match="large_"):
        ap.pack(table, 3)


@pytest.mark.parametrize("kind", [np.int8, np.int64])
@pytest.mark.parametrize("pack", [ap.pack, ap.pack_stream], ids=["scattered", "gathered"])
def test_runs_are_exact_at_every_size_and_alignment(kind, pack, small_blocks):
    lengths = np.arange(1, 700)
    values = np.random.default_rng(0).integers(-128, 128, lengths.sum(), kind)
    packed = pack(pa.table({"input_ids": lists(lengths, values)}), 5000, "sequential")
    packed = packed if isinstance(packed, pa.Table) else pa.Table.from_batches(packed)
    assert np.array_equal(packed["input_ids"].combine_chunks().flatten(), values)
