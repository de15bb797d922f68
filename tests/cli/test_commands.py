import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import CORPUS, need, python, random_table, shared, table_of


def arrowpack(*args):
    return python("-m", "arrowpack", *args)


@pytest.fixture
def source(tmp_path):
    table = random_table(100, 20).append_column("[b]tags", [[["a"]] * 100])
    pq.write_table(table, tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


@pytest.mark.slow
def test_gsm8k_end_to_end(tmp_path):
    source, out = shared("tokens/gsm8k_gpt2.parquet"), tmp_path / "out.parquet"
    result = arrowpack("pack", source, out, "--seq-length", 512)
    assert "2,272" in result.stdout
    assert "1,139,709" in result.stdout
    packed = Dataset.from_parquet(str(out), cache_dir=tmp_path / "cache")
    assert len(packed) == 2272
    rows = ap.unpack(packed.with_format("arrow")[:])
    assert rows.sort_by("id").equals(pq.read_table(source).sort_by("id"))


def test_flags_are_the_options_and_json_is_alone_on_stdout(cli, source, tmp_path):
    out, reports = tmp_path / "out.parquet", []
    flags = "--strategy ffd --keep-last 1 --position-start 2 --carry [b]tags --row-index row --json"
    flags += " --overflow truncate --no-shuffle"
    result = cli("pack", source, out, "--seq-length", 16, *flags.split())
    options = {"keep_last": 1, "position_start": 2, "carry": ["[b]tags"], "row_index": "row"}
    expected = ap.pack(
        pq.read_table(source), 16, "ffd", overflow="truncate", on_report=reports.append, **options
    )
    assert pq.read_table(out).equals(expected)
    assert json.loads(result.out) == vars(reports[0])
    assert "tokens/s" in result.err


def test_a_failure_names_the_file_and_leaves_no_output(cli, source, tmp_path):
    result = cli("pack", source, tmp_path / "out.parquet", "--seq-length", 16)
    assert result.code == 1
    assert f"{source}: Column '[b]tags' has 1 values in row 0" in result.err
    assert "--carry '[b]tags'" in result.err
    assert list(tmp_path.iterdir()) == [source]


def test_inspect_predicts_what_packing_gives(cli, corpus):
    found = json.loads(cli("inspect", corpus, "--seq-length", 32, "--seq-length", 64, "--json").out)
    lengths = sorted(map(len, CORPUS["input_ids"].to_pylist()))
    assert (found["sequences"], found["tokens"]) == (600, sum(lengths))
    assert [found["percentiles"][p] for p in ("0", "50", "100")] == [
        lengths[i] for i in (0, 299, -1)
    ]
    for span in found["histogram"]:
        assert span["sequences"] == sum(span["shortest"] <= n <= span["longest"] for n in lengths)
    assert {outcome["seq_length"] for outcome in found["outcomes"]} == {32, 64}
    for outcome in found["outcomes"]:
        size, strategy = outcome["seq_length"], outcome["strategy"]
        overflow = None if strategy in ("wrapped", "bfd_split") else "truncate"
        packed = ap.pack(CORPUS, size, strategy, overflow=overflow)
        kept = len(packed["input_ids"].combine_chunks().flatten())
        assert outcome["packs"] == len(packed)
        assert outcome["padding"] == size * len(packed) - kept
        assert outcome["tokens_dropped"] == sum(lengths) - kept


def test_inspect_shows_users_text_as_text(cli, tmp_path):
    need("matplotlib")
    name = r"[red]:smile: $\frac$"
    pq.write_table(pa.table({name: [[1], [2, 3]]}), tmp_path / "in.parquet")
    result = cli("inspect", tmp_path / "in.parquet", "--plot", tmp_path / "plot.png")
    assert f"{name}: 2 sequences" in result.out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_inspect_of_no_tokens(cli, tmp_path):
    pq.write_table(table_of([0]), tmp_path / "in.parquet")
    assert "1 sequence (1 empty), 0 tokens" in cli("inspect", tmp_path / "in.parquet").out


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [
        ("matplotlib.figure", "plot", "inspect in --plot plot.png"),
        ("distributed", "dask", "pack in out --seq-length 8 --scheduler 127.0.0.1:1"),
    ],
)
def test_a_missing_extra_is_named(cli, monkeypatch, module, extra, command):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in cli(*command.split()).err


def test_constraints_have_flags_and_a_whole_plan_says_how_good_it_is(cli, corpus, tmp_path):
    out = tmp_path / "out.parquet"
    flags = "--seq-length 64 --strategy tight --window all --align 4 --pad --seed 3 --group-by id"
    assert "--pad-values input_ids=ID" in cli("pack", corpus, out, *flags.split()).err
    result = cli("pack", corpus, out, *flags.split(), "--pad-values", "input_ids=7,labels=-1")
    options = {"align": 4, "pad": True, "seed": 3, "group_by": "id"}
    expected = ap.pack(CORPUS, 64, "tight", pad_values={"input_ids": 7, "labels": -1}, **options)
    assert pq.read_table(out).equals(expected)
    assert f"{len(expected)} packs, optimal" in result.out
    shown = cli("inspect", corpus, "--seq-length", 64, "--align", 4, "--group-by", "id").out
    assert f"tight: {len(expected)} packs, optimal" in shown
    assert cli("unpack", out, tmp_path / "rows.parquet").code == 0
    assert pq.read_table(tmp_path / "rows.parquet").sort_by("id").equals(CORPUS)

    loose = cli("pack", corpus, tmp_path / "loose", "--seq-length", 64, "--strategy", "sequential")
    assert "above the optimum" in loose.out


def test_the_sizes_that_inspect_tries_dont_follow_one_long_row(cli, tmp_path):
    pq.write_table(table_of([10] * 190 + [60] * 9 + [5000]), tmp_path / "in.parquet")
    found = json.loads(cli("inspect", tmp_path / "in.parquet", "--json").out)
    assert {outcome["seq_length"] for outcome in found["outcomes"]} == {16, 64, 128}


def test_only_full_packs_are_shown_as_full(cli, tmp_path):
    pq.write_table(table_of([99_999]), tmp_path / "in.parquet")
    shown = cli("pack", tmp_path / "in.parquet", tmp_path / "out", "--seq-length", 100_000).out
    assert "99.99%" in shown
    assert "1 pack, optimal" in shown


@pytest.mark.parametrize("how", [["out"], ["out.parquet"], ["out", "--holdout", 0.5]])
def test_inspect_shows_the_report_and_options_of_packed_output(cli, corpus, tmp_path, how):
    out = tmp_path / how[0]
    cli("pack", corpus, out, "--seq-length", 64, "--seed", 5, *how[1:])
    shown = cli("inspect", out).out
    assert "seed=5" in shown
    assert "Efficiency" in shown
    jobs = map(json.loads, cli("inspect", out, "--json").out.splitlines())
    assert sum(job["report"]["sequences"] for job in jobs) == 600
