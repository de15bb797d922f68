"""Errors about which files are read."""

import gzip
import shutil
from pathlib import Path

import datasets
import pytest

import arrowpack as ap
from tests.remedies.advice import TINY, A, B, message_of, paths_in, pieces, write, write_all

C = [[9]]
GZIPPED_B = gzip.compress(b'{"input_ids": [6]}\n{"input_ids": [7, 8]}\n')


def packed(source):
    ap.pack_files(source, "out", 4)
    return pieces("out")


# The files of the folder "in", what the error says, and the rows of the sources that it offers.
OFFERS = [
    ({"train-0.parquet": A, "train-1.parquet": B, "test.parquet": C}, "For train", A + B),
    ({"train/0.parquet": A, "train/x/1.parquet": B, "test/0.parquet": C}, "For train", A + B),
    ({"en/train.jsonl": A, "fr/train.jsonl": B, "en/test.jsonl": C}, "For train", A + B),
    ({"split=train/0.parquet": A, "split=test/0.parquet": C}, "For train", A),
    ({"test.parquet": A, "validation.parquet": C}, "For test", A),
    ({"a.parquet": A, "b.parquet": B, "test.parquet": C}, "For the others", A + B),
    ({"a.parquet": A, "b.parquet": B, "c.xlsx": b""}, "to leave them out", A + B),
    ({"a.parquet": A, "x/b.parquet": B, "x/c.zip": b""}, "to leave them out", A + B),
    ({"a.jsonl": A, "a.parquet": A, "b.jsonl": B, "b.parquet": B}, "Move the copies", A + B),
    ({"a.jsonl": A, "b.jsonl": B, "b.jsonl.gz": GZIPPED_B}, "Move the copies", A + B),
    ({"a.parquet": A, "b.json": B}, "Name one or more", A + B),
]


@pytest.mark.parametrize(("files", "says", "rows"), OFFERS)
def test_the_sources_that_are_offered_have_the_right_rows(files, says, rows):
    write_all({f"in/{name}": content for name, content in files.items()})
    assert packed(paths_in(message_of(says, packed, "in"))) == rows


@pytest.mark.parametrize(
    ("files", "says", "source", "rows"),
    [
        (
            {"in/train.parquet": A, "in/test.parquet": B},
            "give each split or each file as a source",
            ["in/train*", "in/test.parquet"],
            A + B,
        ),
        (
            {"in/a.jsonl": A, "in/a.parquet": B},
            "To read both, give each as a source",
            ["in/a.jsonl", "in/a.parquet"],
            A + B,
        ),
        (
            {"in/a.jsonl": A, "in/b.jsonl": {"text": ["x"]}, "in/c.jsonl": B},
            "b.jsonl has the column 'input_ids'. Leave that file out",
            ["in/a.jsonl", "in/c.jsonl"],
            A + B,
        ),
        ({"in/a.parquet": A, "in/b.parquet": b"PAR1"}, "leave it out", "in/a.parquet", A),
    ],
)
def test_naming_the_files_gives_their_rows(files, says, source, rows):
    write_all(files)
    message_of(says, packed, "in")
    assert packed(source) == rows


def test_a_file_that_two_sources_hold_is_named_once():
    write_all({"in/a.parquet": A, "in/b.parquet": B})
    message_of("a.parquet twice. Name it once", packed, ["in", "in/a.parquet"])
    assert packed("in") == A + B


def test_a_file_of_an_unknown_format_gets_one_of_the_endings():
    write("in.data", write("a.jsonl", A).read_bytes())
    message_of(" .jsonl,", packed, "in.data")
    assert packed(Path("in.data").rename("in.jsonl")) == A


def test_an_archive_is_unpacked():
    write("in/a.jsonl", A)
    shutil.make_archive("in/b", "zip", write("more/b.jsonl", B).parent)
    message_of("b.zip. Unpack or convert them", packed, "in")
    shutil.unpack_archive("in/b.zip", "in")
    Path("in/b.zip").unlink()
    assert packed("in") == A + B


@pytest.mark.parametrize(
    ("file", "content", "source"),
    [("a.txt", "on", "a.txt"), ("in/a.md", "on", "in"), ("in/a.csv", "text\non", "in")],
)
def test_text_files_are_sent_to_prepare(tiny, file, content, source):
    write(file, content)
    message_of("use prepare", packed, source)
    ap.prepare(source, "out", 8, tokenizer=tiny)
    assert pieces("out") == [tiny.encode("on<E>")]


def test_a_description_is_read_if_it_is_named(tiny):
    write("in/README.md", "on")
    message_of("read only if you name it", ap.prepare, "in", "out", 8, tokenizer=TINY)
    ap.prepare("in/README.md", "out", 8, tokenizer=tiny)
    assert pieces("out") == [tiny.encode("on<E>")]


def dataset(rows):
    return datasets.Dataset.from_dict({"input_ids": rows})


def test_one_split_of_saved_datasets_is_named():
    datasets.DatasetDict(train=dataset(A), test=dataset(B)).save_to_disk("in")
    message_of("test, train, which shouldn't be mixed. Name the folder of one", packed, "in")
    assert packed("in/train") == A


def test_a_damaged_saved_dataset_is_saved_again():
    dataset(A).save_to_disk("in")
    write("in/state.json", "{")
    message_of("Save it again", packed, "in")
    dataset(A).save_to_disk("in")
    assert packed("in") == A


@pytest.mark.parametrize(
    ("method", "name"), [("save_to_disk", "new"), ("to_parquet", "new.parquet")]
)
def test_the_rows_of_a_cache_are_written_once(method, name):
    Path("in").mkdir()
    rows = dataset(A)
    for digit in "01":
        rows = rows.map(cache_file_name=f"in/cache-{digit * 16}.arrow")
    message_of(method, packed, "in")
    getattr(rows, method)(name)
    assert packed(name) == A
