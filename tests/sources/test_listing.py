import json

import fsspec
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

import arrowpack as ap
from arrowpack.options import Options
from arrowpack.sources.base import File
from arrowpack.sources.parquet import Parquet
from arrowpack.storage.manifest import inputs_of
from arrowpack.storage.settings import Settings
from tests.helpers import CORPUS, need, table_of

EXPECTED = ap.pack(CORPUS, 64).to_pylist()
LINES = [json.dumps(row) for row in CORPUS.to_pylist()]


def test_files_folders_globs_and_uris(pack_source, corpus):
    for litter in ("_SUCCESS", ".0.parquet.crc", "1.parquet.crc", "README.md"):
        (corpus / litter).write_text("not data")
    for source in (
        corpus,
        sorted(corpus.glob("*.parquet")),
        f"{corpus}/*.parquet",
        f"{corpus.parent}/i*/**/[0-2].parquet",
        corpus.as_uri(),
        f"{corpus.as_uri()}/*",
    ):
        assert pack_source(source).to_pylist() == EXPECTED


def test_a_file_that_cannot_be_read_is_refused_by_name(pack_source, corpus):
    (corpus / "more.csv").touch()
    with pytest.raises(ap.ArrowpackError, match=r"more\.csv"):
        pack_source(corpus)


def test_a_saved_dataset_is_read_without_its_cache_files(pack_source, tmp_path):
    DatasetDict(train=Dataset(CORPUS)).save_to_disk(tmp_path / "in", num_shards={"train": 3})
    Dataset.load_from_disk(tmp_path / "in/train").map(dict)
    assert len(list(tmp_path.glob("in/train/cache-*.arrow"))) == 1
    assert pack_source(tmp_path / "in/train").to_pylist() == EXPECTED
    with pytest.raises(ap.ArrowpackError, match="holds the splits train"):
        pack_source(tmp_path / "in")


def test_columns_may_differ_in_order_and_integer_width(pack_source, corpus):
    kinds = {
        "labels": pa.large_list(pa.int32()),
        "id": pa.uint8(),
        "input_ids": pa.list_(pa.uint16()),
    }
    pq.write_table(CORPUS[:200].select(list(kinds)).cast(pa.schema(kinds)), corpus / "0.parquet")
    (corpus / "2.parquet").unlink()
    (corpus / "2.jsonl").write_text("\n".join(LINES[400:]))
    assert pack_source(corpus).to_pylist() == EXPECTED


@pytest.mark.parametrize(
    "rows",
    [CORPUS[400:].drop_columns("id"), CORPUS[400:].set_column(0, "id", [[0.5] * 200])],
    ids=["missing", "float"],
)
def test_other_differences_name_both_files(pack_source, corpus, rows):
    pq.write_table(rows, corpus / "2.parquet")
    with pytest.raises(ap.ArrowpackError, match=r"(?=.*'id')(?=.*0\.parquet)(?=.*2\.parquet)"):
        pack_source(corpus)
    assert pack_source(corpus, columns=["input_ids"]).equals(
        ap.pack(CORPUS.select(["input_ids"]), 64)
    )


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (["nothing"], FileNotFoundError, "no file or folder"),
        (["*.arrow"], FileNotFoundError, "no data file"),
        (["", "1.parquet"], ValueError, "twice"),
        (["../notes.txt"], ValueError, "format of .* is unknown"),
    ],
)
def test_bad_sources(pack_source, corpus, source, kind, message):
    (corpus.parent / "notes.txt").touch()
    with pytest.raises(kind, match=message):
        pack_source([corpus / name for name in source])


def test_a_file_of_no_rows(pack_source, tmp_path):
    pq.write_table(table_of([]), tmp_path / "in.parquet")
    assert pack_source(tmp_path / "in.parquet").equals(ap.pack(table_of([]), 64))


