import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import CORPUS, assert_groups_are_whole, table_of

PAD = {"pad_values": {"input_ids": 0}}


def pairs(*lengths):
    return table_of(lengths).append_column("pair", [[f"p{n // 2}" for n in range(len(lengths))]])


def test_max_sequences_opens_more_packs():
    assert len(ap.pack(table_of([1] * 5), 8, max_sequences=2)) == 3


def test_align_is_planned_but_lengths_stay_real():
    packed = ap.pack(table_of([3, 5]), 12, align=4, **PAD).to_pydict()
    assert packed["seq_lengths"] == [[5, 3]]
    assert packed["segment_ids"] == [[1, 1, 1, 1, 1, 0, 0, 0, 2, 2, 2, 0]]
    assert len(ap.pack(table_of([3, 5, 1]), 12, align=4, **PAD)) == 2


def test_each_pair_is_in_one_pack():
    assert ap.pack(pairs(3, 2, 2, 1), 5, group_by="pair")["id"].to_pylist() == [[0, 1], [2, 3]]


def test_a_pair_that_cannot_fit_follows_overflow():
    def kept(overflow):
        packed = ap.pack(pairs(1, 1, 6, 2), 5, "sequential", group_by="pair", overflow=overflow)
        return packed["seq_lengths"].to_pylist()

    assert kept("drop") == [[1, 1]]
    assert kept("truncate") == [[1, 1], [3, 2]]
    with pytest.raises(ap.ArrowpackError, match=r"'pair' = 'p1' that starts in row 2 .* 8 tokens"):
        kept("error")


@pytest.mark.parametrize("window", [5, "all"])
def test_a_job_names_the_group_and_its_file(tmp_path, window):
    pq.write_table(pairs(1, 1, 2, 2, 6, 2), tmp_path / "in.parquet", row_group_size=1)
    options = {"group_by": "pair", "overflow": "error", "shard_size": 1, "window": window}
    with pytest.raises(ap.ArrowpackError, match=r"in\.parquet: .*'p2' that starts in row 4"):
        ap.pack_files(tmp_path / "in.parquet", tmp_path / "out", 5, **options)


@pytest.mark.parametrize("iterable", [False, True])
def test_no_batch_of_a_dataset_parts_a_group(iterable):
    table = pairs(*[3, 2, 1, 4, 2, 2] * 5)
    dataset = Dataset(table).to_iterable_dataset() if iterable else Dataset(table)
    packed = pa.Table.from_pylist(
        list(ap.pack_dataset(dataset, 9, "bfd", {"batch_size": 5}, group_by="pair"))
    )
    assert sum(map(len, packed["id"].to_pylist())) == 30
    assert_groups_are_whole(packed, table, {"group_by": "pair"})


def test_a_group_without_end_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr("arrowpack.core.windows._MAX_OVERRUN", 100)
    with pytest.raises(ap.ArrowpackError, match="right column for group_by"):
        list(ap.pack_stream([pairs(3, 3)] * 100, 8, window=10, group_by="pair"))


def test_every_token_column_is_padded_to_the_full_length():
    rows = {"input_ids": [[1, 2, 3, 4, 5]], "labels": [[1, 2, 3, 4, 5]], "weight": [[0.5] * 5]}
    assert ap.pack(rows, 8, pad=True, pad_values={"input_ids": np.int64(9)}) == {
        "input_ids": [[1, 2, 3, 4, 5, 9, 9, 9]],
        "labels": [[1, 2, 3, 4, 5, -100, -100, -100]],
        "weight": [[0.5] * 5 + [0] * 3],
        "seq_lengths": [[5]],
        "position_ids": [[0, 1, 2, 3, 4, 0, 0, 0]],
        "segment_ids": [[1, 1, 1, 1, 1, 0, 0, 0]],
    }


def test_a_token_equal_to_the_pad_value_stays_a_token():
    rows = {"input_ids": [[5, 2], [6, 2]]}
    packed = ap.pack(rows, 6, pad=True, pad_values={"input_ids": 2})
    assert packed["segment_ids"] == [[1, 1, 2, 2, 0, 0]]
    assert ap.unpack(packed) == rows


