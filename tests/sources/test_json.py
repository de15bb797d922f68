import bz2
import gzip
import json
import math
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from arrowpack.sources.json.columns import LineBlock
from tests.helpers import CORPUS, contents, read_packs

EXPECTED = ap.pack(CORPUS, 64).to_pylist()
LINES = [json.dumps(row) for row in CORPUS.to_pylist()]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.jsonl", "\n".join(LINES).encode()),
        ("in.jsonl", "\r\n\r\n".join(["", *LINES, " "]).encode("utf-8-sig")),
        ("in.jsonl", "\r".join(LINES).encode()),
        ("in.jsonl", b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES)),
        ("in.json", json.dumps(CORPUS.to_pylist()).encode()),
        (
            "in.json",
            json.dumps(CORPUS.to_pylist(), indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        ),
        ("in.jsonl.bz2", bz2.compress("\n".join(LINES).encode())),
        ("in.jsonl.zst", pa.compress("\n".join(LINES).encode(), "zstd", True)),
        ("in.jsonl.lz4", pa.compress("\n".join(LINES).encode(), "lz4", True)),
        ("in.json.br", pa.compress(json.dumps(CORPUS.to_pylist()).encode(), "brotli", True)),
        ("in.json.gz", gzip.compress("\n".join(LINES).encode())),
    ],
    ids=["clean", "windows", "mac", "joined", "array", "pretty", "bz2", "zst", "lz4", "br", "gz"],
)
def test_json_lines(pack_source, tmp_path, monkeypatch, name, data):
    monkeypatch.setattr("arrowpack.sources.json.lines._BYTES_PER_BATCH", 5000)
    (tmp_path / name).write_bytes(data)
    (tmp_path / "empty.jsonl").touch()
    assert pack_source([tmp_path / "empty.jsonl", tmp_path / name]).to_pylist() == EXPECTED


@pytest.mark.parametrize("ids", ["[1.0, 2]", '["1", "2"]'])
def test_json_ids_are_integers_however_they_are_spelt(pack_source, tmp_path, ids):
    (tmp_path / "in.jsonl").write_text(f'{{"input_ids": {ids}}}')
    assert str(pack_source(tmp_path / "in.jsonl")["input_ids"].to_pylist()) == "[[1, 2]]"
    (tmp_path / "in.jsonl").write_text(f'{{"input_ids": {ids.replace("2", "2.5")}}}')
    with pytest.raises(ap.ArrowpackError, match=r"in\.jsonl: Column 'input_ids'.*row 0"):
        pack_source(tmp_path / "in.jsonl")


def test_json_dates_stay_text(pack_source, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"input_ids": [1], "day": "2020-01-01"}')
    assert pack_source(tmp_path / "in.jsonl")["day"].to_pylist() == [["2020-01-01"]]


@pytest.mark.parametrize(
    "line",
    ['{"input_ids": "1 2"}', '{"input_ids": [1],}', '{"input_ids": [1', "# note", "null", "[1]"],
)
@pytest.mark.parametrize("row", [3, 400])
def test_a_bad_json_line_is_named(pack_source, tmp_path, monkeypatch, line, row):
    monkeypatch.setattr("arrowpack.sources.json.lines._BYTES_PER_BATCH", 5000)
    (tmp_path / "in.jsonl").write_text("\n".join(["", *LINES[:row], line, *LINES[row:]]))
    with pytest.raises(ap.ArrowpackError, match=rf"in\.jsonl: .*row {row}\b"):
        pack_source(tmp_path / "in.jsonl")


@pytest.fixture
def rows_back(pack_source, cli, tmp_path, monkeypatch):
    """Packs lines in small batches, verifies them, and gives them back."""
    monkeypatch.setattr("arrowpack.sources.json.lines._BYTES_PER_BATCH", 100)

    def run(*rows, **options):
        lines = [json.dumps({"input_ids": [1], **row}) for row in rows]
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        found = pack_source(tmp_path / "in.jsonl", row_index="row", **options)
        assert cli("verify", tmp_path / "in.jsonl", tmp_path / "out.parquet").code == 0
        return ap.unpack(found, row_index="row")

    return run


