import gzip
import json

import numpy as np
import pytest

import arrowpack as ap
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.formats import text_files
from arrowpack.jobs.reading.shard_reader import ShardReader
from arrowpack.options import Options
from arrowpack.sources.listing import find_files, parse_sources
from arrowpack.storage.settings import Settings
from tests.helpers import read_packs
from tests.remedies.advice import advised, error_of, flag_in, message_of, succeeds, write
from tests.text.chats import GPT2, load

END = "<|endoftext|>"


def documents(path, separator, shard_size=1000):
    settings = Settings(Options(8), None, shard_size, separator=separator)
    files = text_files(find_files(parse_sources(path), as_text=True), settings)
    shards = Corpus.open(files, shard_size=shard_size).shards(shard_size)
    tables = [table for shard in shards for table in ShardReader(shard, None, lambda *_: None)]
    return [text for table in tables for text in table["text"].to_pylist()]


def decoded(folder):
    rows = ap.unpack(read_packs(folder), row_index="row")["input_ids"].to_pylist()
    return [load(GPT2).decode(ids).removesuffix(END) for ids in rows]


@pytest.mark.parametrize("separator", ["\n", "\n\n", "aba", "é", "\n-\n", "a\n"])
@pytest.mark.parametrize("seed", range(8))
def test_the_rows_are_those_of_split_wherever_units_and_chunks_end(
    tmp_path, monkeypatch, separator, seed
):
    monkeypatch.setattr("arrowpack.util.long_text.CHUNK", seed + 1)
    monkeypatch.setattr("arrowpack.sources.separated._SEARCH_BYTES", 3)
    words = ["a", "b", "é", "-", "\n", "\r\n", "\r", "\ufeff", separator]
    text = "".join(np.random.default_rng(seed).choice(words, 300))
    path = write(tmp_path / "a.txt", "\ufeff" * (seed % 2) + text)
    *ended, last = path.read_text("utf-8-sig").split(separator)
    expected = [part if part.strip() else "" for part in ended]
    if last.strip():
        expected.append(last)
    assert documents(path, separator, 4 * (seed + 1)) == expected
    compressed = write(tmp_path / "a.txt.gz", gzip.compress(path.read_bytes()))
    assert documents(compressed, separator) == expected


def test_the_limit_is_for_a_document_and_not_for_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("arrowpack.sources.separated.MAX_ROW_BYTES", 100)
    assert documents(write(tmp_path / "a.txt", "abc\n" * 99), "\n") == ["abc"] * 99
    message_of("over 100", documents, write(tmp_path / "a.txt", "\n" + "abc" * 99), "\n")


def test_a_separator_must_occur_in_some_file(tmp_path):
    write(tmp_path / "a.txt", "one")
    message_of("Check its spelling", documents, tmp_path, "|")
    write(tmp_path / "b.txt", "two|three")
    assert documents(tmp_path, "|") == ["one", "two", "three"]


@pytest.mark.slow
def test_a_document_on_each_line(cli, tmp_path):
    lines = [f"Line {number} é" for number in range(300)]
    path = write(tmp_path / "a.txt", "\ufeff" + "".join(f"{line}\r\n" for line in lines))
    flags = ["--tokenizer", GPT2, "--seq-length", 64, "--separator"]
    job = ["prepare", path, tmp_path / "out", "--shard-size", 200, "--row-index", "row", *flags]
    succeeds(cli, *job, r"\n")
    assert len(list((tmp_path / "out").glob("part-*"))) > 2
    assert decoded(tmp_path / "out") == lines
    succeeds(cli, "verify", path, tmp_path / "out")
    succeeds(cli, *job, r"\r\n")
    error_of("separator was", cli, *job, "é")
    assert json.loads(succeeds(cli, "inspect", path, *flags, "\n", "--json"))["sequences"] == 300
    printed = error_of("Check its spelling", cli, *job, r"\n\n")
    assert flag_in(printed, "--separator") == ["--separator", r"\n\n"]


@pytest.mark.slow
def test_the_error_about_a_special_token_offers_it(tmp_path):
    path = write(tmp_path / "a.txt", f"One.{END}Two.{END}\n")
    options = {"tokenizer": load(GPT2), "row_index": "row"}
    message = message_of("special token", ap.prepare, path, tmp_path / "out", 64, **options)
    ap.prepare(path, tmp_path / "out", 64, **options, **advised(message, "separator"))
    assert decoded(tmp_path / "out") == ["One.", "Two."]


@pytest.mark.slow
def test_a_bad_row_has_the_number_of_its_line(tmp_path):
    before = "".join(f"{number}\n\n" for number in range(200))
    path = write(tmp_path / "a.txt", before + f"a {END} b\n" + "text\n" * 50)
    options = {"separator": "\n", "shard_size": 40, "max_bad_rows": 1, "holdout": 0.5}
    report = ap.prepare(path, tmp_path / "out", 64, tokenizer=load(GPT2), window="all", **options)
    assert [bad.row for bad in report.bad_rows] == [400]
    assert (report.sequences, report.sequences_empty) == (450, 200)
