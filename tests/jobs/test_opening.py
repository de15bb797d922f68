"""A task reads little more than its own share of JSON, and never makes a part of other types."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import arrowpack as ap
from tests.helpers import all_contents, need
from tests.remedies.advice import TINY

pytestmark = pytest.mark.filterwarnings("ignore:Planning a window at a time")
ROWS = 400
LATE = 215
"""A row that is among the first rows of no unit."""


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr("arrowpack.jobs.opening.SAMPLE_BYTES", 0)
    monkeypatch.setattr("arrowpack.jobs.opening.MIN_HEAD_BYTES", 64)


def lines_of(rows):
    return "".join(row if isinstance(row, str) else json.dumps(row) + "\n" for row in rows).encode()


def token_rows():
    return [{"input_ids": [row] * (1 + row % 9), "meta": {"n": row}} for row in range(ROWS)]


def text_rows():
    return [{"text": "a b " * (1 + row % 9)} for row in range(ROWS)]


@pytest.fixture
def job(tmp_path):
    """Runs a job on `rows.jsonl`, which has several units in each of several shards."""

    def run(task, to="out", **how):
        how |= {"task": task, "shard_size": 1000, "window": 250}
        source = tmp_path / "rows.jsonl"
        if "tokenizer" in how:
            return ap.prepare(source, tmp_path / to, 64, **how)
        return ap.pack_files(source, tmp_path / to, 64, **how)

    return run


def require_bytes_of_one_job(job, tmp_path, **how):
    for number in (2, 0, 1):
        job((number, 3), **how)
    job(None, "whole", **how)
    assert all_contents(tmp_path / "out") == all_contents(tmp_path / "whole")


def errors_of_tasks(job, **how):
    errors = []
    for number in range(3):
        try:
            job((number, 3), **how)
        except ValueError as error:
            errors.append(str(error))
    return errors


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts the bytes that Linux reads")
@pytest.mark.parametrize(("files", "suffix"), [(1, ".jsonl"), (32, ".jsonl.gz"), (32, ".json")])
def test_a_task_that_starts_alone_reads_little_more_than_its_share(
    tmp_path, monkeypatch, files, suffix
):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    monkeypatch.setattr("arrowpack.jobs.opening.MIN_HEAD_BYTES", 1 << 14)
    rows = [{"input_ids": [1, 2, 3], "text": "x" * 2000}] * (16_000 // files)
    data = json.dumps(rows).encode() if suffix == ".json" else lines_of(rows)
    if suffix.endswith(".gz"):
        data = gzip.compress(data, compresslevel=0)
    (source := tmp_path / "rows").mkdir()
    for number in range(files):
        (source / f"{number}{suffix}").write_bytes(data)
    size = files * len(data)

    how = {"columns": ["input_ids"], "shard_size": size // 6 // 32, "window": 1000, "task": (3, 32)}
    ap.pack_files(source, tmp_path / "loads_the_code", 64, **how)
    before = bytes_read()
    assert ap.pack_files(source, tmp_path / "out", 64, **how).sequences
    assert bytes_read() - before < 0.4 * size


@pytest.mark.parametrize("how", [{}, {"holdout": 0.3}], ids=str)
def test_bad_rows_and_units_without_rows_give_the_bytes_of_one_job(job, tmp_path, how):
    rows = token_rows()
    rows[0] = rows[LATE] = rows[-1] = "{\n"
    rows[100] = "\n" * 4000
    rows[300] = json.dumps(rows[300]) + " " * 4000 + "\n"
    (tmp_path / "rows.jsonl").write_bytes(lines_of(rows))
    require_bytes_of_one_job(job, tmp_path, max_bad_rows=3, **how)


def test_a_column_that_only_later_rows_have_can_be_selected(job, tmp_path):
    rows = token_rows()
    rows[LATE]["rare"] = 1
    (tmp_path / "rows.jsonl").write_bytes(lines_of(rows))
    require_bytes_of_one_job(job, tmp_path, columns=["input_ids", "rare"])


@pytest.mark.parametrize(
    ("late", "says"),
    [
        ({"rare": 1}, "'rare' with the type int64"),
        ({"meta": {"n": 0.5}}, "'meta' with the type struct<n: double>"),
        ({"meta": {"key": "a"}}, "'meta' with the type struct<key: string, n: int64>"),
    ],
)
def test_a_later_row_that_changes_the_schema_stops_its_task(job, tmp_path, late, says):
    rows = token_rows()
    rows[LATE] |= late
    (tmp_path / "rows.jsonl").write_bytes(lines_of(rows))
    [error] = errors_of_tasks(job)
    assert says in error
    with pytest.raises(ValueError, match="isn't finished"):
        ap.PackedDataset(tmp_path / "out")

    assert job(None, overwrite=True).sequences == ROWS
    shutil.rmtree(tmp_path / "out")
    require_bytes_of_one_job(job, tmp_path, columns=["input_ids"])


def test_mixed_types_are_reported_with_their_row(job, tmp_path):
    rows = token_rows()
    rows[LATE]["meta"] = "text"
    (tmp_path / "rows.jsonl").write_bytes(lines_of(rows))
    [error] = errors_of_tasks(job)
    assert f"both objects and text, from row {LATE} on" in error


@pytest.mark.slow
@pytest.mark.parametrize("late", [{"text": "a", "url": "b"}, {"prompt": "a", "completion": "b"}])
def test_a_later_row_of_text_with_other_columns_stops_its_task(job, tmp_path, late):
    need("transformers")
    rows = text_rows()
    (tmp_path / "rows.jsonl").write_bytes(lines_of(rows))
    require_bytes_of_one_job(job, tmp_path, tokenizer=TINY)

    shutil.rmtree(tmp_path / "out")
    rows[LATE] = late
    (tmp_path / "rows.jsonl").write_bytes(lines_of(rows))
    [error] = errors_of_tasks(job, tokenizer=TINY)
    assert any(f"the column {name!r}" in error for name in late.keys() - {"text"})
    assert job(None, tokenizer=TINY, overwrite=True).sequences == ROWS