@pytest.mark.parametrize(
    ("early", "late", "dtype"),
    [
        (1, 0.5, pa.float64()),
        (None, "x", pa.string()),
        (1, 2**63 + 1, pa.uint64()),
        ([], [1, None], pa.list_(pa.int64())),
        ([1], [1e3, math.inf], pa.list_(pa.float64())),
        ([1], [-(10**18)], pa.list_(pa.int64())),
        ({"b": 1, "a": None}, {"a": [{"c": "x"}], "b": None}, None),
    ],
)
def test_types_do_not_depend_on_where_a_value_first_appears(rows_back, early, late, dtype):
    values = [early] * 20 + [late]
    forward, backward = (
        rows_back(*({"x": one} for one in order), carry=["x"]) for order in (values, values[::-1])
    )
    assert forward["x"].to_pylist() == backward["x"].to_pylist()[::-1] == values
    assert forward["x"].type == backward["x"].type
    assert dtype is None or forward["x"].type == dtype


def test_keys_that_appear_late_are_kept(rows_back):
    found = rows_back(*[{"meta": {"a": 1}}] * 20, {"meta": {"b": "x"}, "extra": 2})
    assert found.to_pylist()[-1] == {"input_ids": [1], "meta": {"a": None, "b": "x"}, "extra": 2}


def test_files_may_differ_in_keys_and_types(pack_source, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1], "x": 1}')
    (tmp_path / "b.jsonl").write_text('{"y": "t", "x": 0.5, "input_ids": [2, 3]}')
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    assert pack_source(files).to_pylist() == pack_source(files[::-1]).to_pylist()
    assert pack_source(files)["y"].to_pylist() == [["t", None]]
    (tmp_path / "b.jsonl").write_text('{"text": "not tokenised"}')
    with pytest.raises(ap.ArrowpackError, match=r"No row of .*b\.jsonl has the column 'input_ids'"):
        pack_source(files)


def test_an_unselected_column_may_hold_anything(rows_back):
    assert len(rows_back(*[{"x": 1}] * 20, {"x": "x2"}, {"x": [{}]}, columns=["input_ids"])) == 22


@pytest.mark.parametrize(
    ("early", "late", "message"),
    [
        (1, "x2", "'x' has both numbers and text"),
        (1, True, "'x' has both numbers and true or false"),
        ({"a": [1]}, {"a": 1}, "'x.a' has both lists and numbers"),
        (0.5, 2**53 + 1, "'x' has both floats and an integer"),
        (-1, 2**63, "'x' has integers that don't fit"),
        ("a", "\ud83d", "'x' has half of a surrogate"),
    ],
)
def test_a_real_conflict_is_named(rows_back, early, late, message):
    with pytest.raises(ap.ArrowpackError, match=rf"in\.jsonl: Column {message}.* row 20\b"):
        rows_back(*[{"x": early}] * 20, {"x": late}, {"x": early}, shard_size=40)


def test_large_ids_stay_two_groups(rows_back, tmp_path):
    found = rows_back({"id": 2**63 + 1}, {"id": 2**63 + 2}, group_by="id", max_sequences=1)
    assert found["id"].to_pylist() == [2**63 + 1, 2**63 + 2]


def test_nan_and_labels_in_quotes(rows_back):
    [row] = rows_back({"input_ids": ["7"], "labels": ["-100"], "score": math.nan}).to_pylist()
    assert (row["input_ids"], row["labels"], math.isnan(row["score"])) == ([7], [-100], True)
    assert rows_back({"labels": ["B-PER"]})["labels"].to_pylist() == [["B-PER"]]


