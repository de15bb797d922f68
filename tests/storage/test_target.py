"""Object stores as destinations, against a real S3 server."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.storage.pack_reader import PackReader
from arrowpack.storage.target import Target
from tests.helpers import CORPUS, SMALL, SMALL_FLAGS, contents, random_table
from tests.interrupted import FINISHED_PARTS, run_interrupted, run_killed
from tests.jobs.test_changed_source import assert_refused_and_resumes
from tests.jobs.test_task_races import FLAGS as TASK_FLAGS
from tests.jobs.test_task_races import run_an_unlucky_array
from tests.storage.s3 import KEY, LIMITED, SECRET, WEED, Server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not WEED, reason="needs SeaweedFS's weed")]
FLAGS = ["--seq-length", 64, *SMALL_FLAGS]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def name(tmp_path):
    return tmp_path.name


@pytest.fixture
def large(tmp_path):
    pq.write_table(random_table(6000, 40), tmp_path / "in.parquet", row_group_size=100)
    return tmp_path / "in.parquet"


def parts(s3, name):
    return {one: info.mtime_ns for one, info in s3.list(name).items() if one.startswith("part-")}


class Interfering(ThreadPoolExecutor):
    """Calls `action` when three tasks are done."""

    def __init__(self, action):
        super().__init__(1)
        self._action, self._count = action, 0

    def submit(self, *args):
        self._count += 1
        if self._count == 4:
            super().submit(lambda: (time.sleep(1), self._action()))
        return super().submit(*args)


@pytest.mark.parametrize("window", [700, "all"])
def test_every_command_gives_the_bytes_of_a_disk(cli, s3, corpus, tmp_path, name, window):
    for at in (lambda path: tmp_path / "here" / path, lambda path: s3.uri(f"{name}/{path}")):
        flags = [*FLAGS, "--window", window, "--row-index", "row"]
        for command in [
            ("pack", corpus, at("packed"), *flags),
            ("pack", corpus, at("packed"), *flags),
            ("pack", corpus, at("one.parquet"), *flags, "--scratch", tmp_path / "scratch"),
            ("pack", corpus, at("split"), *flags, "--holdout", 0.2),
            ("verify", corpus, at("packed")),
            ("verify", corpus, at("split")),
            ("unpack", at("packed"), at("rows"), "--row-index", "row"),
            ("export", at("packed"), at("mds"), "--format", "mds"),
            ("export", at("one.parquet"), at("bridge"), "--format", "bridge", "--drop", "labels"),
            (
                "export",
                at("packed"),
                at("m"),
                "--format=megatron",
                "--eod=0",
                "--drop=labels",
            ),
        ]:
            result = cli(*command)
            assert result.code == 0, result.err
            assert not any(secret in result.out + result.err for secret in (KEY, SECRET))
    here = tmp_path / "here"
    files = {
        str(one.relative_to(here)): one.read_bytes() for one in here.rglob("*") if one.is_file()
    }
    assert s3.contents(name) == files
    assert not contents(tmp_path / "scratch")
    loaded = [ap.PackedDataset(one, seed=0) for one in (s3.uri(f"{name}/packed"), here / "packed")]
    assert [list(pack["row"]) for pack in loaded[0]] == [list(pack["row"]) for pack in loaded[1]]


def test_a_killed_job_resumes(cli, s3, large, tmp_path, name):
    command = ["pack", large, s3.uri(name), *FLAGS]
    assert run_interrupted(signal.SIGKILL, *command) == -signal.SIGKILL
    assert "isn't finished" in cli("verify", large, s3.uri(name)).err
    before = parts(s3, name)
    assert sorted(before) == FINISHED_PARTS
    time.sleep(1)  # times are in whole seconds
    assert cli(*command).code == cli("pack", large, tmp_path / "fresh", *FLAGS).code == 0
    assert parts(s3, name).items() > before.items()
    assert s3.contents(name) == contents(tmp_path / "fresh")


def test_killed_and_repeated_tasks_give_the_bytes_of_a_disk(cli, s3, corpus, tmp_path, name):
    first = "pack", corpus, s3.uri(name), *TASK_FLAGS, "--task", "0/3"
    assert run_killed(15, *first) == -signal.SIGKILL
    assert "must be run: 0-2" in cli("inspect", s3.uri(name)).err
    assert "it has 3 tasks" in cli(*first[:-1], "0/2").err
    run_an_unlucky_array(corpus, s3.uri(name))
    assert cli("verify", corpus, s3.uri(name)).code == 0
    assert cli(*first).code == cli("pack", corpus, tmp_path / "fresh", *TASK_FLAGS).code == 0
    assert s3.contents(name) == contents(tmp_path / "fresh")


def test_an_outage_loses_no_finished_part(s3, large, tmp_path, name):
    small = {"window": 700, "shard_size": 20_000}
    with Interfering(s3.kill) as executor, pytest.raises(OSError, match="s3://bucket/") as caught:
        ap.pack_files(large, s3.uri(name), 64, executor=executor, **small)
    s3.start()
    assert isinstance(caught.value, ap.ArrowpackError)
    before = parts(s3, name)
    assert len(before) == 3
    assert ap.pack_files(large, s3.uri(name), 64, **small) == ap.pack_files(
        large, tmp_path / "fresh", 64, **small
    )
    assert parts(s3, name).items() > before.items()
    assert s3.contents(name) == contents(tmp_path / "fresh")


def test_a_second_job_takes_over_unless_it_is_refused(s3, corpus, tmp_path, name):
    refused = []

    def rival():
        with pytest.raises(FileExistsError) as caught:
            ap.pack_files(corpus, s3.uri(name), 128, **SMALL)
        refused.append(caught)

    with Interfering(rival) as executor:
        ap.pack_files(corpus, s3.uri(name), 64, executor=executor, **SMALL)
    assert len(refused) == 1

    def replacing():
        ap.pack_files(corpus, s3.uri(f"{name}2"), 128, overwrite=True, **SMALL)

    with Interfering(replacing) as executor, pytest.raises(OSError, match="taken over"):
        ap.pack_files(corpus, s3.uri(f"{name}2"), 64, executor=executor, **SMALL)
    ap.pack_files(corpus, tmp_path / "fresh", 128, **SMALL)
    assert s3.contents(f"{name}2") == contents(tmp_path / "fresh")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("window", [700, "all"])
def test_dask_workers_need_only_the_store(cli, s3, cluster, name, window):
    s3.client.create_dir(f"bucket/{name}/in")
    pq.write_table(CORPUS, f"bucket/{name}/in/0.parquet", row_group_size=45, filesystem=s3.client)
    source, packed = s3.uri(f"{name}/in"), s3.uri(f"{name}/out")
    flags = [*FLAGS, "--window", window, "--scheduler", cluster.scheduler_address]
    assert cli("pack", source, packed, *flags).code == cli("verify", source, packed).code == 0
    manifest = s3.read(f"{name}/out/_arrowpack.json").decode()
    assert json.loads(manifest)["inputs"][0]["path"] == f"s3://bucket/{name}/in/0.parquet"
    assert KEY not in manifest
    assert "inside the source" in cli("pack", source, s3.uri(f"{name}/in/out"), *FLAGS).err


def test_errors_hold_no_credentials(cli, s3, corpus, name):
    for uri in (
        s3.uri(name, "12/wrong"),
        s3.uri(name) + "&nonsense=1",
        s3.uri(name).replace("s3:", "s4:"),
    ):
        for command in (("pack", corpus, uri, *FLAGS), ("pack", uri, corpus / "x", *FLAGS)):
            result = cli(*command)
            assert result.code == 1
            assert f"://bucket/{name}" in result.err
            assert not any(secret in result.err for secret in (KEY, "wrong", "secret"))


def test_a_file_or_folder_that_failed_does_not_look_whole(s3, name, monkeypatch):
    monkeypatch.setattr("arrowpack.storage.target._UPLOAD_BYTES", 1 << 20)
    target = Target.parse(s3.uri(name))

    def fill(fails):
        with target.new_folder(target) as folder:
            with folder.child("part-00000.parquet").create() as file:
                pq.write_table(CORPUS, file)
            with folder.child("_large").create() as file:
                file.write(b"x" * 12_000_000)
                if fails:
                    raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill(True)
    assert "_large" not in s3.list(name)
    with pytest.raises(pa.ArrowInvalid):
        pq.read_table(f"bucket/{name}", filesystem=s3.client)
    target.require_unused()
    fill(False)
    assert pq.read_table(f"bucket/{name}", filesystem=s3.client) == CORPUS
    assert s3.read(f"{name}/_large") == b"x" * 12_000_000


def test_credentials_for_one_prefix_are_enough(cli, s3, corpus):
    out, rows, single = (
        s3.uri(f"teams/ours/{name}", key=LIMITED) for name in ("out", "rows", "one.parquet")
    )
    for command in (
        ["pack", corpus, out, *FLAGS],
        ["pack", corpus, single, *FLAGS],
        ["verify", corpus, out],
        ["unpack", out, rows],
    ):
        result = cli(*command)
        assert result.code == 0, result.err
    assert cli("pack", corpus, s3.uri("teams/other/out", key=LIMITED), *FLAGS).code == 1


def test_a_mix_reads_ahead(s3, large, tmp_path, name, monkeypatch):
    monkeypatch.setattr("arrowpack.jobs.pack.parts.PACKS_ROW_GROUP_BYTES", 20_000)
    places = s3.uri(name), tmp_path / "out"
    for place in places:
        ap.pack_files(large, place, 64)
    remote, local = (ap.Mix({"a": place}, [(1500, {"a": 1})], lanes=2) for place in places)
    expected, waited, read = [pack["id"].tolist() for pack in local], [], PackReader.row_group

    def recording(*args):
        waited.append(threading.current_thread() is threading.main_thread())
        return read(*args)

    monkeypatch.setattr(PackReader, "row_group", recording)
    assert [pack["id"].tolist() for pack in remote] == expected
    assert sum(waited) < len(waited) / 3
    assert KEY not in remote.origin(0).part


def test_readers_take_a_parent_folder_or_a_glob(s3, cli, corpus, tmp_path, name):
    for number in range(2):
        ap.pack_files(corpus / f"{number}.parquet", s3.uri(f"{name}/all/{number}"), 64)
    saved = Target.of(s3.uri(f"{name}/all/2.parquet"), None)
    with saved.create() as file:
        pq.write_table(ap.pack(CORPUS[400:], 64), file)
    for source in (s3.uri(f"{name}/all"), s3.uri(f"{name}/all/*")):
        dataset = ap.PackedDataset(source)
        for packs in (dataset, ap.Mix({"a": source}, [(len(dataset), {"a": 1})])):
            assert sorted(row for pack in packs for row in pack["id"]) == list(range(600))
    assert "600 rows" in cli("unpack", source, tmp_path / "rows").out
    Target.of(s3.uri(f"{name}/all/3"), None).mark_unfinished()
    result = cli("inspect", source)
    assert "all/3 isn't finished" in result.err
    assert KEY not in result.err


def test_other_programs_fail_on_an_unfinished_folder(s3, tmp_path, name):
    rows = [{"input_ids": ids} for ids in CORPUS["input_ids"].to_pylist()]
    source = tmp_path / "rows.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows) + "{")
    with pytest.raises(ValueError, match="row 600"):
        ap.pack_files(source, s3.uri(name), 64, workers=1, **SMALL)
    finished = parts(s3, name)
    assert "part-00000.parquet" in finished
    with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
        pq.read_table(f"bucket/{name}", filesystem=s3.client)

    report = ap.pack_files(source, s3.uri(name), 64, max_bad_rows=1, **SMALL)
    assert parts(s3, name).items() > finished.items()
    assert len(pq.read_table(f"bucket/{name}", filesystem=s3.client)) == report.packs


@pytest.mark.filterwarnings("ignore:Planning a window at a time")
@pytest.mark.parametrize("file", ["in.parquet", "in.jsonl"])
def test_a_source_that_is_replaced_on_the_store_is_an_error(s3, tmp_path, name, file):
    with ThreadPoolExecutor(1) as pool:  # the store counts time in seconds
        assert_refused_and_resumes(s3.uri(f"{name}/{file}"), tmp_path / "out", pool, wait=1.1)
