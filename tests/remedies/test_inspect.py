"""`inspect` on text says to pass a tokenizer."""

import json

import pytest

from tests.remedies.advice import TINY, error_of, flag_in, succeeds, write
from tests.text.chats import CHAT, answer, user, write_rows

PARTS = [user([{"type": "text", "text": "Q"}]), answer("A")]


def tokens_found(cli, *args):
    return json.loads(succeeds(cli, "inspect", *args, "--tokenizer", TINY, "--json"))["tokens"]


@pytest.mark.parametrize(
    ("file", "content", "source"),
    [
        ("a.jsonl", {"text": ["a lamp"]}, "a.jsonl"),
        ("a.parquet", {"text": ["a lamp"], "licenses": [["MIT"]]}, "a.parquet"),
        ("a.parquet", {"text": ["a lamp"], "embedding": [[0.5]]}, "a.parquet"),
        ("a.txt", "a lamp", "a.txt"),
        ("in/a.md", "a lamp", "in"),
        ("in/a.csv", "text\na lamp", "in/*.csv"),
    ],
)
def test_text_needs_a_tokenizer(cli, tiny, file, content, source):
    write(file, content)
    assert "prepare" not in error_of("pass --tokenizer NAME", cli, "inspect", source)
    assert tokens_found(cli, source) == len(tiny.encode("a lamp<E>"))


@pytest.mark.parametrize("chats", [[CHAT], [CHAT, PARTS]], ids=["plain", "of mixed types"])
def test_chats_need_a_tokenizer(cli, tiny, tmp_path, chats):
    source = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    assert "prepare" not in error_of("pass --tokenizer NAME", cli, "inspect", source)
    as_text = [CHAT, [user("Q"), answer("A")]][: len(chats)]
    assert tokens_found(cli, source) == sum(
        map(len, tiny.apply_chat_template(as_text)["input_ids"])
    )


def test_a_column_of_text_is_named_with_another_flag(cli, tiny):
    write("a.jsonl", {"body": ["a lamp"]})
    error = error_of("pass --tokenizer NAME", cli, "inspect", "a.jsonl", "--column", "body")
    found = tokens_found(cli, "a.jsonl", *flag_in(error, "--text-column"))
    assert found == len(tiny.encode("a lamp<E>"))


@pytest.mark.parametrize("source", ["missing.txt", "a.xlsx"])
def test_a_tokenizer_is_not_advised_where_it_would_not_help(cli, source):
    write("a.xlsx", "")
    assert "--tokenizer" not in error_of(source, cli, "inspect", source)
