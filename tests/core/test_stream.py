from itertools import count, islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.generators import options, tables, with_whole_groups
from tests.helpers import CORPUS, assert_groups_are_whole, histogram, lists, table_of


def streamed(table, rows_a_batch, window, **chosen):
    reports = []
    batches = [table.slice(first, rows_a_batch) for first in range(0, len(table), rows_a_batch)]
    packs = list(ap.pack_stream(batches, window=window, on_report=reports.append, **chosen))
    return pa.Table.from_batches(packs, ap.packed_schema(table.schema, **chosen)), reports[0]


@given(tables(), options(), st.integers(1, 60), st.integers(1, 5))
def test_a_stream_keeps_what_a_table_keeps_however_it_is_cut(table, chosen, window, rows_a_batch):
    table = with_whole_groups(table, chosen)
    chosen = {**chosen, "carry": ["note"], "row_index": "row"}
    packed, report = streamed(table, rows_a_batch, window, **chosen)
    assert packed.to_pylist() == streamed(table, 99, window, **chosen)[0].to_pylist()

    reports = []
    whole = ap.pack(table, on_report=reports.append, **chosen)
    rows, expected = (ap.unpack(packs, row_index="row") for packs in (packed, whole))
    assert rows.to_pylist() == expected.to_pylist()
    assert all(len(pack) <= chosen["seq_length"] for pack in packed["input_ids"].to_pylist())
    assert report.packs == len(packed)
    for name in set(vars(report)) - {"packs", "efficiency", "lower_bound", "column"}:
        assert getattr(report, name) == getattr(reports[0], name)
    in_order = chosen["strategy"] in ("sequential", "wrapped") and chosen.get("seed") is None
    assert_groups_are_whole(packed, table, chosen)
    if in_order or window > report.tokens_in:
        assert packed.to_pylist() == whole.to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seq_length", "window"),
    [
        ("squad_1_1_384", 384, 100_000),
        ("squad_1_1_384", 512, 1_000_000),
        ("openchat_v1_2048", 2048, 500_000),
        ("openchat_v1_2048", 4096, 500_000),
        ("wikipedia_bert_512", 512, 1_000_000),
    ],
)
def test_windows_cost_under_a_thousandth_more_packs(name, seq_length, window):
    lengths = histogram(name)[:500_000]
    table = pa.table({"steps": lists(lengths, pa.nulls(lengths.sum()))})
    _, report = streamed(table, 10_000, window, seq_length=seq_length, position_ids=False)
    assert report.packs < 1.001 * len(ap.plan(lengths, seq_length))


@pytest.mark.parametrize("length", [0, 3], ids=["empty rows", "packs that stay loose"])
def test_an_endless_stream_is_read_only_as_far_as_needed(length):
    batch, read = table_of([length] * 999 + [4]), count()
    packs = ap.pack_stream((batch for _ in read), 4, window=2000)
    assert len(list(islice(packs, 2))) == 2
    assert next(read) < 200


def test_a_loss_is_told_at_once_and_in_full():
    with pytest.warns(ap.ArrowpackWarning) as caught:
        list(ap.pack_stream([table_of([5, 5, 5])], 4, window=5))
    first, last = (str(warning.message) for warning in caught)
    assert "dropped 1 of 5" in first
    assert "dropped 3 of 15" in last


def test_errors_count_rows_from_the_start_of_the_stream():
    batches = [table_of([1, 2, 1]), table_of([2, 1, 9])]
    with pytest.raises(ap.ArrowpackError, match="row 5 has 9 tokens"):
        list(ap.pack_stream(batches, 4, window=3, overflow="error"))


def test_bad_streams_are_refused():
    with pytest.raises(ap.ArrowpackError, match="window must be"):
        ap.pack_stream([], 4, window="big")
    with pytest.raises(ap.ArrowpackError, match="not dict"):
        list(ap.pack_stream([{"input_ids": [[1]]}], 4))
    with pytest.raises(ap.ArrowpackError, match="starts at row 600"):
        list(ap.pack_stream([CORPUS, CORPUS.drop_columns("id")], 64))


def test_window_all_is_the_whole_table():
    packed, _ = streamed(CORPUS, 7, "all", seq_length=np.int32(64))
    assert packed.equals(ap.pack(CORPUS, 64, seed=0))


def test_wide_rows_end_a_window_early_however_they_are_cut(monkeypatch):
    monkeypatch.setattr("arrowpack.core.windows.byte_limit", lambda _: 10_000)
    table = CORPUS.append_column("note", [[{"a": ["x" * (n % 500)]} for n in range(600)]])
    packed = streamed(table, 7, 10**6, seq_length=64)[0]
    assert packed.equals(streamed(table, 600, 10**6, seq_length=64)[0])
    assert max(packed["id"][0].as_py()) < 200
    assert not packed.equals(ap.pack(table, 64, seed=0))