def test_a_line_may_be_long_up_to_a_limit(pack_source, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text(
        f"{LINES[0]}\n" + json.dumps({"input_ids": [12345] * 900_000})
    )
    how = {"columns": ["input_ids"], "seq_length": 1 << 20}
    assert pack_source(tmp_path / "in.jsonl", **how)["seq_lengths"][0][0].as_py() == 900_000
    monkeypatch.setattr("arrowpack.sources.json.lines.MAX_ROW_BYTES", 1000)
    with pytest.raises(ap.ArrowpackError, match="row 1: it has over 1,000 bytes"):
        pack_source(tmp_path / "in.jsonl", **how)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.json", json.dumps(CORPUS.to_pylist())[:-1].encode(), "array of rows has no end"),
        ("in.jsonl", LINES[0].encode("utf-16"), "UTF-8"),
        ("in.jsonl", '{"input_ids": [1], "x": "é"}'.encode("cp1252"), "UTF-8"),
        ("in.jsonl.gz", gzip.compress("\n".join(LINES).encode())[:-99], "damaged"),
    ],
    ids=["cut array", "utf-16", "cp1252", "cut gzip"],
)
def test_a_file_that_cannot_be_read_says_why(pack_source, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ap.ArrowpackError, match=f"{name}.*{message}"):
        pack_source(tmp_path / name)


@given(
    st.lists(
        st.tuples(
            st.none() | st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3),
            st.text('a"\\,]}\n é', max_size=5),
        ),
        max_size=8,
    ),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(1, 40),
)
def test_any_cut_of_a_file_gives_each_row_once(
    tmp_path_factory, values, indent, as_array, shard_size
):
    rows = [{"input_ids": [1], "x": x, "note": note} for x, note in [([0], ""), *values]]
    folder = tmp_path_factory.mktemp("cut")
    text = json.dumps(rows, indent=indent) if as_array else "\r\n\n".join(map(json.dumps, rows))
    (folder / "in.json").write_text(text, newline="")
    ap.pack_files(
        folder / "in.json",
        folder / "out.parquet",
        4,
        carry=["x"],
        row_index="row",
        shard_size=shard_size,
    )
    assert ap.unpack(read_packs(folder / "out.parquet"), row_index="row").to_pylist() == rows


def test_a_large_file_is_split_into_parts(cli, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(LINES))
    ap.pack_files(
        tmp_path / "in.jsonl", tmp_path / "out", 64, "wrapped", shard_size=6000, row_index="row"
    )
    assert len(contents(tmp_path / "out")) > 4
    assert (
        ap.unpack(read_packs(tmp_path / "out"), row_index="row").to_pylist() == CORPUS.to_pylist()
    )
    assert cli("verify", tmp_path / "in.jsonl", tmp_path / "out").code == 0


def test_verify_does_not_trust_the_reader(cli, pack_source, tmp_path, monkeypatch):
    def misread(lines):
        return LineBlock([line.replace(b"7", b"8") for line in lines])

    monkeypatch.setattr("arrowpack.sources.json.columns.LineBlock", misread)
    (tmp_path / "in.jsonl").write_text('{"input_ids": [1]}\n{"input_ids": [7]}')
    pack_source(tmp_path / "in.jsonl")
    result = cli("verify", tmp_path / "in.jsonl", tmp_path / "out.parquet")
    assert "column 'input_ids' of row 1 as another value" in result.err


@pytest.mark.parametrize("name", ["packed", "packed.parquet"])
def test_free_workers_parse_a_compressed_file_and_change_nothing(name, monkeypatch, tmp_path):
    monkeypatch.setattr("arrowpack.sources.json.lines._BYTES_PER_BATCH", 200)
    lines = [json.dumps({"input_ids": [row] * (row % 9 + 1)}) for row in range(2000)]
    lines[1234] = "{broken"
    source = tmp_path / "rows.jsonl.gz"
    source.write_bytes(gzip.compress("\n".join(lines).encode()))
    parse = LineBlock.table
    threads = set()

    def table(*args):
        threads.add(threading.current_thread().name.partition("_")[0])
        return parse(*args)

    monkeypatch.setattr(LineBlock, "table", table)
    packs = []
    for workers in (1, 4):
        destination = tmp_path / f"{workers}-{name}"
        report = ap.pack_files(source, destination, 32, workers=workers, max_bad_rows=1)
        assert [bad.row for bad in report.bad_rows] == [1234]
        assert ("arrowpack-parse" in threads) == (workers > 1)
        packs.append(pq.read_table(destination))
    assert packs[0].equals(packs[1])
