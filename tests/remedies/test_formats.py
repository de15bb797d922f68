"""Errors about the contents of a file."""

import pyarrow as pa
import pyarrow.feather
import pytest

import arrowpack as ap
from tests.remedies.advice import A, B, advised, message_of, pieces, write, write_all

GOOD = '{"input_ids": [1, 2, 3]}\n{"input_ids": [4, 5]}\n'


def packed(source="in", **options):
    ap.pack_files(source, "out", 4, **options)
    return pieces("out")


BAD_LINES = {
    "broken": '{"input_ids": [6',
    "no object": "[6]",
    "no integer": '{"input_ids": [6.5]}',
    "half a pair in a key": '{"input_ids": [6], "\\ud800": 1}',
    "half a pair in a value": '{"input_ids": [6], "note": "\\ud800"}',
    "too deep": '{"input_ids": [6], "note": ' + "[" * 50 + "]" * 50 + "}",
}


@pytest.mark.parametrize("name", BAD_LINES)
def test_a_bad_row_is_skipped(name):
    write("in/a.jsonl", GOOD + BAD_LINES[name])
    assert packed(**advised(message_of("row 2", packed), "max_bad_rows", 1)) == A


@pytest.mark.parametrize("name", BAD_LINES)
def test_a_bad_row_is_fixed(name):
    write("in/a.jsonl", GOOD + BAD_LINES[name])
    message_of("Remove it" if name == "too deep" else "Fix that row", packed)
    write("in/a.jsonl", GOOD + '{"input_ids": [6]}')
    assert packed() == [*A, [6]]


@pytest.mark.parametrize("name", ["half a pair in a value", "too deep"])
def test_the_column_of_a_bad_value_is_left_out(name):
    write("in/a.jsonl", GOOD + BAD_LINES[name])
    message_of("column", packed)
    assert packed(columns=["input_ids"]) == [*A, [6]]


def test_the_limit_of_bad_rows_is_raised():
    write("in/a.jsonl", GOOD + "[6]\n[7]")
    message = message_of("more rows are bad than max_bad_rows=1", packed, max_bad_rows=1)
    assert packed(max_bad_rows=advised(message, "max_bad_rows")["max_bad_rows"] + 1) == A


def with_notes(*notes):
    return {"input_ids": A, "note": list(notes)}, {"input_ids": B, "note": list(notes)}


NOTES = {
    "in one file only": {"a.parquet": {"input_ids": A, "note": [1, 2]}, "b.parquet": B},
    "of two types": {"a.parquet": with_notes(1, 2)[0], "b.parquet": with_notes("x", "y")[1]},
    "too large for the other file's type": {
        "a.parquet": with_notes(-1, 2)[0],
        "b.parquet": {"input_ids": B, "note": pa.array([2**63, 1], pa.uint64())},
    },
    "of two types in JSON": {"a.jsonl": with_notes(1, 2)[0], "b.jsonl": with_notes("x", "y")[1]},
    "of two types inside": {
        "a.jsonl": with_notes({"x": 1}, None)[0],
        "b.jsonl": with_notes({"x": [1]}, None)[1],
    },
}


@pytest.mark.parametrize("name", NOTES)
def test_naming_the_columns_to_keep_leaves_out_one_that_cannot_be_kept(name):
    write_all({f"in/{file}": rows for file, rows in NOTES[name].items()})
    message = message_of("to keep", packed)
    assert packed(**advised(message, "columns", ["input_ids"])) == A + B


def test_a_column_that_parquet_cannot_store_is_left_out():
    table = pa.table({"input_ids": A, "note": pa.array([{}, {}], pa.struct([]))})
    pa.feather.write_feather(table, "a.arrow")
    message = message_of("to keep", packed, "a.arrow")
    assert packed("a.arrow", **advised(message, "columns", ["input_ids"])) == A


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(("option", "others"), [("keep", []), ("columns", ["text"])])
def test_prepare_names_the_option_that_kept_the_column(tiny, suffix, option, others):
    write(f"in/a.{suffix}", {"text": ["on"], "note": [1]})
    write(f"in/b.{suffix}", {"text": ["on"], "note": ["x"]})
    given = {"tokenizer": tiny, option: [*others, "note"]}
    message = message_of("name only the columns to keep", ap.prepare, "in", "out", 8, **given)
    ap.prepare("in", "out", 8, **given | advised(message, option, others))
    assert pieces("out") == [tiny.encode("on<E>")] * 2


# A file, what its error says, the file after following that, and the texts that it then has.
TEXT_FILES = [
    ("a.csv", "```\ntext\non\n```", "Remove its ``` lines", "text\non\n", ["on"]),
    ("a.csv", '"text\non', "Start it with the names of its columns", "text\non", ["on"]),
    ("a.csv", "text\non".encode("utf-16"), "it as UTF-8", "text\non", ["on"]),
    ("a.txt", "caf\xe9".encode("latin-1"), "Save it as UTF-8", "caf\xe9", ["caf\xe9"]),
    ("a.csv", "Text,text \na,b", "Rename one of them", "Text,note\na,b", ["a"]),
    ("a.csv", "text,a;text\nb;c", "such as sep=;", "sep=;\ntext,a;text\nb;c", ["c"]),
    ("a.csv", 'text\n"5" nail"', '"5"" nail"', 'text\n"5"" nail"', ['5" nail']),
    ("a.csv", 'text\n"on\n', "Close it", 'text\n"on"\n', ["on"]),
    ("a.csv", 'text\n"a\n"b"\n', "Close the first", 'text\n"a"\n"b"\n', ["a", "b"]),
    ("a.csv", "id,text\n1,a, b", "Put quotes around a cell", 'id,text\n1,"a, b"', ["a, b"]),
    ("a.tsv", '"text"\n5" nail', "a bare quote", '"text"\n"5"" nail"', ['5" nail']),
]


@pytest.mark.parametrize(("name", "content", "says", "mended", "texts"), TEXT_FILES)
def test_a_file_of_text_is_mended(tiny, name, content, says, mended, texts):
    message_of(says, ap.prepare, write(name, content), "out", 32, tokenizer=tiny)
    ap.prepare(write(name, mended), "out", 32, tokenizer=tiny)
    assert pieces("out") == sorted(tiny.encode(f"{text}<E>") for text in texts)


def test_a_document_over_the_limit_is_split_into_files(tiny, monkeypatch):
    monkeypatch.setattr("arrowpack.sources.text.MAX_ROW_BYTES", 4)
    write("in/a.txt", "a lamp")
    message_of("Split it into several files", ap.prepare, "in", "out", 8, tokenizer=tiny)
    write_all({"in/a.txt": "a", "in/b.txt": "lamp"})
    ap.prepare("in", "out", 8, tokenizer=tiny)
    assert pieces("out") == sorted(tiny(["a<E>", "lamp<E>"])["input_ids"])
