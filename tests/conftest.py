import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

import arrowpack as ap
from arrowpack import ArrowpackWarning
from tests.bounds import check_every_run
from tests.helpers import CORPUS, need, read_packs, shrink_blocks

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if os.environ.get("NUMBA_BOUNDSCHECK"):
    check_every_run()

# ARROWPACK_EXAMPLES scales every property test: 100 is the usual size.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("ARROWPACK_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path):
    """Support modules have no doctests, and importing one may need a peer that isn't installed."""
    if collection_path.suffix == ".py" and not collection_path.name.startswith("test_"):
        return True
    return None


def pytest_addoption(parser):
    """With these two, `.ci/run` runs each test once, although it runs pytest in two places."""
    parser.addoption("--record-passed", type=Path, help="write the passed tests to this file")
    parser.addoption("--leave-out", type=Path, help="leave out the tests that this file lists")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--record-passed"):
        passed = [report.nodeid for report in terminalreporter.getreports("passed")]
        path.write_text("\n".join(passed), encoding="utf-8")


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--leave-out"):
        left_out = set(path.read_text(encoding="utf-8").splitlines())
        items[:] = [item for item in items if item.nodeid not in left_out]
    for item in items:
        # Property tests draw tiny windows and tiny packs, which warn.
        if is_hypothesis_test(getattr(item, "obj", None)):
            item.add_marker(pytest.mark.filterwarnings("ignore:Planning a window at a time"))
            item.add_marker(pytest.mark.filterwarnings("ignore:Splitting left packs"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["ARROWPACK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def threads():
    """Sets pyarrow's thread count for one test."""
    before = pa.cpu_count()
    yield pa.set_cpu_count
    pa.set_cpu_count(before)


@pytest.fixture
def small_blocks(monkeypatch):
    """Sends small inputs down the paths of large ones: many blocks, threads and scattering."""
    shrink_blocks(monkeypatch)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit code, stdout and stderr."""
    from arrowpack.cli import main

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["arrowpack", *map(str, args)])
        with warnings.catch_warnings():
            warnings.simplefilter("always", ArrowpackWarning)
            with pytest.raises(SystemExit) as stopped:
                main()
        return Result(stopped.value.code, *capsys.readouterr())

    return run


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def corpus(tmp_path):
    """A folder of three Parquet files in small row groups. Together they hold `CORPUS`."""
    folder = tmp_path / "in"
    folder.mkdir()
    for number in range(3):
        rows = CORPUS.slice(200 * number, 200)
        pq.write_table(rows, folder / f"{number}.parquet", row_group_size=45)
    return folder


@pytest.fixture
def pack_source(tmp_path):
    """Packs a source into one file, and gives the packs in the order of `ap.pack`."""

    def pack(source, seq_length=64, **options):
        ap.pack_files(
            source, tmp_path / "out.parquet", seq_length, overwrite=True, seed=None, **options
        )
        return read_packs(tmp_path / "out.parquet")

    return pack


@pytest.fixture(scope="module")
def cluster():
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with need("distributed").LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **local
    ) as running:
        yield running


@pytest.fixture
def pads_rows():
    """A fixture, since a module's `filterwarnings` mark overrides that of its test."""
    warnings.filterwarnings("ignore", "No packed form is right")
