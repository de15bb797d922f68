"""Errors of the commands that read packs: export, unpack, show and verify."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.remedies.advice import (
    TINY,
    A,
    B,
    advised,
    error_of,
    flag_in,
    message_of,
    succeeds,
    write,
)

EOD = 9
ENDED = [[1, 2, EOD], [3, EOD]]
IDS = [1, 2, EOD, 3, EOD]


def pack(rows, destination="out", seq_length=6, **options):
    ap.pack_files(write("in.parquet", rows), destination, seq_length, seed=None, **options)


def export(format="megatron", destination="corpus", **options):
    """The stored ids of a Megatron export, or the columns of an MDS export."""
    ap.export("out", destination, format, **options)
    if format == "mds":
        return json.loads(Path(destination, "index.json").read_text())["shards"][0]["column_names"]
    return np.fromfile(f"{destination}.bin", "<u2").tolist()


def with_columns(**columns):
    return {"input_ids": ENDED, **columns}


MEGATRON = {"format": "megatron", "eod": EOD}
MDS = {"format": "mds"}
MDS_COLUMNS = ["input_ids", "position_ids", "seq_lengths"]
MASK = [[0, 0, 1], [0, 1]]

# The rows, the options of the export, the advice, a value for it, and what is then exported.
EXPORTS = [
    (ENDED, {}, "eod=", EOD, IDS),
    (ENDED, {**MDS, "eod": EOD}, "format=", None, IDS),
    (ENDED, {"tokens_as": "tokens"}, "format=", None, [*MDS_COLUMNS[1:], "tokens"]),
    (with_columns(weight=[1, 2]), MEGATRON, "drop=", None, IDS),
    (with_columns(loss_mask=MASK), MEGATRON, "drop=", None, IDS),
    (with_columns(speaker=MASK), MEGATRON, "drop=", None, IDS),
    ([[1, 2, 3, 4, 5, EOD], [2**40, EOD]], MEGATRON, "drop=", None, [1, 2, 3, 4, 5, EOD]),
    (with_columns(blob=[b"a", b"b"]), MDS, "drop=", None, MDS_COLUMNS),
    (with_columns(score=[1, None]), MDS, "drop=", None, MDS_COLUMNS),
    (
        with_columns(tokens=[3, 2]),
        {**MDS, "tokens_as": "tokens"},
        "drop=",
        None,
        [*MDS_COLUMNS[1:], "tokens"],
    ),
    # The advice keeps what was dropped already.
    (
        with_columns(weight=[1, 2], loss_mask=MASK),
        {**MEGATRON, "drop": ["weight"]},
        "drop=",
        None,
        IDS,
    ),
    (
        with_columns(weight=[1, 2], reward=[1, 2]),
        {**MEGATRON, "drop": ["weight"]},
        "drop=",
        None,
        IDS,
    ),
    (with_columns(a=[b"a"] * 2, b=[b"b"] * 2), {**MDS, "drop": ["a"]}, "drop=", None, MDS_COLUMNS),
]


@pytest.mark.filterwarnings("ignore:Packs left out for an id")
@pytest.mark.parametrize(("rows", "options", "advice", "chosen", "exported"), EXPORTS)
def test_the_advised_option_gives_an_export(rows, options, advice, chosen, exported):
    pack(rows)
    message = message_of(advice, export, **options)
    assert export(**options | advised(message, advice, chosen)) == exported


def test_two_streams_are_sent_to_the_format_that_holds_them():
    pack(with_columns(labels=B), budgets={"labels": 4})
    message = message_of("one stream of tokens", export, **MEGATRON)
    assert {"input_ids", "labels"} <= {*export(**advised(message, "format"))}


@pytest.mark.parametrize(
    ("destination", "says"), [("out/corpus", "Choose another place"), ("taken", "Move it")]
)
def test_an_export_goes_to_another_place(destination, says):
    pack(ENDED)
    write("taken.idx", "mine")
    message_of(says, export, destination=destination, **MEGATRON)
    assert export(**MEGATRON) == IDS


def test_a_flag_is_quoted_for_the_shell(cli):
    pack(with_columns(**{"sample weight": [1, 2]}))
    command = "export", "out", "corpus", "--format", "megatron", "--eod", EOD
    succeeds(cli, *command, *flag_in(error_of("--drop", cli, *command), "--drop"))
    assert np.fromfile("corpus.bin", "<u2").tolist() == IDS


def change(tokenizer):
    write(tokenizer / "chat_template.jinja", "another")


def empty(tokenizer):
    """A folder that is gone would be looked for on the Hub."""
    shutil.rmtree(tokenizer)
    tokenizer.mkdir()


@pytest.fixture(params=[change, empty])
def _without_its_tokenizer(request, tiny):
    """A job whose tokenizer isn't where it was."""
    tokenizer = shutil.copytree(TINY, Path("tokenizer"))
    ap.prepare(write("in.txt", "a lamp"), "out", 8, tokenizer=tokenizer)
    request.param(tokenizer)


@pytest.mark.usefixtures("_without_its_tokenizer")
def test_an_export_without_the_jobs_tokenizer_asks_for_the_id(tiny):
    message = message_of("the job's tokenizer", export)
    assert export(**advised(message, "eod", tiny.eos_token_id)) == tiny.encode("a lamp<E>")


@pytest.mark.usefixtures("_without_its_tokenizer")
@pytest.mark.parametrize(("command", "shows"), [("show out", "a lamp"), ("verify in.txt out", "1")])
def test_other_commands_ask_for_the_tokenizer(cli, command, shows):
    error_of("--tokenizer", cli, *command.split())
    assert shows in succeeds(cli, *command.split(), "--tokenizer", TINY)


@pytest.mark.parametrize("source", ["out", "foreign.parquet"])
def test_packs_of_ids_are_shown_with_a_tokenizer(cli, tiny, source):
    rows = [tiny.encode("a lamp")]
    pack(rows, seq_length=16)
    write("foreign.parquet", ap.pack(pa.table({"input_ids": rows}), 16))
    error_of("Pass --tokenizer", cli, "show", source)
    assert "a lamp" in succeeds(cli, "show", source, "--tokenizer", TINY)


def unpacked(cli, source, *flags, destination="rows.parquet"):
    succeeds(cli, "unpack", source, destination, *flags)
    return pq.read_table(destination)["input_ids"].to_pylist()


def test_split_sequences_are_joined_or_left_in_pieces(cli):
    pack(A, seq_length=2, overflow="split")
    error = error_of("Pack again into a new folder", cli, "unpack", "out", "rows.parquet")
    job = "pack", "in.parquet", "new", "--seq-length", 2, "--overflow", "split"
    succeeds(cli, *job, *flag_in(error, "--row-index"))
    assert unpacked(cli, "new") == A
    flag = error.split()[-1].rstrip(".")
    assert sorted(unpacked(cli, "out", flag, destination="pieces")) == [[1, 2], [3], [4, 5]]


def test_a_file_that_is_no_part_is_moved_out(cli):
    pack(A)
    write("out/mine.parquet", B)
    error_of("mine.parquet. Move them out", cli, "unpack", "out", "rows.parquet")
    Path("out/mine.parquet").rename("mine.parquet")
    assert unpacked(cli, "out") == A


def test_jobs_with_row_numbers_are_unpacked_one_by_one(cli):
    pack(A, "all/a", row_index="row")
    pack(B, "all/b", row_index="row")
    error_of("one by one", cli, "unpack", "all", "rows.parquet", "--row-index", "row")
    found = [unpacked(cli, f"all/{name}", "--row-index", "row", destination=name) for name in "ab"]
    assert found == [A, B]
