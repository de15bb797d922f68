import hashlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.verify.check import verify
from tests.generators import group_keys, options, with_whole_groups
from tests.helpers import (
    CORPUS,
    SMALL,
    assert_groups_are_whole,
    contents,
    histogram,
    lists,
    python,
    read_packs,
    table_of,
)


@pytest.mark.slow
@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=30),
    options(),
    st.sampled_from([7, 40, "all"]),
    st.sampled_from(["out", "out.parquet"]),
    st.data(),
)
def test_a_job_keeps_what_a_table_keeps(tmp_path_factory, lengths, chosen, window, name, data):
    folder, table = tmp_path_factory.mktemp("job"), table_of(lengths)
    table = table.append_column("group", data.draw(group_keys(len(table))))
    table = with_whole_groups(table, chosen)
    pq.write_table(table, folder / "in.parquet", row_group_size=data.draw(st.integers(1, 4)))
    chosen, reports = {**chosen, "row_index": "row"}, []
    report = ap.pack_files(
        folder / "in.parquet",
        folder / name,
        window=window,
        shard_size=data.draw(st.sampled_from([1, 50])),
        **chosen,
    )
    packed, whole = read_packs(folder / name), ap.pack(table, on_report=reports.append, **chosen)

    assert ap.unpack(packed, row_index="row").equals(ap.unpack(whole, row_index="row"))
    assert (report.packs, report.tokens_out) == (len(packed), reports[0].tokens_out)
    assert verify([folder / "in.parquet"], folder / name, Runner()).problems == []
    assert_groups_are_whole(packed, table, chosen)
    if window == "all":
        assert packed.equals(whole)
        assert report == reports[0]


@pytest.mark.parametrize("window", [700, pytest.param("all", marks=pytest.mark.slow)])
def test_the_output_is_the_same_however_it_is_run(corpus, tmp_path, window):
    def run(name, **how):
        ap.pack_files(corpus, tmp_path / name, 64, window=window, shard_size=2000, **how)
        return tmp_path / name

    alone = contents(run("alone", workers=1))
    assert len(alone) > 5
    assert contents(run("threads", workers=3)) == alone
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        assert contents(run("processes", executor=executor)) == alone
    assert read_packs(run("one.parquet")).equals(read_packs(tmp_path / "alone"))