@pytest.mark.parametrize("pattern", ["?.parquet", "[012].parquet", "", "*"])
def test_a_uri_means_the_same_as_its_path(pack_source, corpus, pattern):
    folder = corpus.rename(corpus.with_name("my data #1"))
    for uri in (f"file://{folder}", folder.as_uri()):
        assert pack_source(f"{uri}/{pattern}").to_pylist() == EXPECTED


@pytest.mark.parametrize(
    ("train", "test", "glob"),
    [
        ("data/train-00000.parquet", "data/test-00000.parquet", "data/train*"),
        ("train/0.parquet", "test/0.parquet", "train/**"),
    ],
)
def test_a_mix_of_splits_is_refused_with_the_glob(pack_source, tmp_path, train, test, glob):
    for name, rows in ((train, CORPUS), (test, CORPUS[:5])):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, tmp_path / "in" / name)
    with pytest.raises(ap.ArrowpackError, match="test and train") as caught:
        pack_source(tmp_path / "in")
    assert f"'{tmp_path}/in/{glob}'" in str(caught.value)
    assert pack_source(f"{tmp_path}/in/{glob}").to_pylist() == EXPECTED


def test_a_cache_of_datasets_is_refused_once_it_holds_rows_twice(pack_source, corpus, tmp_path):
    dataset = Dataset.from_parquet(f"{corpus}/*.parquet", cache_dir=tmp_path / "cache")
    assert dataset.map(dict).cache_files != dataset.cache_files
    for source in (tmp_path / "cache", f"{tmp_path}/cache/**/*.arrow"):
        with pytest.raises(ap.ArrowpackError, match=r"cache files .* save_to_disk"):
            pack_source(source)


@pytest.mark.parametrize(
    ("marker", "name"),
    [("_delta_log/00000.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")],
)
@pytest.mark.parametrize("source", ["", "table", "table/data", "table/data/*.parquet"])
def test_a_table_with_a_log_is_refused(pack_source, corpus, tmp_path, marker, name, source):
    (tmp_path / "lake" / "table" / marker).parent.mkdir(parents=True)
    (tmp_path / "lake" / "table" / marker).write_text("{}")
    corpus.rename(tmp_path / "lake" / "table" / "data")
    with pytest.raises(ap.ArrowpackError, match=f"table is an? {name} table.* write plain Parquet"):
        pack_source(f"{tmp_path}/lake/{source}")


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_change_is_noticed_in_a_file_without_a_modification_time(tmp_path, name):
    memory, uri = fsspec.filesystem("memory"), f"fsspec+memory://{tmp_path.name}/in.jsonl"
    memory.pipe(f"/{tmp_path.name}/in.jsonl", b'{"input_ids": [1]}')
    assert ap.pack_files(uri, tmp_path / name, 8) == ap.pack_files(uri, tmp_path / name, 8)
    memory.pipe(f"/{tmp_path.name}/in.jsonl", b'{"input_ids": [2]}')
    with pytest.raises(FileExistsError, match="changed"):
        ap.pack_files(uri, tmp_path / name, 8)


def test_azure_is_refused_as_a_destination_before_any_request(corpus, monkeypatch):
    monkeypatch.setattr("arrowpack.sources.listing.open_uri", pytest.fail)
    with pytest.raises(ValueError, match="Azure can't be a destination"):
        ap.pack_files(corpus, "abfs://container/packed", 64)


def test_the_sha256_that_the_hub_lists_is_used(monkeypatch):
    """The Hub's own file system, on a listing that is given to it."""
    hub = need("huggingface_hub")
    lfs = hub.hf_api.BlobLfsInfo(size=5, sha256="listed", pointer_size=1)
    monkeypatch.setattr(hub.HfFileSystem, "info", lambda *_: {"lfs": lfs})
    filesystem = pafs.PyFileSystem(
        pafs.FSSpecHandler(hub.HfFileSystem(endpoint="http://127.0.0.1:1"))
    )
    file = File("hf://a", 5, None, Parquet(), "datasets/a/b/c.parquet", filesystem)
    [found] = inputs_of([file], Settings(Options(64), None, 1))
    assert found.sha256 == "listed"
