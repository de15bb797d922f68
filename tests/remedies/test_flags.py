"""Flags as people write them, and the advice of the commands' own errors."""

import json
import shutil
from pathlib import Path

import pytest

import arrowpack as ap
from tests.helpers import CORPUS, contents, need, read_packs
from tests.remedies.advice import (
    TINY,
    A,
    advised,
    error_of,
    flag_in,
    message_of,
    pieces,
    succeeds,
    write,
)

PACK = "pack", "in.parquet", "out", "--seq-length", 4
PREPARE = "prepare", "in.jsonl", "out", "--seq-length", 32


@pytest.fixture(autouse=True)
def _sources():
    write("in.parquet", A)
    write("in.jsonl", {"text": ["a lamp", "on"]})


def stored_options(folder="out"):
    return json.loads(Path(folder, "_arrowpack.json").read_text())["options"]


COUNTS = {
    "100M": 100_000_000,
    "100m": 100_000_000,
    "32k": 32_000,
    "1.5B": 1_500_000_000,
    "2G": 2_000_000_000,
    "1T": 10**12,
    "8Mi": 8 * 2**20,
    "1e8": 100_000_000,
    "1.1 M": 1_100_000,
    "1,000,000": 1_000_000,
    "50_000": 50_000,
    "700": 700,
}


@pytest.mark.parametrize("name", ["shard_size", "window"])
@pytest.mark.parametrize("text", COUNTS)
def test_a_number_of_tokens_may_have_a_unit(cli, name, text):
    succeeds(cli, *PACK, "--" + name.replace("_", "-"), text)
    ap.pack_files("in.parquet", "python", 4, **{name: text})
    assert stored_options()[name] == stored_options("python")[name] == COUNTS[text]


@pytest.mark.parametrize("text", ["", "M", "0", "-5", "0M", "1.5", "1,5M", "1X", "nan", "1e999"])
def test_what_is_no_number_of_tokens_is_refused(cli, text):
    error_of("--shard-size must be", cli, *PACK, f"--shard-size={text}")


@pytest.mark.parametrize("text", ["100MB", "1GiB", "500kb"])
def test_a_size_in_bytes_is_not_taken_for_tokens(cli, text):
    error = error_of("is a size in bytes", cli, *PACK, "--shard-size", text)
    succeeds(cli, *PACK, *flag_in(error, "--shard-size"))
    assert stored_options()["shard_size"] == 100_000_000


@pytest.mark.parametrize(
    ("text", "share"), [("1%", 0.01), ("2.9%", 0.029), ("10 %", 0.1), (".05", 0.05), ("5e-2", 0.05)]
)
def test_a_share_may_be_a_percentage(cli, text, share):
    write("in.parquet", CORPUS)
    succeeds(cli, "pack", "in.parquet", "out", "--seq-length", 64, "--holdout", text)
    ap.pack_files("in.parquet", "text", 64, holdout=text)
    ap.pack_files("in.parquet", "number", 64, holdout=share)
    for folder in ("out", "text"):
        assert contents(Path(folder, "validation")) == contents(Path("number", "validation"))


@pytest.mark.parametrize("text", ["0", "0%", "1", "10", "100%", "-1%", "1%%", "1/10", "nan"])
def test_what_is_no_share_is_refused(cli, text):
    error_of("such as 0.01 or 1%", cli, *PACK, f"--holdout={text}")


def padding_of(folder):
    """The ids that a job padded with."""
    packs = read_packs(Path(folder)).to_pylist()
    cells = (zip(pack["input_ids"], pack["segment_ids"], strict=True) for pack in packs)
    return {token for own in cells for token, segment in own if not segment}


def tokenizer_with(**tokens):
    config = shutil.copytree(TINY, Path("tokenizer")) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | tokens))
    return need("transformers").AutoTokenizer.from_pretrained("tokenizer")


@pytest.mark.parametrize("flags", [["--pad"], ["--align", 16]])
def test_prepare_pads_with_the_tokenizers_pad_token(cli, flags):
    tokenizer = tokenizer_with(pad_token="<pad>")
    for _ in ("a new job", "the same job again"):
        succeeds(cli, *PREPARE, "--tokenizer", "tokenizer", *flags)
    assert padding_of("out") == {tokenizer.convert_tokens_to_ids("<pad>")}
    assert pieces("out") == sorted(tokenizer(["a lamp<E>", "on<E>"])["input_ids"])
    succeeds(cli, "verify", "in.jsonl", "out")


def test_a_given_pad_id_replaces_the_tokenizers():
    tokenizer = tokenizer_with(pad_token="<pad>")
    ap.prepare("in.jsonl", "out", 32, tokenizer=tokenizer, pad=True, pad_values={"input_ids": 9})
    assert padding_of("out") == {9}


def test_without_a_pad_token_prepare_offers_the_eos(cli, tiny):
    command = *PREPARE, "--tokenizer", TINY, "--pad"
    error = error_of("has no pad token", cli, *command)
    succeeds(cli, *command, *flag_in(error, "--pad-values"))
    assert padding_of("out") == {tiny.eos_token_id}


def test_without_an_eos_either_prepare_asks_for_an_id():
    options = {"tokenizer": tokenizer_with(eos_token=None), "eos_token": "<E>", "pad": True}
    message = message_of("has no pad token", ap.prepare, "in.jsonl", "out", 32, **options)
    ap.prepare("in.jsonl", "out", 32, **options, **advised(message, "pad_values", 9))
    assert padding_of("out") == {9}


def test_a_pad_value_without_its_column_is_shown_with_it(cli):
    error = error_of("takes COLUMN=VALUE", cli, *PACK, "--pad", "--pad-values", 9)
    succeeds(cli, *PACK, "--pad", "--pad-values", error.split()[-1].rstrip("."))
    assert padding_of("out") == {9}


def test_packed_output_is_compared_as_its_source_is(cli):
    succeeds(cli, *PACK)
    of_packs, of_rows = (
        json.loads(succeeds(cli, "inspect", source, "--seq-length", 8, "--json"))
        for source in ("out", "in.parquet")
    )
    assert of_packs == of_rows
    assert {outcome["packs"] for outcome in of_packs["outcomes"]} == {1}