def test_rows_are_numbered_across_files_that_must_be_counted(tmp_path):
    for number in range(3):
        rows = CORPUS.slice(200 * number, 200).to_pylist()
        (tmp_path / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ap.pack_files(f"{tmp_path}/*.jsonl", tmp_path / "out", 64, row_index="row", **SMALL)
    packed = read_packs(tmp_path / "out")
    assert packed["row"].equals(packed["id"])


def test_the_manifest_describes_the_job(corpus, tmp_path):
    report = ap.pack_files(corpus, tmp_path / "out", 64, "ffd", **SMALL)
    files = contents(tmp_path / "out")
    manifest = json.loads(files.pop("_arrowpack.json"))
    assert (manifest["format_version"], manifest["finished"]) == (1, True)
    assert manifest["options"].items() >= {"seq_length": 64, "strategy": "ffd", **SMALL}.items()
    assert [item["path"] for item in manifest["inputs"]] == sorted(contents(corpus))
    assert manifest["report"] == vars(report)
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert {part["name"]: part["sha256"] for part in manifest["parts"]} == checksums


@pytest.mark.parametrize("window", [700, "all"])
@pytest.mark.parametrize("name", ["out", "out.parquet"])
@pytest.mark.parametrize("fault", ["unequal", "long", "damaged"])
def test_bad_input_is_named_and_leaves_nothing_that_looks_complete(
    corpus, tmp_path, window, name, fault
):
    rows, path = table_of([2] * 150 + [99 if fault == "long" else 2]), corpus / "2.parquet"
    if fault == "unequal":
        rows = rows.set_column(2, "labels", table_of([2] * 150 + [3])["labels"])
    pq.write_table(rows, path, row_group_size=45)
    if fault == "damaged":
        path.write_bytes(b"PAR1" + bytes(200) + path.read_bytes()[204:])
    message = r"2\.parquet is damaged" if fault == "damaged" else r"2\.parquet: .* row 150\b"
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.pack_files(corpus, tmp_path / name, 64, window=window, shard_size=900, overflow="error")
    if (window, name) == (700, "out"):
        assert not json.loads((tmp_path / name / "_arrowpack.json").read_text())["finished"]
    else:
        assert list(tmp_path.iterdir()) == [corpus]


@pytest.mark.parametrize("name", ["out", "out.parquet"])
@pytest.mark.parametrize("group_by", [None, "id"])
def test_what_windows_cost_is_said(tmp_path, name, group_by):
    lengths = np.sort(histogram("squad_1_1_384")[:20_000])
    pq.write_table(table_of(lengths), tmp_path / "in.parquet", row_group_size=1000)
    with pytest.warns(ap.ArrowpackWarning, match="window='all'") as caught:
        report = ap.pack_files(
            tmp_path / "in.parquet", tmp_path / name, 384, window=100_000, group_by=group_by
        )
    fewest = len(ap.plan(lengths, 384))
    assert f"{report.packs / fewest - 1:.1%} more than the {fewest:,}" in str(caught[0].message)


PEAK = """
import re, sys, pathlib, arrowpack as ap
report = ap.pack_files(*sys.argv[1:3], 4096, position_ids=False, workers=1, window={window!r})
status = pathlib.Path("/proc/self/status").read_text()
print(report.tokens_out, re.search(r"VmHWM:\\s*(\\d+)", status)[1])
"""


def peak_of_packing(source, destination, window):
    result = python("-c", PEAK.format(window=window), source, destination)
    assert result.returncode == 0, result.stderr
    tokens, kilobytes = map(int, result.stdout.split())
    return tokens, kilobytes << 10


def write_large(path, kind, chunks):
    """One row group of `chunks` times 2^24 tokens, written without holding it in memory."""
    chunk = lists([4096] * 4096, np.ones(1 << 24, kind))
    table = pa.table({"input_ids": pa.chunked_array([chunk] * chunks)})
    pq.write_table(table, path, row_group_size=len(table), write_statistics=False)
    assert pq.read_metadata(path).num_row_groups == 1


@pytest.mark.slow
@pytest.mark.skipif("sys.platform != 'linux'", reason="reads its peak memory from /proc")
class TestBoundedMemory:
    @pytest.mark.parametrize("window", [1 << 23, "all"])
    def test_input_several_times_the_cap(self, tmp_path, window):
        write_large(tmp_path / "in.parquet", np.int64, 24)  # 3 GiB in memory
        tokens, peak = peak_of_packing(tmp_path / "in.parquet", tmp_path / "out", window)
        assert tokens == 24 << 24
        assert peak < 1 << 30

    def test_more_list_values_than_32_bits_count(self, tmp_path):
        write_large(tmp_path / "in.parquet", np.int32, 129)
        tokens, peak = peak_of_packing(tmp_path / "in.parquet", tmp_path / "out", 1 << 23)
        assert tokens == 129 << 24 > 1 << 31
        assert peak < 1 << 30


PEAK_OF_COMMAND = """
import atexit, pathlib, re
from arrowpack.cli import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main()
"""


@pytest.mark.slow
@pytest.mark.skipif("sys.platform != 'linux'", reason="reads its peak memory from /proc")
def test_wide_rows_take_bounded_memory_in_every_command(tmp_path):
    """1.5 GiB in memory, and almost nothing on disk, so no size in the footer shows it."""
    source, packed, rows = tmp_path / "in.parquet", tmp_path / "packed", table_of([20] * 15_000)
    images = pa.chunked_array([pa.array([bytes(100_000)] * 100)] * 150)
    pq.write_table(rows.append_column("image", images), source)
    flags = ["--seq-length", 512, "--row-index", "row", "--workers", 1, "--overwrite"]
    for command in (
        ["pack", source, packed, *flags],
        ["verify", source, packed],
        ["pack", source, packed, *flags, "--window", "all"],
        ["unpack", packed, tmp_path / "rows", "--row-index", "row"],
        ["inspect", source],
    ):
        result = python("-c", PEAK_OF_COMMAND, *command)
        assert result.returncode == 0, result.stderr
        assert int(result.stdout.split()[-1]) < 1 << 20, command
