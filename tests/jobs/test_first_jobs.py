import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.verify.check import verify
from arrowpack.report import SPLIT_BEFORE
from tests.helpers import CORPUS, SMALL, contents, read_packs
from tests.remedies.advice import TINY, advised, message_of, pieces, succeeds, write
from tests.text.chats import GPT2

PADS = {"pad": True, "align": 4, "pad_values": {"input_ids": 0, "labels": -100}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("arrowpack.jobs.pack.checks._ALLOWED_EXCESS", 10)


def first_job(table, name="packed", seq_length=64, **options):
    pq.write_table(pa.table(table), "rows.parquet", row_group_size=45)
    return ap.pack_files("rows.parquet", name, seq_length, **SMALL | options)


def again(tmp_path, source="packed", **options):
    """The packs of a second job, which is verified."""
    ap.pack_files(source, "longer", 256, **SMALL | options)
    sources = source if isinstance(source, list) else [source]
    assert verify(sources, "longer", Runner()).problems == []
    return read_packs(tmp_path / "longer")


def by_id(packs):
    return ap.unpack(packs).sort_by("id").to_pydict()


@pytest.mark.parametrize("first", [{}, PADS, {"window": "all", "position_start": 2}])
@pytest.mark.parametrize("second", [{}, {"window": "all", **PADS}])
def test_the_pieces_are_packed_again(tmp_path, first, second):
    before = first_job(CORPUS, **first)
    packs = again(tmp_path, **second)
    assert by_id(packs) == CORPUS.to_pydict()
    assert len(packs) < before.packs / 3
    assert packs["position_ids"][0][0].as_py() == 0


def test_one_file_and_several_jobs(tmp_path):
    first_job(CORPUS[:300], "a.parquet")
    first_job(CORPUS[300:], "b", 50)
    assert by_id(again(tmp_path, ["a.parquet", "b"])) == CORPUS.to_pydict()


def test_it_resumes_and_says_how_many_sequences_were_split(cli, tmp_path):
    before = first_job(CORPUS, seq_length=16, overflow="split", window="all")
    command = ["pack", "packed", "longer", "--seq-length", 256, "--shard-size", 2000]
    assert f"{SPLIT_BEFORE!r}: {before.sequences_split}" in succeeds(cli, *command)
    assert pieces("longer") == pieces("packed")
    whole = contents(tmp_path / "longer")
    (tmp_path / "longer" / "part-00001.parquet").unlink()
    succeeds(cli, *command, "--workers", 1)
    assert contents(tmp_path / "longer") == whole
    third = ap.pack_files("longer", "third", 512, holdout=0.5)
    assert third.notes == {SPLIT_BEFORE: before.sequences_split}
    found = json.loads(succeeds(cli, "inspect", "packed", "--seq-length", 256, "--json"))
    assert found["sequences"] == len(pieces("packed"))


def test_chosen_columns_are_those_of_the_pieces(tmp_path):
    first_job(CORPUS)
    assert pieces(again(tmp_path, columns=["input_ids"])) == CORPUS["input_ids"].to_pylist()


def test_carried_lists_stay_carried(tmp_path):
    rows = {"id": [0, 1], "ids": [[1, 2], [3, 4]], "tags": [[5, 6], [7, 8]]}
    first_job(rows, column="ids", carry=["tags"])
    packs = again(tmp_path)
    assert by_id(packs) == rows
    assert sorted(packs["tags"][0].as_py()) == rows["tags"]


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("second", [False, True])
def test_pairs_stay_together_in_plain_packs_and_in_trees(tmp_path, first, second):
    ids = [[row // 2 + 1] * (row // 2 % 9 + 2) + [1000 - row] for row in range(400)]
    rows = {
        "id": list(range(400)),
        "input_ids": ids,
        "completion_mask": [[0] * (len(row) - 1) + [1] for row in ids],
        "pair": [row // 2 for row in range(400)],
        "chosen": [True, False] * 200,
    }
    assert bool(first_job(rows, group_by="pair", share_prefixes=first).tokens_shared) == first
    packs = again(tmp_path, share_prefixes=second)
    assert by_id(packs) == rows
    for pairs, chosen in zip(packs["pair"].to_pylist(), packs["chosen"].to_pylist(), strict=True):
        assert pairs[::2] == pairs[1::2]
        assert chosen == [True, False] * (len(pairs) // 2)


def test_groups_that_could_be_confused_are_refused(tmp_path):
    first_job(CORPUS)
    message_of("no longer together", again, tmp_path, group_by="id")
    first_job(CORPUS, "a", group_by="id")
    first_job(CORPUS, "b", group_by="id")
    message_of("in a job of its own", again, tmp_path, ["a", "b"])
    message_of("needs that column", again, tmp_path, "a", group_by="id", columns=["input_ids"])


def test_budgets_must_be_given_again(tmp_path):
    rows = {"id": [0, 1, 2], "input_ids": [[1, 2], [3], [4]], "labels": [[5], [6, 7, 8], []]}
    first_job(rows, budgets={"labels": 3})
    message = message_of("with budgets", again, tmp_path)
    packs = again(tmp_path, **advised(message, "budgets", 8))
    assert (by_id(packs), len(packs)) == (rows, 1)


def test_the_first_row_index_still_restores_the_source(tmp_path):
    first_job(CORPUS, row_index="row")
    packs = again(tmp_path, row_index="piece")
    assert ap.unpack(packs, row_index="row").drop_columns("piece") == CORPUS
    first_pieces = ap.unpack(read_packs(tmp_path / "packed"))
    assert ap.unpack(packs, row_index="piece") == first_pieces


def test_a_row_index_that_would_join_wrong_pieces_is_refused(tmp_path):
    first_job(CORPUS, "a", row_index="row")
    first_job(CORPUS, "b", row_index="row")
    message_of("would repeat", again, tmp_path, ["a", "b"])
    first_job(CORPUS, seq_length=16, overflow="split", row_index="row")
    ap.pack_files("a", "shorter", 16, overflow="split")
    message_of("couldn't join", again, tmp_path, "shorter")
    message = message_of("couldn't join", again, tmp_path)
    assert pieces(again(tmp_path, **advised(message, "columns"))) == pieces("packed")


def test_a_source_must_be_the_whole_output_and_no_more(tmp_path):
    first_job(CORPUS)
    for source in ["packed", "rows.parquet"], ["rows.parquet", "packed"]:
        message_of("separate jobs", again, tmp_path, source, columns=["input_ids"])
    shutil.copy("packed/part-00001.parquet", "packed/part-00099.parquet")
    message_of("isn't a part", again, tmp_path)
    (tmp_path / "packed" / "part-00099.parquet").unlink()
    (tmp_path / "packed" / "part-00001.parquet").unlink()
    message_of("is missing", again, tmp_path)


@pytest.mark.slow
def test_the_tokenizer_is_still_known(cli):
    write("a.jsonl", {"text": ["one two", "three"]})
    for name, tokenizer in ("a", GPT2), ("b", TINY):
        ap.prepare("a.jsonl", name, 32, tokenizer=tokenizer)
        ap.pack_files(name, f"{name}-longer", 64)
    ap.pack_files("a-longer", "a-again", 64)
    assert "one two" in succeeds(cli, "show", "a-again")
    succeeds(cli, "export", "a-again", "corpus", "--format", "megatron")
    sources = {"a": "a-again", "b": "b-longer"}
    message_of("tokenizer's sha256", ap.Mix, sources, [(2, {"a": 1, "b": 1})])
    message_of("tokenizer's sha256", ap.pack_files, ["a", "b"], "both", 64)


def test_saved_packs_dont_pass_for_rows_when_their_boundaries_are_left_out(cli, tmp_path):
    saved, rows = tmp_path / "saved.parquet", tmp_path / "rows.parquet"
    pq.write_table(ap.pack(CORPUS, 64), saved)
    with pytest.raises(ap.ArrowpackError, match=r"packed already\. Run unpack"):
        ap.pack_files(saved, tmp_path / "longer", 128, columns=["input_ids"])
    assert cli("unpack", saved, rows).code == 0
    report = ap.pack_files(rows, tmp_path / "longer", 128, columns=["input_ids"])
    assert report.sequences == len(CORPUS)
