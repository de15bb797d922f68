import importlib
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROOT = Path(__file__).resolve().parents[1]


ONLY_OURS = [
    *(f"ignore::{kind}Warning" for kind in ("User", "Deprecation", "Future")),
    "error::arrowpack.ArrowpackWarning",
]
"""Filters for tests of other libraries' trainers and models, which warn a lot."""


PADS_ROWS = pytest.mark.usefixtures("pads_rows")
"""For tests that also run on models for which `for_model` warns that it pads."""


def need(module):
    """Import a peer. `./scripts/test --all` installs them all, so there a missing one fails."""
    if os.environ.get("ARROWPACK_ALL_TESTS"):
        return importlib.import_module(module)
    return pytest.importorskip(module, reason=f"{module} comes with ./scripts/test --all")


def shared(name):
    """A file of the public data that is kept beside the checkout. CI must have it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        required = os.environ.get("ARROWPACK_ALL_TESTS") and os.environ.get("CI")
        (pytest.fail if required else pytest.skip)(f"../shared/data/{name} is absent")
    return path


def shrink_blocks(monkeypatch):
    monkeypatch.setattr("arrowpack.core.columns.copying.blocks.BLOCK_BYTES", 200)
    monkeypatch.setattr("arrowpack.core.columns.copying.gather.CACHED_BYTES", 0)
    monkeypatch.setattr("arrowpack.core.columns.copying.scatter._SLAB_BYTES", 60)
    monkeypatch.setattr("arrowpack.core.columns.sequences._THREADED_ROWS", 4)


def lists(lengths, values):
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), values)


def table_of(lengths):
    """Rows of these lengths in which every token is unique, with a column of each role."""
    tokens = np.arange(1, np.sum(lengths, dtype=np.int64) + 1)
    return pa.table(
        {
            "id": np.arange(len(lengths)),
            "input_ids": lists(lengths, tokens.astype(np.int32)),
            "labels": lists(lengths, -tokens - 100),
        }
    )


def random_table(rows, longest, seed=0):
    return table_of(np.random.default_rng(seed).integers(1, longest + 1, rows))


CORPUS = random_table(600, 40)
SMALL = {"window": 700, "shard_size": 2000}
"""Cuts `CORPUS` into several parts of several windows."""
SMALL_FLAGS = ["--window", 700, "--shard-size", 2000]


def read_packs(path):
    files = sorted(path.glob("part-*.parquet")) if path.is_dir() else [path]
    return pa.concat_tables(pq.read_table(file) for file in files)


def assert_groups_are_whole(packed, table, chosen):
    """A row that continues a group comes straight after the group's previous piece."""
    if chosen.get("group_by") is None:
        return
    keys, packs = table[chosen["group_by"]].to_pylist(), packed["id"].to_pylist()
    before = {row: pack[at - 1] for pack in packs for at, row in enumerate(pack) if at}
    for earlier, row in pairwise(sorted(row for pack in packs for row in pack)):
        if keys[row] is not None and len(set(keys[earlier : row + 1])) == 1:
            assert before.get(row) == earlier


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def all_contents(folder):
    """The bytes of the files at any depth, by their paths in the folder."""
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def histogram(name):
    """The lengths of a public data set, shuffled."""
    lengths, counts = np.loadtxt(shared(f"histograms/{name}.csv"), int, delimiter=",", skiprows=1).T
    return np.random.default_rng(0).permutation(np.repeat(lengths, counts))


def examples(page, section=None):
    """The Python code blocks of a page of the docs, or of one of its main sections."""
    text = (ROOT / page).read_text(encoding="utf-8")
    if section is not None:
        [text] = [one for one in text.split("\n## ") if one.startswith(f"{section}\n")]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def python(*args, env=None, **kwargs):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        **kwargs,
    )


def on_ranks(count, *args):
    """Run Python as each rank of a process group on 127.0.0.1."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count}
    shared |= {"LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": 1, "ACCELERATE_USE_CPU": "true"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    shared |= {"CUDA_VISIBLE_DEVICES": ""}

    def run(rank):
        settings = {**shared, "RANK": rank, "LOCAL_RANK": rank}
        return python(*args, env={name: str(value) for name, value in settings.items()}, cwd=ROOT)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))
