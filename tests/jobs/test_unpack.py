import random

import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.unpack import unpack_files
from arrowpack.storage.target import Target
from tests.helpers import CORPUS, SMALL, read_packs, table_of


@pytest.fixture(params=[700, "all"])
def packed(corpus, tmp_path, request, monkeypatch):
    monkeypatch.setattr("arrowpack.jobs.unpack.DEFAULT_SHARD_SIZE", 3000)
    how = SMALL | {"window": request.param, "overflow": "split", "row_index": "row"}
    ap.pack_files(corpus, tmp_path / "packed", 32, **how)
    return tmp_path / "packed"


@pytest.mark.parametrize("name", ["rows", "rows.parquet"])
def test_each_piece_becomes_a_row(cli, packed, tmp_path, name):
    assert cli("unpack", packed, tmp_path / name, "--pieces").code == 0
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


def test_one_flipped_bit_in_a_part_is_always_an_error(packed, tmp_path):
    path, rng = packed / "part-00001.parquet", random.Random(0)
    data = path.read_bytes()
    for _ in range(200):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(changed)
        for source in (packed, path):
            with pytest.raises(ap.ArrowpackError, match=r"part-00001\.parquet has changed"):
                unpack_files(source, Target.parse(tmp_path / "rows"), None, False, Runner())


def test_a_single_file_has_page_checksums(cli, corpus, tmp_path):
    ap.pack_files(corpus, path := tmp_path / "packed.parquet", 64)
    chunk, data = pq.read_metadata(path).row_group(0).column(1), bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size // 2] ^= 1
    path.write_bytes(data)
    assert "CRC checksum" in cli("unpack", path, tmp_path / "rows").err


def test_a_stray_file_among_the_parts_is_refused(cli, packed, tmp_path):
    (packed / "part-00000 copy.parquet").write_bytes((packed / "part-00000.parquet").read_bytes())
    result = cli("unpack", packed, tmp_path / "rows", "--row-index", "row")
    assert result.code == 1
    assert "part-00000 copy" in result.err
    assert not (tmp_path / "rows").exists()


@pytest.mark.parametrize("lengths", [[1] * 50 + [3] * 50, [3] * 50 + [1] * 50, [1] * 100])
@pytest.mark.filterwarnings("ignore:Planning a window at a time")
def test_a_part_of_only_single_tokens(cli, tmp_path, lengths):
    pq.write_table(table_of(lengths), tmp_path / "in.parquet", row_group_size=50)
    ap.pack_files(tmp_path / "in.parquet", tmp_path / "out", 8, shard_size=1, row_index="row")
    assert cli("unpack", tmp_path / "out", tmp_path / "rows", "--row-index", "row").code == 0
    assert read_packs(tmp_path / "rows").equals(table_of(lengths))


@pytest.mark.parametrize("source", ["all/a", "all", "all/a/*.parquet"])
def test_split_sequences_are_joined_by_the_index_of_their_job(cli, corpus, tmp_path, source):
    ap.pack_files(corpus, tmp_path / "all/a", 32, overflow="split", row_index="row")
    assert cli("unpack", tmp_path / source, tmp_path / "rows").code == 0
    assert read_packs(tmp_path / "rows").equals(CORPUS.append_column("row", CORPUS["id"]))


@pytest.mark.parametrize("source", ["all/a", "all", "all/a/*.parquet"])
def test_pieces_that_cannot_be_joined_must_be_asked_for(cli, corpus, tmp_path, source):
    ap.pack_files(corpus, tmp_path / "all/a", 32, overflow="split")
    result = cli("unpack", tmp_path / source, tmp_path / "rows")
    assert result.code == 1
    assert "pass --pieces" in result.err
    assert cli("unpack", tmp_path / source, tmp_path / "rows", "--pieces").code == 0
    assert len(read_packs(tmp_path / "rows")) > len(CORPUS)


@pytest.mark.parametrize("row_index", [None, "row"])
def test_a_part_of_one_plan_is_not_taken_for_whole_sequences(cli, corpus, tmp_path, row_index):
    how = SMALL | {"window": "all", "overflow": "split", "row_index": row_index}
    ap.pack_files(corpus, tmp_path / "all", 32, **how)
    part = tmp_path / "all/part-00000.parquet"
    assert "only some pieces" in cli("unpack", part, tmp_path / "rows").err
    assert cli("unpack", part, tmp_path / "rows", "--pieces").code == 0


@pytest.mark.parametrize("suffix", ["", ".parquet"])
def test_row_numbers_of_two_jobs_are_not_joined(cli, corpus, tmp_path, suffix):
    for name in "01":
        ap.pack_files(
            corpus / f"{name}.parquet", tmp_path / f"all/{name}{suffix}", 64, row_index="row"
        )
    result = cli("unpack", tmp_path / "all", tmp_path / "rows", "--row-index", "row")
    assert "from different jobs" in result.err
    assert cli("unpack", tmp_path / "all", tmp_path / "rows").code == 0
