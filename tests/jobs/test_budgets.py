"""The commands under several budgets. `tests/core/test_budgets.py` has the contract."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.unpack import unpack_files
from arrowpack.jobs.verify.check import verify
from arrowpack.storage.target import Target
from tests.core.test_budgets import Model, cases, checked
from tests.helpers import SMALL_FLAGS, contents, random_table, read_packs
from tests.jobs.test_verify import forge

ROWS = (
    random_table(600, 40)
    .drop_columns("labels")
    .append_column("labels", random_table(600, 20, seed=1)["labels"])
    .append_column("images", pa.array(np.arange(600) % 3))
)
FLAGS = ["--seq-length", 64, "--budget", "labels=32", "--budget", "images=4", *SMALL_FLAGS]


@pytest.fixture
def source(tmp_path):
    pq.write_table(ROWS, tmp_path / "in.parquet", row_group_size=45)
    return tmp_path / "in.parquet"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* has no packs")
@settings(max_examples=settings().max_examples // 2)
@given(cases(), st.sampled_from([5, 40, "all"]), st.sampled_from([None, 0.3]))
def test_a_job_keeps_the_contract_verifies_and_unpacks(case, window, holdout):
    def job(_, on_report=None, **options):
        how = {"window": window, "shard_size": 60, "row_index": "row", "holdout": holdout}
        report = ap.pack_files(source, out, **how, **options)
        on_report(report)
        return pa.concat_tables(map(read_packs, outputs)).drop_columns("row")

    table, chosen = case
    with tempfile.TemporaryDirectory() as folder:
        source, out, back = (Path(folder) / name for name in ("in.parquet", "out", "back"))
        outputs = [out / "train", out / "validation"] if holdout else [out]
        pq.write_table(table, source, row_group_size=4)
        if checked(job, table, chosen)[0] is None:
            return
        assert verify([source], out, Runner()).problems == []
        unpack_files(str(outputs[0]), Target.of(back, None), "row", False, Runner())
        rows = ap.unpack(read_packs(outputs[0]), row_index="row")
        assert read_packs(back).to_pylist() == rows.to_pylist()
        assert holdout or len(rows) == sum(map(len, Model(table, chosen).items))


def test_the_command_reports_each_budget_for_any_number_of_workers(cli, source, tmp_path):
    shown = cli("pack", source, tmp_path / "one", *FLAGS, "--workers", 1).out
    assert "Budget labels" in shown
    assert "600 kept, 0 dropped" in " ".join(shown.split())
    report = json.loads(cli("pack", source, tmp_path / "two", *FLAGS, "--workers", 2, "--json").out)
    assert report["budgets"]["images"]["efficiency"] == 600 / (4 * report["packs"])
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert json.loads(contents(tmp_path / "one")["_arrowpack.json"])["format_version"] == 2
    other = cli("pack", source, tmp_path / "one", *FLAGS, "--budget", "labels=33")
    assert (other.code, "budgets was" in other.err) == (1, True)


def test_an_error_names_the_file_the_row_and_the_flag(cli, source, tmp_path):
    result = cli("pack", source, tmp_path / "out", *FLAGS[:4], "--budget", "images=1")
    assert result.code == 1
    for words in ("in.parquet", "row 2 ", "--budget images=1", "--overflow drop"):
        assert words in result.err


def change_a_target(rows):
    rows[0]["labels"][0] += 1


def swap_the_lengths_of_targets(rows):
    next(row for row in rows if len(set(row["labels_lengths"])) > 1)["labels_lengths"].reverse()


def change_a_position(rows):
    rows[0]["labels_position_ids"][0] = 1


@pytest.mark.parametrize(
    "change", [change_a_target, swap_the_lengths_of_targets, change_a_position]
)
def test_verify_covers_the_second_stream(cli, source, tmp_path, change):
    cli("pack", source, tmp_path / "out", *FLAGS)
    assert cli("verify", source, tmp_path / "out").code == 0
    forge(tmp_path / "out", change)
    result = cli("verify", source, tmp_path / "out")
    assert (result.code, "part-00003.parquet" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("options", lambda budgets: budgets.update(images=3), "over the budget of 3 for 'images'"),
        ("report", lambda budgets: budgets["labels"].update(total_in=1), "'labels'"),
    ],
)
def test_verify_checks_each_budget_and_its_counts(cli, source, tmp_path, key, change, message):
    cli("pack", source, tmp_path / "out", *FLAGS)
    manifest = json.loads((path := tmp_path / "out" / "_arrowpack.json").read_text())
    change(manifest[key]["budgets"])
    path.write_text(json.dumps(manifest))
    result = cli("verify", source, tmp_path / "out")
    assert (result.code, message in result.err) == (1, True)


def test_inspect_predicts_the_job(cli, source, tmp_path):
    found = json.loads(cli("inspect", source, *FLAGS[:6], "--json").out)["outcomes"]
    assert [one["strategy"] for one in found] == ["bfd", "ffd", "tight", "sequential"]
    flags = *FLAGS[:6], "--window", "all", "--json"
    report = json.loads(cli("pack", source, tmp_path / "out", *flags).out)
    assert (found[0]["packs"], found[0]["budgets"]) == (report["packs"], report["budgets"])
    assert "labels" in cli("inspect", source, *FLAGS[:6]).out


def test_the_packs_load_and_only_mds_can_hold_them(cli, source, tmp_path):
    cli("pack", source, out := tmp_path / "out", *FLAGS)
    loaded = [
        {name: one.tolist() for name, one in pack.items()}
        for pack in ap.PackedDataset(out, seed=None)
    ]
    assert loaded == read_packs(out).to_pylist()
    for name in ("megatron", "bridge"):
        with pytest.raises(ap.ArrowpackError, match="one stream of tokens"):
            ap.export(out, tmp_path / name, name, **{"eod": 0} if name == "megatron" else {})
    ap.export(out, tmp_path / "mds", "mds")
    [shard, *_] = json.loads((tmp_path / "mds" / "index.json").read_text())["shards"]
    assert {"labels", "labels_lengths"} < set(shard["column_names"])


def test_a_part_whose_packs_have_as_many_tokens_as_pieces_unpacks(cli, tmp_path):
    rows = pa.table({"input_ids": [[1], [], [4]], "labels": [[], [2], [3]]})
    for number, table in enumerate([rows[:2], rows[2:]]):
        pq.write_table(table, tmp_path / f"{number}.parquet")
    options = {"budgets": {"labels": 2}, "align": 2, "pad_values": {"input_ids": 0}}
    ap.pack_files(tmp_path / "*.parquet", tmp_path / "out", 2, shard_size=1, **options)
    assert cli("unpack", tmp_path / "out", tmp_path / "back").code == 0
    found = read_packs(tmp_path / "back").to_pylist()
    assert sorted(found, key=str) == sorted(rows.to_pylist(), key=str)
