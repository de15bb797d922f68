"""JSON objects that are written on several lines."""

import gzip
import json

import pytest

import arrowpack as ap
from tests.helpers import CORPUS, ROOT

ROWS = CORPUS.to_pylist()
EXPECTED = ap.pack(CORPUS, 64).to_pylist()


@pytest.mark.slow
def test_one_indented_chat_is_one_row(tmp_path):
    chat = [{"role": "user", "content": 'a "}\n{'}, {"role": "assistant", "content": "b"}]
    (tmp_path / "a.json").write_text(json.dumps({"messages": chat}, indent=2))
    tokenizer = str(ROOT / "tests/storage/release-0.2/text/tokenizer")
    report = ap.prepare(tmp_path / "a.json", tmp_path / "out", 64, tokenizer=tokenizer)
    assert report.row_formats == {"chat": 1}


@pytest.mark.parametrize("name", ["in.json", "in.jsonl", "in.json.gz"])
@pytest.mark.parametrize(
    ("between", "indent"), [("\n", 2), ("", 2), (",\n", "\t"), ("\r\n\r\n", 0)]
)
def test_indented_objects_are_rows(pack_source, cli, tmp_path, name, between, indent):
    data = between.join(json.dumps(row, indent=indent) for row in ROWS).encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert pack_source(tmp_path / name).to_pylist() == EXPECTED
    assert cli("verify", tmp_path / name, tmp_path / "out.parquet").code == 0


@pytest.mark.parametrize("text", ['{"input_ids": [\n  1, 2\n]}', '{ \n \n "input_ids": [1, 2]}'])
def test_an_object_that_was_typed_on_several_lines_is_a_row(pack_source, tmp_path, text):
    (tmp_path / "in.json").write_text(text)
    assert pack_source(tmp_path / "in.json")["input_ids"].to_pylist() == [[1, 2]]


def test_indented_objects_are_not_cut_between_shards(tmp_path):
    (tmp_path / "in.json").write_text("\n".join(json.dumps(row, indent=2) for row in ROWS))
    report = ap.pack_files(tmp_path / "in.json", tmp_path / "out", 64, shard_size=600)
    assert report.sequences == len(ROWS)


def test_an_object_without_its_end_is_refused(pack_source, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(ROWS[0], indent=2)[:-1])
    with pytest.raises(ap.ArrowpackError, match=r"in\.json.*one of its objects has no end"):
        pack_source(tmp_path / "in.json")


@pytest.mark.parametrize("broken", ["{", '{"input_ids": [', '{"input_ids": [1],', '{"a": "b,'])
@pytest.mark.parametrize("row", [0, 1])
def test_a_broken_line_of_json_lines_is_one_bad_row(tmp_path, broken, row):
    lines = ['{"input_ids": [1]}'] * 3
    lines.insert(row, broken)
    (tmp_path / "in.json").write_text("\n".join(lines))
    report = ap.pack_files(tmp_path / "in.json", tmp_path / "out", 8, max_bad_rows=9)
    assert [bad.row for bad in report.bad_rows] == [row]
    assert report.sequences == 3
