import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given

import arrowpack as ap
from arrowpack.core.columns.digest import digest_rows
from tests.generators import tables
from tests.helpers import SMALL, table_of


@pytest.fixture
def out(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("arrowpack.jobs.verify.matcher._MIN_TO_CANCEL", 50)
    ap.pack_files(corpus, tmp_path / "out", 32, overflow="split", **SMALL)
    return tmp_path / "out"


def forge(out, change):
    """Change a part and its checksum, so that only the data can tell."""
    path = out / "part-00003.parquet"
    table = pq.read_table(path)
    rows = table.to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows, table.schema.remove_metadata()), path)
    manifest = json.loads((out / "_arrowpack.json").read_text())
    data = path.read_bytes()
    manifest["parts"][3].update(size=len(data), sha256=hashlib.sha256(data).hexdigest())
    (out / "_arrowpack.json").write_text(json.dumps(manifest))


def test_a_true_output_is_verified(cli, corpus, out):
    forge(out, list.reverse)
    result = cli("verify", corpus, out)
    assert (result.code, result.out.split(":")[0]) == (0, "Verified")


@pytest.mark.parametrize("column", ["input_ids", "labels", "id"])
def test_one_changed_value_is_found_on_both_sides(cli, corpus, out, column):
    ids = []

    def change(rows):
        ids.append(rows[7]["id"][0])
        rows[7][column][0] += 1

    forge(out, change)
    result = cli("verify", corpus, out)
    assert result.code == 1
    assert "part-00003.parquet: piece 0 of row 7 isn't in the source" in result.err
    assert f"{ids[0] // 200}.parquet: the piece of row {ids[0] % 200} " in result.err


def join_two(rows):
    second = rows.pop(1)
    rows[0] = {name: values + second[name] for name, values in rows[0].items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.append(rows[0]), "packed more often"),
        (lambda rows: rows.pop(), "isn't in the output"),
        (lambda rows: rows[2]["position_ids"].reverse(), "row 2 has wrong position_ids"),
        (lambda rows: rows[2]["labels"].pop(), "part-00003.parquet: Column 'labels'"),
        (join_two, "row 0 is longer than 32 tokens"),
    ],
)
def test_other_forgeries(cli, corpus, out, change, message):
    forge(out, change)
    result = cli("verify", corpus, out)
    assert result.code == 1
    assert message in result.err


def test_a_missing_part_is_named(cli, corpus, out):
    (out / "part-00002.parquet").unlink()
    result = cli("verify", corpus, out, "--json")
    assert result.code == 1
    assert json.loads(result.out)["problems"][0] == f"{out / 'part-00002.parquet'} is missing."


def test_another_source_is_not_verified(cli, corpus, out):
    assert cli("verify", corpus / "0.parquet", corpus / "1.parquet", out).code == 1


@given(tables())
def test_digests_are_equal_exactly_where_values_are(table):
    for name in ("note", "other"):
        column = table.select([name])
        fresh = pa.Table.from_pylist(column.to_pylist(), column.schema)
        digests = digest_rows(column).tolist()
        assert digests == digest_rows(fresh).tolist()
        rows = list(map(repr, column.to_pylist()))
        assert len(set(digests)) == len(set(rows)) == len(set(zip(digests, rows, strict=True)))


@pytest.fixture
def constrained(tmp_path):
    table = table_of([3, 2] * 200).append_column("pair", [np.arange(400) // 2])
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=25)
    options = {"group_by": "pair", "align": 4, "pad": True, "pad_values": {"input_ids": 0}}
    ap.pack_files(tmp_path / "in.parquet", tmp_path / "out", 18, shard_size=100, **options)
    return tmp_path / "in.parquet", tmp_path / "out"


def swap_halves_of_pairs(rows):
    for name, values in rows[0].items():
        half = slice(0, 1 if len(values) == 4 else 4)
        rows[0][name][half], rows[1][name][half] = rows[1][name][half], values[half]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_halves_of_pairs, "doesn't follow the row before it in its group"),
        (lambda rows: rows[1]["labels"].__setitem__(3, 0), "row 1 has wrong padding in labels"),
        (lambda rows: rows[1]["segment_ids"].__setitem__(3, 1), "marks other pieces in row 1"),
    ],
)
def test_broken_constraints(cli, constrained, change, message):
    assert cli("verify", *constrained).code == 0
    forge(constrained[1], change)
    assert message in cli("verify", *constrained).err


def test_an_unfinished_job_is_told_at_once(cli, out):
    manifest = json.loads((out / "_arrowpack.json").read_text())
    (out / "_arrowpack.json").write_text(json.dumps({**manifest, "finished": False}))
    result = cli("verify", "a source that isn't even opened", out)
    assert result.code == 1
    assert result.err == (
        f"The job in {out} isn't finished. Wait for that job, or run its command again.\n"
    )


@pytest.mark.parametrize("strategy", ["bfd", "sequential", "wrapped"])
@pytest.mark.filterwarnings("ignore:Planning a window at a time")
def test_split_pieces_in_another_order_are_found(cli, corpus, tmp_path, strategy):
    ap.pack_files(corpus, tmp_path / "out", 8, strategy, overflow="split", row_index="row", **SMALL)
    assert cli("verify", corpus, tmp_path / "out").code == 0
    forge(tmp_path / "out", list.reverse)
    assert "is stored out of order" in cli("verify", corpus, tmp_path / "out").err


NOT_NUMBERS = {
    "column",
    "budgets",
    "bad_rows",
    "columns_unread",
    "eos_token",
    "notes",
    "row_formats",
}


@pytest.mark.parametrize("name", sorted(vars(ap.Report(seq_length=1)).keys() - NOT_NUMBERS))
def test_each_false_count_is_found(cli, corpus, out, name):
    manifest = json.loads((out / "_arrowpack.json").read_text())
    manifest["report"][name] = (manifest["report"][name] or 10**6) + 1
    (out / "_arrowpack.json").write_text(json.dumps(manifest))
    result = cli("verify", corpus, out)
    assert result.code == 1
    assert f"The stored report has {name} " in result.err


def test_a_stray_copy_of_a_part_is_named(cli, corpus, out):
    (out / "part-00000 copy.parquet").write_bytes((out / "part-00000.parquet").read_bytes())
    [problem] = json.loads(cli("verify", corpus, out, "--json").out)["problems"]
    assert "part-00000 copy.parquet isn't a part" in problem
