"""Resuming, refusing and replacing."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import filelock
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.sources.listing import Source
from arrowpack.storage.manifest import Manifest
from arrowpack.storage.target import Target
from tests.helpers import CORPUS, SMALL, SMALL_FLAGS, contents, python, read_packs
from tests.interrupted import FINISHED_PARTS, run_interrupted


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pack(corpus, out):
    return lambda seq_length=64, to=out, **how: ap.pack_files(corpus, to, seq_length, **SMALL | how)


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("part-*")}


def is_finished(folder):
    return json.loads((folder / "_arrowpack.json").read_text())["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("window", [700, "all"])
def test_a_killed_job_resumes_from_its_finished_parts(cli, corpus, out, tmp_path, window):
    flags = ["--seq-length", 64, *SMALL_FLAGS, "--window", window]
    assert run_interrupted(signal.SIGKILL, "pack", corpus, out, *flags) == -signal.SIGKILL
    before = inodes(out)
    assert sorted(before) == FINISHED_PARTS
    assert not is_finished(out)
    assert cli("pack", corpus, out, *flags).code == 0
    assert inodes(out).items() > before.items()
    assert cli("pack", corpus, tmp_path / "fresh", *flags).code == 0
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.slow
def test_ctrl_c_stops_the_job_and_leaves_only_whole_parts(pack, corpus, out, tmp_path):
    flags = ["--seq-length", 64, *SMALL_FLAGS]
    assert run_interrupted(signal.SIGINT, "pack", corpus, out, *flags) == 130
    assert not is_finished(out)
    left = contents(out)
    assert left.keys() == {*FINISHED_PARTS, "_arrowpack.json", "UNFINISHED.parquet"}
    pack(to=tmp_path / "fresh")
    for name in FINISHED_PARTS:
        assert left[name] == (tmp_path / "fresh" / name).read_bytes()


@pytest.mark.parametrize("window", [700, "all"])
def test_a_second_run_repairs_what_is_missing_or_changed(pack, out, window):
    report, files, before = pack(window=window), contents(out), inodes(out)
    assert pack(window=window) == report
    assert inodes(out) == before
    (out / "part-00001.parquet").unlink()
    (out / "part-00002.parquet").write_bytes(b"PAR1x" + files["part-00002.parquet"][5:])
    assert pack(window=window) == report
    assert contents(out) == files
    assert inodes(out)["part-00000.parquet"] == before["part-00000.parquet"]


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_changed_options_or_inputs_need_overwrite(pack, corpus, tmp_path, name):
    to = tmp_path / name
    assert pack(to=to) == pack(to=to, overflow="truncate")
    with pytest.raises(FileExistsError, match="seq_length was 64, and is now 128"):
        pack(128, to)
    os.utime(corpus / "1.parquet", (0, 0))
    with pytest.raises(FileExistsError, match="changed"):
        pack(to=to)
    pack(128, to, overwrite=True, shard_size=10**6, window=10**6)
    assert read_packs(to).equals(ap.pack(CORPUS, 128, seed=0))


def test_overwrite_replaces_only_what_arrowpack_wrote(pack, out):
    pack()
    (out / "notes.jsonl").write_text("mine")
    with pytest.raises(FileExistsError, match=r"didn't write: notes\.jsonl"):
        pack()
    pack(128, overwrite=True)
    assert (out / "notes.jsonl").read_text() == "mine"

    foreign = out / "part-00099.parquet"
    pq.write_table(CORPUS, foreign)
    before = contents(out)
    for to in (out, foreign):
        with pytest.raises(FileExistsError, match="didn't write"):
            pack(to=to, overwrite=True)
    assert contents(out) == before


def test_a_destination_must_be_outside_the_source(corpus, tmp_path):
    (tmp_path / "link").symlink_to(corpus)
    for source, destination in [
        (corpus, corpus / "out"),
        (corpus, tmp_path / "link" / "out.parquet"),
        (corpus / "0.parquet", corpus / "0.parquet"),
        (f"{corpus}/**/*.parquet", corpus / "out"),
        (corpus, tmp_path),
    ]:
        with pytest.raises(ap.ArrowpackError, match="is inside the"):
            ap.pack_files(source, destination, 64, overwrite=True)
    assert len(contents(corpus)) == 3


def test_a_second_job_on_one_destination_is_refused(pack, corpus, out):
    rivals = []

    class Watching(ThreadPoolExecutor):
        def submit(self, *args):
            if not rivals:
                rivals.append(
                    python("-m", "arrowpack", "pack", corpus, out, "--seq-length", 8, "--overwrite")
                )
            return super().submit(*args)

    with Watching() as executor:
        assert pack(executor=executor).packs == len(read_packs(out))
    assert "Another job is writing" in rivals[0].stderr


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_full_disk_is_a_clear_error_and_can_be_resumed(pack, tmp_path, name):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    pack(to=tmp_path / "fresh")
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))  # writes past it fail alike
    try:
        with pytest.raises(OSError, match=r"Can't write .*run the same job again") as caught:
            pack(to=tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, ap.ArrowpackError)
    assert not (tmp_path / name).exists() or not is_finished(tmp_path / name)
    assert not list(tmp_path.rglob(".*"))
    pack(to=tmp_path / name)
    assert read_packs(tmp_path / name).equals(read_packs(tmp_path / "fresh"))


def test_a_damaged_manifest_needs_overwrite(pack, out):
    report = pack()
    (out / "_arrowpack.json").write_text("{")
    with pytest.raises(ap.ArrowpackError, match="is damaged"):
        pack()
    assert pack(overwrite=True) == report


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    pq.write_table(CORPUS, folder / "in.parquet", row_group_size=300)
    ap.pack_files(folder / "in.parquet", folder / "out", 64, **SMALL)
    return folder, (folder / "out" / "_arrowpack.json").read_text()


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


@given(st.data())
def test_any_change_to_a_manifest_is_read_or_refused(finished, data):
    folder, text = finished
    root = parent = [json.loads(text)]
    key = 0
    while isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 5)):
        parent = parent[key]
        key = data.draw(
            st.sampled_from(list(parent if isinstance(parent, dict) else range(len(parent))))
        )
    if parent is not root and data.draw(st.booleans()):
        del parent[key]
    else:
        parent[key] = data.draw(ANY_JSON | st.just("../part-00000.parquet"))
    (folder / "_arrowpack.json").write_text(json.dumps(root[0]))
    try:
        manifest = Manifest.load(Source.parse(folder))
    except ap.ArrowpackError as error:
        assert "_arrowpack.json" in str(error)  # noqa: PT017
    else:
        manifest.save(Target.parse(folder))
        assert [name for name in Manifest.load(Source.parse(folder)).parts if "/" in name] == []


def test_a_destination_of_another_file_system_is_not_a_local_folder(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = ap.pack_files(corpus, "fsspec+memory://x", 64)
    assert len(ap.PackedDataset("fsspec+memory://x")) == report.packs
    assert list(tmp_path.iterdir()) == [corpus]


@pytest.fixture
def failed(tmp_path, out):
    """A job on six files of JSON whose last line is bad. Gives its folder, and a way to run it."""
    (folder := tmp_path / "rows").mkdir()
    for number in range(6):
        lines = map(json.dumps, CORPUS.slice(100 * number, 100).to_pylist())
        (folder / f"{number}.jsonl").write_text("\n".join(lines) + "\n{oops" * (number == 5))

    def run(to=out, **how):
        return ap.pack_files(
            folder, to, 64, **{"shard_size": 5000, "workers": 1, "row_index": "row"} | how
        )

    with pytest.raises(ap.ArrowpackError, match=r"5\.jsonl: Can't read row 100.*parts are kept"):
        run()
    assert not is_finished(out)
    (folder / "5.jsonl").write_text((folder / "5.jsonl").read_text().removesuffix("{oops"))
    return folder, run


def stamps(folder):
    return {
        (path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("part-*")
    }


@pytest.mark.parametrize(
    ("change", "least_kept"),
    [
        (lambda text: text, 5),
        (lambda text: text.replace('"id": 350', '"id": 351'), 3),  # at equal size
        (lambda text: text.partition("\n")[2], 2),  # which moves all later row numbers
        (lambda text: text.replace('"id": 350', '"id": 0.5'), 0),  # and the column's type
    ],
)
def test_after_a_fix_only_the_parts_that_it_affects_are_made(
    failed, out, tmp_path, change, least_kept
):
    (folder, run), before = failed, stamps(out)
    if (text := change((folder / "3.jsonl").read_text())) != (folder / "3.jsonl").read_text():
        (folder / "3.jsonl").write_text(text)
    assert run() == run(tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")
    assert len(stamps(out) & before) >= least_kept

    (folder / "5.jsonl").write_text("")
    with pytest.raises(FileExistsError, match="has changed"):
        run()


def test_the_fix_may_be_another_option(failed, out):
    assert failed[1](columns=["input_ids"]).packs == len(read_packs(out))
    assert "id" not in read_packs(out).column_names


KILLED_WITH_WORKERS = """
import multiprocessing, os, sys, time, arrowpack as ap
from concurrent.futures import ProcessPoolExecutor

class Killing(ProcessPoolExecutor):
    def submit(self, *args):
        print(super().submit(os.getpid).result(), flush=True)
        os._exit(9)

def quiet():
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

ap.pack_files(*sys.argv[1:], 64, executor=Killing(1, multiprocessing.get_context("fork"), quiet))
"""


@pytest.mark.slow
@pytest.mark.skipif("sys.platform != 'linux'", reason="forks")
def test_a_worker_that_outlives_its_job_does_not_hold_the_lock(corpus, out):
    worker = int(python("-c", KILLED_WITH_WORKERS, corpus, out).stdout)
    try:
        assert ap.pack_files(corpus, out, 64).sequences == 600
    finally:
        os.kill(worker, signal.SIGKILL)


def test_without_flock_the_error_names_the_file_to_delete(pack, out, monkeypatch):
    monkeypatch.setattr("arrowpack.storage.claim.FileLock", filelock.SoftFileLock)
    out.mkdir()
    (out / ".arrowpack.lock").touch()
    with pytest.raises(OSError, match=f"delete {out}/.arrowpack.lock"):
        pack()
    (out / ".arrowpack.lock").unlink()
    assert pack().sequences == 600
