"""A file job cuts nothing unless it is asked to."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import read_packs, shared, table_of
from tests.storage.test_format import identities


@pytest.fixture
def write(tmp_path):
    def write(table, **options):
        pq.write_table(table, tmp_path / "in.parquet", **options)
        return tmp_path / "in.parquet"

    return write


def choices(error):
    return re.findall(r"(?:--overflow |overflow=')(\w+)", str(error))


@pytest.mark.parametrize("destination", ["out", "out.parquet"])
@pytest.mark.parametrize("flags", [[], ["--window", "all"], ["--keep-last", 1]])
def test_a_book_is_refused_with_a_count_and_the_choices(cli, tmp_path, destination, flags):
    source = shared("tokens/rust_book_gpt2.parquet")
    long = sum(len(ids) > 2048 for ids in pq.read_table(source)["input_ids"].to_pylist())
    done = cli("pack", source, tmp_path / destination, "--seq-length", 2048, *flags)
    assert done.code == 1
    assert f"{long} of the 112 rows" in done.err
    assert choices(done.err) == ["split", "truncate", "truncate_left", "drop"]
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["split", "truncate", "truncate_left", "drop"]),
        ({"holdout": 0.5}, ["split", "truncate", "truncate_left", "drop"]),
        ({"max_bad_rows": 9}, ["split", "truncate", "truncate_left", "drop"]),
        ({"group_by": "id"}, ["truncate", "truncate_left", "drop"]),
        ({"budgets": {"labels": 8}}, ["truncate", "truncate_left", "drop"]),
        ({"budgets": {"id": 99}}, ["drop"]),
    ],
)
def test_each_choice_in_the_error_works(write, tmp_path, options, expected):
    source = write(table_of([2, 9, 3, 1, 2, 4, 1, 3]))
    with pytest.raises(ValueError, match=r"row 1 .*1 of the 8") as caught:
        ap.pack_files(source, tmp_path / "out", 8, **options)
    assert choices(caught.value) == expected
    for overflow in expected:
        report = ap.pack_files(source, tmp_path / overflow, 8, overflow=overflow, **options)
        assert report.tokens_dropped == {"split": 0, "drop": 9}.get(overflow, 1)


def test_a_second_stream_is_not_cut_either(write, tmp_path):
    source = write(pa.table({"input_ids": [[1]], "labels": [[1, 2, 3]]}))
    with pytest.raises(ValueError, match=r"size of 3.*budgets=\{'labels': 2\}"):
        ap.pack_files(source, tmp_path / "out", 8, budgets={"labels": 2})


def test_the_error_comes_in_the_first_window_with_a_long_row(write, tmp_path):
    source = write(table_of([9] + [4] * 5000), row_group_size=10)
    with pytest.raises(ValueError, match="1 of the 24 rows"):
        ap.pack_files(source, tmp_path / "out", 8, window=100)


def test_truncating_after_a_late_error_keeps_the_finished_parts(write, tmp_path):
    source, out = write(table_of([4] * 300 + [9]), row_group_size=10), tmp_path / "out"
    options = {"shard_size": 400, "window": 400, "workers": 1}
    with pytest.raises(ValueError, match="row 300 has 9 tokens"):
        ap.pack_files(source, out, 8, **options)
    finished = identities(out)
    assert ap.pack_files(source, out, 8, overflow="truncate", **options).tokens_dropped == 1
    assert identities(out) > finished > set()


def test_a_job_that_truncated_is_not_taken_for_one_that_did_not(write, tmp_path):
    source, out = write(table_of([9])), tmp_path / "out"
    ap.pack_files(source, out, 8, overflow="truncate")
    with pytest.raises(FileExistsError, match=r"earlier run truncated.*overflow='truncate'"):
        ap.pack_files(source, out, 8)
    assert len(read_packs(out)) == 1
