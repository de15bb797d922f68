"""A source that changes under a job is an error, and no part that read it is kept."""

import os
import time
from concurrent.futures import Executor, ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.sources.listing import Source
from tests.helpers import CORPUS, SMALL, need, read_packs

ROWS = CORPUS.select(["input_ids"])
REVERSED = ROWS.take(pa.array(range(len(ROWS)))[::-1])
CHANGED = "in.* was changed or removed while the job ran"
pytestmark = pytest.mark.filterwarnings("ignore:Planning a window at a time")


def save(table, location):
    source = Source.parse(location)
    with source.filesystem.open_output_stream(source.path) as file:
        if source.path.endswith(".parquet"):
            pq.write_table(table, file, row_group_size=45)
        else:
            file.write(table.to_pandas().to_json(orient="records", lines=True).encode())


class Changing(Executor):
    """Runs tasks one by one, and calls `change` once, when the first part is finished."""

    def __init__(self, executor, folder, change):
        self.executor, self.folder, self.change = executor, folder, change

    def submit(self, *args):
        if self.change and list(self.folder.glob("part-*")):
            self.change()
            self.change = None
        future = self.executor.submit(*args)
        future.exception()
        return future


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as threads:
        yield threads


def assert_refused_and_resumes(source, out, executor, wait=0):
    save(ROWS, source)
    time.sleep(wait)
    changing = Changing(executor, out, lambda: save(REVERSED, source))
    with pytest.raises(ValueError, match=CHANGED):
        ap.pack_files(source, out, 64, executor=changing, **SMALL)
    assert [part.name for part in out.glob("part-*")] == ["part-00000.parquet"]
    ap.pack_files(source, out, 64, **SMALL)
    rows = ap.unpack(read_packs(out))["input_ids"].to_pylist()
    assert sorted(rows) == ROWS["input_ids"].to_pylist()


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_a_file_that_is_replaced(tmp_path, pool, name):
    assert_refused_and_resumes(tmp_path / name, tmp_path / "out", pool)


@pytest.mark.slow
def test_a_file_that_is_replaced_under_dask(tmp_path, cluster):
    with need("distributed").Client(cluster, set_as_default=False) as client:
        executor = client.get_executor(pure=False)
        assert_refused_and_resumes(tmp_path / "in.parquet", tmp_path / "out", executor)


def test_a_file_that_is_removed(tmp_path, pool):
    save(ROWS, source := tmp_path / "in.parquet")
    changing = Changing(pool, tmp_path / "out", source.unlink)
    with pytest.raises(ValueError, match=CHANGED):
        ap.pack_files(source, tmp_path / "out", 64, executor=changing, **SMALL)


@pytest.mark.parametrize("window", [700, "all"])
def test_a_file_that_changes_after_it_was_read(corpus, tmp_path, pool, window):
    first = corpus / "0.parquet"
    changing = Changing(pool, tmp_path / "out", lambda: os.utime(first, (1, 1)))
    with pytest.raises(ValueError, match=r"0\.parquet was changed"):
        ap.pack_files(
            corpus, tmp_path / "out", 64, executor=changing, window=window, shard_size=2000
        )
    assert (tmp_path / "out" / "UNFINISHED.parquet").exists()


def test_a_file_without_a_time_is_compared_by_its_content(tmp_path, pool):
    source = f"fsspec+memory://{tmp_path.name}/in.jsonl"
    save(ROWS, source)
    assert Source.parse(source).files()[0].modified_ns is None
    swapped = pa.concat_tables([ROWS[:-2], ROWS[-1:], ROWS[-2:-1]])
    changing = Changing(pool, tmp_path / "out", lambda: save(swapped, source))
    with pytest.raises(ValueError, match=CHANGED):
        ap.pack_files(source, tmp_path / "out", 64, executor=changing, **SMALL)