def test_a_seed_mixes_lengths_through_the_order_and_changes_who_meets():
    def packs(seed):
        return ap.pack(CORPUS, 64, seed=seed)

    def trend(packed):
        longest = [max(lengths) for lengths in packed["seq_lengths"].to_pylist()]
        return np.corrcoef(np.arange(len(longest)), longest)[0, 1]

    assert trend(packs(None)) < -0.8
    assert abs(trend(packs(0))) < 0.2
    assert sorted(packs(0)["id"].to_pylist()) != sorted(packs(1)["id"].to_pylist())


@pytest.mark.parametrize("seed", range(30))
def test_shuffled_pieces_join_in_order_without_metadata(seed):
    table = table_of([2, 4, 5, 1][: 2 + seed % 3])
    packed = ap.pack(table, 3, overflow="split", seed=seed, row_index="row")
    assert max(map(len, packed["input_ids"].to_pylist())) == 3
    assert ap.unpack(packed.replace_schema_metadata(), row_index="row").equals(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "wrapped", "group_by": "id"}, "'wrapped'.*group_by"),
        ({"overflow": "split", "group_by": "id"}, "'split'.*group_by"),
        ({"strategy": "wrapped", "seed": 0, "row_index": "row"}, "seed and row_index"),
        ({"group_by": "labels"}, r"carry=\['labels'\]"),
        ({"group_by": "pair", "max_sequences": 1}, "'p0'.* 2 sequences.* at most 1"),
        ({"align": 9}, "align must be from 1 to 8"),
        ({"align": 3, "keep_last": 7}, "keep_last=7.*align=3"),
        ({"align": 2}, "needs the id of the pad token"),
        ({"pad": True, "pad_values": 0}, "must map each column"),
        ({"pad": True, "pad_values": {"input_ids": 2**31}}, "can't be padded with 2147483648"),
        ({"pad": True, "pad_values": {"input_ids": 0.5}}, "can't be padded with 0.5"),
        ({"pad_values": {"id": 0}}, "'id', which isn't a token column"),
        ({"seed": -1}, "seed must be at least 0"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(options, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.pack(pairs(1, 2), 8, **options)


@pytest.mark.parametrize("pack", [ap.pack, lambda *args, **how: list(ap.pack_stream(*args, **how))])
@pytest.mark.parametrize("overflow", [None, "truncate", "error"])
def test_a_group_with_an_empty_member_is_refused(pack, overflow):
    table = table_of([1, 1, 2, 0]).append_column("pair", [[0, 0, 1, 1]])
    with pytest.raises(ValueError, match=r"'pair' = 1 that starts in row 2 .*overflow='drop'"):
        pack(table, 8, group_by="pair", overflow=overflow)


def test_a_group_with_an_empty_member_can_be_dropped_and_counted():
    table = table_of([2, 0, 1, 1, 0, 0]).append_column("pair", [[0, 0, 1, 1, 2, 2]])
    reports = []
    packed = ap.pack(table, 8, group_by="pair", overflow="drop", on_report=reports.append)
    assert packed["id"].to_pylist() == [[2, 3]]
    assert (reports[0].sequences_dropped, reports[0].tokens_dropped) == (1, 2)


PAIRS = table_of([2, 1] * 3).append_column("pair", [[0, 0, 1, 1, 2, 2]])
PAIRS = PAIRS.append_column("chosen", [[True, False] * 3])


def test_pairs_are_never_packed_apart():
    with pytest.raises(ValueError, match="group_by='pair'"):
        ap.pack(PAIRS, 8)
    assert ap.pack(PAIRS, 3, group_by="pair")["pair"].to_pylist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 2, 1, 3], [1, 2, 3]])
def test_a_side_without_the_other_beside_it_is_refused(rows):
    with pytest.raises(ValueError, match="only one side of a pair"):
        ap.pack(PAIRS.take(rows), 8, group_by="pair")
