"""CSV and TSV, as spreadsheets save them."""

import csv
import gzip
import io

import pytest

import arrowpack as ap
from tests.helpers import read_packs
from tests.text.chats import GPT2, load, write_rows

pytestmark = pytest.mark.slow
CELLS = ["007", "NA", "1.50", "true", "", 'a, "b"\tc\nd', "Ça"]
ROWS = [{"prompt": cell, "completion": cell + "!", "id": cell} for cell in CELLS]


def prepare(source, **options):
    out = source.parent / "out.parquet"
    report = ap.prepare(source, out, 64, tokenizer=load(GPT2), overwrite=True, **options)
    return report, read_packs(out)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz"])
def test_every_cell_is_text(tmp_path, name):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ROWS[0]), delimiter="\t" if "tsv" in name else ",")
    writer.writeheader()
    writer.writerows(ROWS)
    data = text.getvalue().encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    expected = prepare(write_rows(tmp_path / "a.jsonl", ROWS), keep=["id"])
    assert prepare(tmp_path / name, keep=["id"]) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"text,text\na,b\n", "a.csv.*'text'"),
        (b"prompt,completion\na,b\nc,d,e\n", "a.csv.*row 1: it has 3 cells"),
        ("text\na\ncafé\n".encode("cp1252"), "a.csv.*UTF-8 in row 1"),
        ("text\na\n".encode("utf-16"), "a.csv.*UTF-8"),
    ],
)
def test_a_file_that_is_ambiguous_is_refused_with_the_cause(tmp_path, data, message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        prepare(tmp_path / "a.csv")


@pytest.mark.parametrize("block", [40, 1 << 20])
def test_bad_rows_keep_their_numbers(tmp_path, monkeypatch, block):
    monkeypatch.setattr("arrowpack.sources.csv._BLOCK_LENGTH", block)
    bad = [0, 1, *range(7, 30), 41, 58, 59]
    lines = ("x\n" if n in bad else f'"a\nb",{n}\n' + "\n" * (n % 3) for n in range(60))
    (tmp_path / "a.csv").write_text("text,id\n" + "".join(lines))
    report, packs = prepare(tmp_path / "a.csv", max_bad_rows=99, keep=["id"], row_index="row")
    assert [one.row for one in report.bad_rows] == bad
    rows = ap.unpack(packs).to_pydict()
    assert list(map(int, rows["id"])) == rows["row"]
    assert sorted(rows["row"] + bad) == list(range(60))


def test_a_readme_beside_it_is_not_data(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "README.md").write_text("About")
    (folder / "a.csv").write_text("prompt,completion\na,b\n")
    assert prepare(folder)[0].row_formats == {"completion": 1}
