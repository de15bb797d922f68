"""A long text is tokenised in sections, with the ids that it has as a whole."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.text.tokens.tokenizer import HARD_STRINGS
from tests.helpers import python, read_packs
from tests.text.chats import BERT, CHAT, GPT2, ROBERTA, SMOL, T5, load, write_rows

pytestmark = pytest.mark.slow
TEXTS = {
    "hard": "".join(HARD_STRINGS).replace("\r", "") * 40,
    "no spaces": "".join(chr(0x4E00 + n * n % 500) + "。" * (n % 9 == 0) for n in range(30_000)),
    "digits": "x" + "".join(str(n * n) for n in range(5000)),
    "one letter": "b" + "a" * 30_001,
    "escapes": '"\\\n\U0001f600é' * 6000,
}


@pytest.fixture(autouse=True)
def _short_sections(monkeypatch):
    for module in (
        "core.columns.values",
        "sources.text",
        "sources.json.columns",
        "text.rows.plain",
    ):
        monkeypatch.setattr(f"arrowpack.{module}.LONG", 10_000)
    for module in ("util.long_text", "sources.json.columns"):
        monkeypatch.setattr(f"arrowpack.{module}.CHUNK", 3001)


def whole(name, text):
    ids = load(name).encode(text, verbose=False)
    return ids if name in (BERT, ROBERTA, T5) else [*ids, load(name).eos_token_id]


@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA, T5, BERT])
@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_sections_give_the_ids_of_the_whole(name, engine):
    texts = ["a", *TEXTS.values(), "b"]
    found = ap.tokenize({"text": texts}, load(name), engine=engine)["input_ids"]
    assert found == [whole(name, text) for text in texts]


def write(path, text):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": ["a", text]}), path)
    elif path.suffix == ".jsonl":
        line = json.dumps({"text": text}, ensure_ascii=path.stem == "ascii")
        path.write_text(f'{{"text": "a"}}\n{line}', encoding="utf-8")
    else:
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.parquet", "ascii.jsonl", "utf8.jsonl"])
def test_each_kind_of_file_gives_those_ids(tmp_path, cli, name):
    text = TEXTS["escapes"] + TEXTS["hard"]
    source = write(tmp_path / name, text)
    ap.prepare(source, tmp_path / "out", 512, tokenizer=GPT2, row_index="row")
    rows = ap.unpack(read_packs(tmp_path / "out"), row_index="row")
    assert rows["input_ids"][-1].as_py() == whole(GPT2, text)
    assert cli("verify", source, tmp_path / "out").code == 0


def test_a_long_text_has_one_start_and_one_end_and_a_mask_beside_chats():
    text = TEXTS["hard"].rstrip()
    found = ap.tokenize({"text": [f"<s>{text}</s></s>\n"]}, load(ROBERTA))
    assert found["input_ids"] == [whole(ROBERTA, text)]
    found = ap.tokenize({"text": [text, None], "messages": [None, CHAT]}, load(SMOL))
    assert found["assistant_masks"][0] == [1] * len(whole(SMOL, text))


@pytest.mark.parametrize(
    ("middle", "message"), [("<|endoftext|>", "special_tokens='text'"), ("\ud800", "surrogate")]
)
def test_a_long_text_can_be_a_bad_row(tmp_path, middle, message):
    rows = [{"text": "a"}, {"text": TEXTS["hard"] + middle + TEXTS["hard"]}]
    source = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(ValueError, match=f"row 1.*{message}"):
        ap.prepare(source, tmp_path / "out", 512, tokenizer=GPT2)
    assert ap.prepare(source, tmp_path / "out", 512, tokenizer=GPT2, max_bad_rows=1).tokens_in == 2


LINE = "A crab \U0001f980 reads one more line of the long book, and then turns the page. "
PEAK = """
import pathlib, re, sys
from arrowpack.cli import run
try:
    run()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif("sys.platform != 'linux'")
@pytest.mark.parametrize(
    ("name", "line", "tokenizer"),
    [("book.txt", LINE, GPT2), ("utf8.jsonl", LINE, GPT2), ("digits.txt", "3141592653", SMOL)],
    ids=["text", "json", "a token for each byte"],
)
def test_a_document_of_the_largest_size_needs_little_memory(tmp_path, name, line, tokenizer):
    source = write(tmp_path / name, line * ((255 << 20) // len(line.encode())))
    flags = "--tokenizer", tokenizer, "--seq-length", 2048
    result = python("-c", PEAK, "prepare", source, tmp_path / "out", *flags)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[-1]) < 1.2 * 2**20
