"""`max_bad_rows`, and rows that must give an error with their number."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import contents, read_packs
from tests.text.chats import CHAT, SMOL, load

pytestmark = pytest.mark.filterwarnings("ignore:Planning a window")
BAD_TOKENS = {
    0: b'{"input_ids": [1, 2',
    17: b'{"input_ids": [true, false]}',
    18: b'{"input_ids": "abc"}',
    90: b'{"input_ids": [1, 2], "labels": [1]}',
    91: b'{"input_ids": [1], "labels": [1], "\\ud800": 1}',
    150: b'{"input_ids": [1], "labels": [1], "deep": %b}' % (b"[" * 120 + b"]" * 120),
    199: b'{"input_ids": [1], "labels": [1], "deep": %b}' % (b"[" * 9000 + b"]" * 9000),
}
BAD_TEXT = {0: b"\xff", 30: b'{"messages": [{"role": "user"}]}', 31: b'{"body": "a"}', 199: b"[1]"}


def write(path, good, bad):
    lines = (bad.get(row) or json.dumps(good(row)).encode() for row in range(200))
    path.write_bytes(b"\n".join(lines))
    return path


def tokens(row):
    return {"input_ids": [row] * (row % 7 + 1), "labels": [row] * (row % 7 + 1)}


def rows_in(out):
    folders = [out / "train", out / "validation"] if (out / "train").exists() else [out]
    return sorted(row for one in folders for row in ap.unpack(read_packs(one))["row"].to_pylist())


@pytest.mark.parametrize("row", BAD_TOKENS)
def test_by_default_a_bad_row_stops_the_job(tmp_path, row):
    source = write(tmp_path / "a.jsonl", tokens, {row: BAD_TOKENS[row]})
    with pytest.raises(ap.ArrowpackError, match=rf"a.jsonl.*row {row}\b"):
        ap.pack_files(source, tmp_path / "out", 32)


@pytest.mark.parametrize("more", [{}, {"window": "all"}, {"holdout": 0.3}])
@pytest.mark.parametrize("is_text", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bad_rows_are_skipped_counted_and_listed(tmp_path, cli, more, is_text):
    def chat(row):
        return {"messages": [{"role": "user", "content": str(row)}, CHAT[1]]}

    bad, out = BAD_TEXT if is_text else BAD_TOKENS, tmp_path / "out"
    source = write(tmp_path / "a.jsonl", chat if is_text else tokens, bad)
    options = {"shard_size": 400, "row_index": "row", "max_bad_rows": len(bad), **more}
    job, options = (
        (ap.prepare, options | {"tokenizer": load(SMOL)}) if is_text else (ap.pack_files, options)
    )
    report = job(source, out, 64, workers=2, **options)
    assert [(one.file, one.row) for one in report.bad_rows] == [(str(source), row) for row in bad]
    assert all(f"row {one.row}" in one.cause for one in report.bad_rows)
    assert (report.rows_skipped, report.sequences, report.sequences_empty) == (
        len(bad),
        200 - len(bad),
        0,
    )
    assert rows_in(out) == [row for row in range(200) if row not in bad]
    assert cli("verify", source, out).out.startswith("Verified")

    folder = out / "train" if "holdout" in more else out
    stored, before = json.loads((folder / "_arrowpack.json").read_text()), contents(folder)
    assert stored["report"]["bad_rows"] == [
        vars(row) | {"file": Path(row.file).name} for row in report.bad_rows
    ]
    (folder / "part-00000.parquet").unlink()
    assert job(source, out, 64, workers=1, **options).bad_rows == report.bad_rows
    assert contents(folder) == before
    with pytest.raises(ValueError, match=r"row 199.*more rows are bad"):
        job(source, out, 64, **options | {"max_bad_rows": len(bad) - 1})


def test_the_limit_is_for_the_whole_job_and_can_be_raised(tmp_path):
    source = write(tmp_path / "a.jsonl", tokens, {5: b"{", 195: b"{"})
    with pytest.raises(ValueError, match=r"row 195.*max_bad_rows=1"):
        ap.pack_files(source, tmp_path / "out", 32, shard_size=400, max_bad_rows=1)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("part-*")}
    report = ap.pack_files(source, tmp_path / "out", 32, shard_size=400, max_bad_rows=2)
    assert report.rows_skipped == 2 < len(written)
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_verify_notices_that_another_row_is_bad(tmp_path, cli):
    source = write(tmp_path / "a.jsonl", tokens, {5: b"{"})
    assert (
        "Rows skipped"
        in cli("pack", source, tmp_path / "out", "--seq-length", 32, "--max-bad-rows", 9).out
    )
    write(source, tokens, {6: b"{"})
    assert "didn't skip this row" in cli("verify", source, tmp_path / "out").err


def in_pairs(row):
    return tokens(row) | {"pair": row // 2}


def test_a_row_whose_group_is_unknown_cannot_be_skipped(tmp_path):
    source = write(tmp_path / "a.jsonl", in_pairs, {5: b"{"})
    with pytest.raises(ValueError, match=r"row 5.*group is unknown"):
        ap.pack_files(source, tmp_path / "out", 32, group_by="pair", max_bad_rows=1)


def test_a_group_that_loses_a_bad_row_is_refused_or_dropped_whole(tmp_path, cli):
    bad = b'{"input_ids": [1], "labels": [1, 2], "pair": 2}'
    source = write(tmp_path / "a.jsonl", in_pairs, {5: bad})
    options = {"group_by": "pair", "max_bad_rows": 1}
    with pytest.raises(ValueError, match=r"'pair' = 2 .*skipped sequence.*overflow='drop'"):
        ap.pack_files(source, tmp_path / "out", 32, **options)
    report = ap.pack_files(source, tmp_path / "out", 32, overflow="drop", **options)
    assert (report.rows_skipped, report.sequences_dropped) == (1, 1)
    assert 2 not in ap.unpack(read_packs(tmp_path / "out"))["pair"].to_pylist()
    assert cli("verify", source, tmp_path / "out").code == 0


@pytest.mark.slow
def test_text_in_parquet_that_is_not_utf8_is_skipped(tmp_path):
    texts = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    report = ap.prepare(
        tmp_path / "a.parquet", tmp_path / "out", 8, tokenizer=load(SMOL), max_bad_rows=1
    )
    assert (report.sequences, report.bad_rows[0].row) == (2, 1)


def test_verify_agrees_on_an_id_that_is_written_as_text(tmp_path, cli):
    (tmp_path / "a.jsonl").write_text('{"input_ids": ["-007"]}')
    ap.pack_files(tmp_path / "a.jsonl", tmp_path / "out", 8)
    assert cli("verify", tmp_path / "a.jsonl", tmp_path / "out").code == 0
