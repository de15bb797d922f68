"""The output in other engines, and the job on real clusters."""

import re
import signal
import sys
import time

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.storage.claim import claimed
from arrowpack.storage.target import Target
from tests.helpers import CORPUS, SMALL, SMALL_FLAGS, contents, examples, need, read_packs, table_of
from tests.interrupted import interrupt_a_part


@pytest.fixture
def out(corpus, tmp_path):
    pq.write_table(table_of([0] * 5000), corpus / "1a.parquet")  # gives a part with no packs
    ap.pack_files(corpus, tmp_path / "out", 64, **SMALL)
    assert 0 in [pq.read_metadata(path).num_rows for path in (tmp_path / "out").glob("part-*")]
    return tmp_path / "out"


def test_datasets_loads_the_folder(out, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    how = {"split": "train", "cache_dir": tmp_path / "cache"}
    for loaded in (
        datasets.load_dataset(str(out), **how),
        datasets.load_dataset("parquet", data_files=f"{out}/*.parquet", **how),
    ):
        assert loaded.to_list() == read_packs(out).to_pylist()


def test_pyarrow_duckdb_and_polars_load_it(out):
    expected, parts = read_packs(out).to_pylist(), f"{out}/*.parquet"
    assert pq.read_table(out).to_pylist() == expected
    assert pa.table(need("duckdb").read_parquet(parts)).to_pylist() == expected
    assert need("polars").read_parquet(parts).to_dicts() == expected


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    builder = need("pyspark.sql").SparkSession.builder.master("local[2]")
    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with builder.config(map=settings).getOrCreate() as session:
            yield session


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Spark leaves sockets open
def test_spark_loads_it(spark, out):
    loaded = [row.asDict() for row in spark.read.parquet(str(out)).collect()]
    assert sorted(loaded, key=str) == sorted(read_packs(out).to_pylist(), key=str)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_documented_spark_recipe(spark, corpus, tmp_path, monkeypatch):
    [recipe] = [code for code in examples("docs/reference/files.md") if "mapInArrow" in code]
    corpus.rename(tmp_path / "tokens")
    exec(re.sub(r'"(tokens|packed)/?"', rf'"{tmp_path}/\1"', recipe), {"spark": spark})
    rows = ap.unpack(pq.read_table(tmp_path / "packed")).sort_by("id")
    assert rows.to_pylist() == CORPUS.to_pylist()
    dataset = ap.PackedDataset(tmp_path / "packed")
    assert sorted(row for pack in dataset for row in pack["id"]) == CORPUS["id"].to_pylist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # so does Dask
@pytest.mark.parametrize("window", [700, "all"])
def test_the_command_runs_on_dask(cli, cluster, corpus, tmp_path, window):
    flags = ["--seq-length", 64, *SMALL_FLAGS, "--window", window]
    assert cli("pack", corpus, tmp_path / "here", *flags).code == 0
    address = cluster.scheduler_address
    assert cli("pack", corpus, tmp_path / "there", *flags, "--scheduler", address).code == 0
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_dask_task_outlives_a_job_that_failed(cluster, tmp_path):
    from arrowpack.jobs.runner import Runner, Task

    def slow(tick):
        (tmp_path / "started").touch()
        time.sleep(1)
        (tmp_path / "ended").touch()

    def bad(tick):
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        raise ValueError("bad row")

    with (
        need("distributed").Client(cluster) as client,
        claimed(Target.parse(tmp_path), True) as claim,
    ):
        runner = Runner(executor=client.get_executor(pure=False))
        runner.claim = claim
        with pytest.raises(ValueError, match="bad row"):
            runner.run("", [Task(slow, 1), Task(bad, 1)])
        assert (tmp_path / "ended").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_dask_workers_get_the_callers_tokenizer(cluster, tmp_path):
    tokenizer = need("transformers").AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(["qqzz"])  # which no worker could load by name
    pq.write_table(pa.table({"text": ["qqzz"] * 4}), tmp_path / "in.parquet", row_group_size=1)
    with need("distributed").Client(cluster) as client:
        how = {"tokenizer": tokenizer, "shard_size": 1, "executor": client.get_executor(pure=False)}
        ap.prepare(tmp_path / "in.parquet", tmp_path / "out", 2, window="all", **how)
    assert read_packs(tmp_path / "out")["input_ids"].to_pylist() == [[50257, 50256]] * 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_dask_worker_is_killed_in_mid_job(cli, cluster, corpus, tmp_path):
    flags = ["--seq-length", 64, *SMALL_FLAGS]
    with need("distributed").Client(cluster) as client:
        client.run(interrupt_a_part, signal.SIGKILL, marker=tmp_path / "killed")
    address = cluster.scheduler_address
    assert cli("pack", corpus, tmp_path / "there", *flags, "--scheduler", address).code == 0
    assert (tmp_path / "killed").exists()
    assert cli("pack", corpus, tmp_path / "here", *flags).code == 0
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
