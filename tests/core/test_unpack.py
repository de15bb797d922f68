import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import random_table, table_of


def through_parquet(table, folder):
    pq.write_table(table, folder / "packed.parquet")
    return pq.read_table(folder / "packed.parquet")


def through_datasets(table, folder):
    Dataset(table).save_to_disk(folder)
    return Dataset.load_from_disk(folder).with_format("arrow")[:]


@pytest.mark.parametrize("trip", [through_parquet, through_datasets])
@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_unpack_needs_only_the_packed_data(trip, strategy, tmp_path):
    table = random_table(50, 20).append_column("tags", [[["a", "b"]] * 50])
    packed = trip(ap.pack(table, 8, strategy, carry=["tags"], row_index="row"), tmp_path)
    assert ap.unpack(packed, row_index="row").equals(table)


def test_without_row_index_each_piece_is_a_row():
    rows = ap.unpack(ap.pack(table_of([1, 4]), 3, overflow="split"))
    assert rows.column_names == ["id", "input_ids", "labels"]
    assert rows["id"].to_pylist() == [1, 0, 1]
    assert rows["input_ids"].to_pylist() == [[2, 3, 4], [1], [5]]


def test_pieces_of_one_token_without_metadata_are_refused():
    table = table_of([1, 1])
    packed = ap.pack(table, 4)
    assert ap.unpack(packed).equals(table)
    with pytest.raises(ValueError, match="'id' could be per token or per sequence"):
        ap.unpack(packed.replace_schema_metadata())


def test_row_numbers_from_separate_calls_are_not_joined():
    packed = pa.concat_tables([ap.pack(table_of([2, 1]), 4, row_index="row")] * 2)
    with pytest.raises(ap.ArrowpackError, match="more than one sequence"):
        ap.unpack(packed, row_index="row")


def test_a_newer_format_is_refused():
    packed = ap.pack(table_of([2]), 4)
    packed = packed.replace_schema_metadata({"arrowpack": json.dumps({"format_version": 99})})
    with pytest.raises(ap.ArrowpackError, match="Upgrade arrowpack"):
        ap.unpack(packed)


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        ({"input_ids": [[1]]}, "isn't packed"),
        ({"input_ids": [[1, 2, 3]], "seq_lengths": [[2, 9]]}, "'input_ids' has 3 values in row 0"),
        ({"input_ids": [[1, 2, 3]], "seq_lengths": [[4, -1]]}, "non-negative integers"),
        ({"input_ids": [[1, 2, 3]], "seq_lengths": [[3, None]]}, "without nulls"),
        ({"input_ids": [[1, 2]], "seq_lengths": [[2]], "loss": [0.5]}, "'loss' is double"),
    ],
)
def test_what_is_not_a_packed_table_is_refused(packed, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.unpack(packed)


def test_keep_index_shows_which_rows_were_empty():
    packed = ap.pack({"input_ids": [[1], [], [2, 3, 4]]}, 2, overflow="split", row_index="row")
    rows = ap.unpack(packed, row_index="row", keep_index=True)
    assert rows == {"input_ids": [[1], [2, 3, 4]], "row": [0, 2]}
    with pytest.raises(ap.ArrowpackError, match="keep_index needs row_index"):
        ap.unpack(packed, keep_index=True)


def test_equal_numbers_of_two_calls_are_not_joined_at_the_end_of_a_pack():
    batches = [{"input_ids": [[1] * 3, [2] * 4]}, {"input_ids": [[3] * 3, [4] * 4]}]
    packs = pa.concat_tables(ap.pack(pa.table(rows), 4, row_index="row") for rows in batches)
    with pytest.raises(ValueError, match="Number 0 is used by more than one sequence"):
        ap.unpack(packs, row_index="row")
