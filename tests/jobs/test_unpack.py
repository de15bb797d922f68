import pytest

import arrowpack as ap
from tests.helpers import CORPUS, SMALL, read_packs


@pytest.fixture(params=[700, "all"])
def packed(corpus, tmp_path, request, monkeypatch):
    monkeypatch.setattr("arrowpack.jobs.unpack.DEFAULT_SHARD_SIZE", 3000)
    how = SMALL | {"window": request.param, "overflow": "split", "row_index": "row"}
    ap.pack_files(corpus, tmp_path / "packed", 32, **how)
    return tmp_path / "packed"


@pytest.mark.parametrize("name", ["rows", "rows.parquet"])
def test_each_piece_becomes_a_row(cli, packed, tmp_path, name):
    assert cli("unpack", packed, tmp_path / name).code == 0
    assert read_packs(tmp_path / name).equals(ap.unpack(read_packs(packed)))
    assert "exists" in cli("unpack", packed, tmp_path / name).err


@pytest.mark.parametrize("name", ["rows", "rows.parquet"])
def test_row_index_gives_the_source_back(cli, packed, tmp_path, name):
    assert "600 rows" in cli("unpack", packed, tmp_path / name, "--row-index", "row").out
    assert read_packs(tmp_path / name).equals(CORPUS)
    assert not list(tmp_path.glob(".*"))


def test_keep_index(cli, packed, tmp_path):
    assert cli("unpack", packed, tmp_path / "rows", "--row-index", "row", "--keep-index").code == 0
    assert read_packs(tmp_path / "rows").equals(CORPUS.append_column("row", CORPUS["id"]))


def test_what_is_not_whole_or_not_packed_is_refused(cli, packed, corpus, tmp_path):
    (packed / "part-00001.parquet").unlink()
    assert "part-00001.parquet is missing" in cli("unpack", packed, tmp_path / "rows").err
    assert "0.parquet: The input has no column" in cli("unpack", corpus, tmp_path / "rows").err
    assert not (tmp_path / "rows").exists()
