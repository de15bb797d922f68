"""No program takes an unfinished folder for a finished one."""

import json

import pyarrow.parquet as pq
import pytest
from datasets import load_dataset

import arrowpack as ap
from arrowpack.storage.manifest import Manifest
from tests.helpers import CORPUS, SMALL, contents, need
from tests.storage.test_format import identities


def with_datasets(folder):
    return len(load_dataset(str(folder), split="train", cache_dir=str(folder.parent / "cache")))


def with_streaming(folder):
    rows = iter(load_dataset(str(folder), split="train", streaming=True))
    next(rows)
    return 1 + sum(1 for _ in rows)


def with_pyarrow(folder):
    return len(pq.read_table(folder))


def with_polars(folder):
    return len(need("polars").read_parquet(f"{folder}/*.parquet"))


def with_duckdb(folder):
    return need("duckdb").sql(f"select count(*) from '{folder}/*.parquet'").fetchall()[0][0]


@pytest.fixture
def pack(tmp_path):
    """Packs rows of which the last is broken."""
    source = tmp_path / "rows.jsonl"
    lines = [json.dumps({"input_ids": ids}) for ids in CORPUS["input_ids"].to_pylist()]
    source.write_text("\n".join([*lines, "{"]))
    return lambda **how: ap.pack_files(source, tmp_path / "out", 64, workers=1, **SMALL | how)


@pytest.fixture
def stopped(pack, tmp_path):
    with pytest.raises(ValueError, match="row 600"):
        pack()
    assert (tmp_path / "out" / "part-00000.parquet").exists()
    return tmp_path / "out"


@pytest.mark.parametrize(
    "count", [with_datasets, with_streaming, with_pyarrow, with_polars, with_duckdb]
)
def test_a_reader_fails_until_the_job_is_finished(pack, stopped, count):
    finished = identities(stopped)
    with pytest.raises(Exception, match=r"UNFINISHED|Parquet magic|PAR1|generating the dataset"):
        count(stopped)
    report = pack(max_bad_rows=1)
    assert identities(stopped) > finished
    assert count(stopped) == report.packs


def test_a_stream_fails_before_its_first_row(stopped):
    with pytest.raises(ValueError, match="Parquet"):
        next(iter(load_dataset(str(stopped), split="train", streaming=True)))


@pytest.mark.parametrize("holdout", [None, 0.2])
@pytest.mark.parametrize("overwrite", [False, True])
def test_the_folder_is_unreadable_at_every_step(pack, tmp_path, monkeypatch, holdout, overwrite):
    """A kill can come after any write. So look at the folder after each."""
    out = tmp_path / "out"
    save = Manifest.save
    saved = []
    if overwrite:
        pack(max_bad_rows=1, holdout=holdout)

    def save_and_look(manifest, folder):
        save(manifest, folder)
        with pytest.raises(ValueError, match="UNFINISHED"):
            with_pyarrow(out)
        saved.append(folder)

    monkeypatch.setattr(Manifest, "save", save_and_look)
    report = pack(max_bad_rows=1, holdout=holdout, overwrite=overwrite)
    assert len(saved) >= 3
    assert with_pyarrow(out) == report.packs


def test_a_job_that_stopped_before_its_last_step_is_finished_by_the_same_call(pack, tmp_path):
    report = pack(max_bad_rows=1)
    (tmp_path / "out" / "UNFINISHED.parquet").write_text("unfinished")
    assert pack(max_bad_rows=1) == report
    assert with_pyarrow(tmp_path / "out") == report.packs


def test_an_export_does_not_replace_an_unfinished_job(stopped, corpus, tmp_path):
    ap.pack_files(corpus, tmp_path / "other", 64)
    before = contents(stopped)
    with pytest.raises(FileExistsError):
        ap.export(tmp_path / "other", stopped, "mds")
    assert contents(stopped) == before
