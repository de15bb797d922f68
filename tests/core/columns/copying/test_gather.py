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


@pytest.mark.parametrize("group_by", [None, "text"])
def test_unsound_string_offsets_are_refused_before_any_copy(group_by):
    text = with_offsets(pa.string(), [0, 1, 10**9, 2], pa.py_buffer(b"ab"))
    with pytest.raises(ap.ArrowpackError, match="damaged"):
        ap.pack(pa.table({"input_ids": [[1]] * 3, "text": text}), 8, group_by=group_by)


def test_unsound_views_are_refused_before_any_copy():
    sizes = pa.py_buffer(np.ones(3, np.int32))
    views = with_offsets(pa.list_view(pa.int64()), [0, 10**9, 0], sizes, children=[pa.array([1])])
    with pytest.raises(ap.ArrowpackError, match="damaged"):
        ap.pack(pa.table({"input_ids": [[1]] * 3, "tags": views}), 8, carry=["tags"])


def test_a_chunk_too_long_for_a_location_is_refused():
    nulls = pa.Array.from_buffers(pa.null(), 1 << 40, [None])  # which take no memory
    rows = pa.LargeListArray.from_arrays([(1 << 40) - 1, 1 << 40], nulls)
    with pytest.raises(ap.ArrowpackError, match="rechunk it"):
        ap.pack(pa.table({"input_ids": rows}), 8)


def test_dictionaries_that_outgrow_their_indices_are_refused():
    indices = pa.array(range(100), pa.int8())
    chunks = [pa.DictionaryArray.from_arrays(indices, np.arange(n, n + 100)) for n in (0, 100)]
    with pytest.raises(ap.ArrowpackError, match="Cast the column to int64"):
        ap.pack(pa.table({"input_ids": [[1]] * 200, "source": pa.chunked_array(chunks)}), 8)


def test_keys_that_cannot_be_compared_are_refused():
    keys = pa.RunEndEncodedArray.from_arrays([2], [7])
    with pytest.raises(ap.ArrowpackError, match="group_by can't compare"):
        ap.pack(pa.table({"input_ids": [[1], [2]], "pair": keys}), 8, group_by="pair")


def test_output_is_cut_before_strings_overflow(monkeypatch):
    monkeypatch.setattr("arrowpack.core.columns.copying.gather.INT32_MAX", 25)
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
