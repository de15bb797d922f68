"""`scripts/prepare.py`, with real tokenizers."""

import json
import runpy
import sys

import pytest

import arrowpack as ap
import arrowpack.cli
from tests.helpers import ROOT, need, read_packs, shared

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)

pytestmark = pytest.mark.slow


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Gives the tokenizer, and the sequences that were packed."""
    transformers = need("transformers")

    def run(source, name, *flags, seq_length=32768):
        out = tmp_path / "out"
        args = [source, out, "--tokenizer", name, "--seq-length", seq_length, "--overwrite", *flags]
        monkeypatch.setattr(
            sys, "argv", ["prepare.py", *map(str, args), "--strategy", "sequential"]
        )
        monkeypatch.setattr("arrowpack.cli.run", arrowpack.cli.main)  # `run` is for a whole process
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(ROOT / "scripts" / "prepare.py"), run_name="__main__")
        if stopped.value.code:
            raise stopped.value
        rows = ap.unpack(read_packs(out)).to_pylist()
        return transformers.AutoTokenizer.from_pretrained(name), rows

    return run


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def trained(tokenizer, row, mask):
    return tokenizer.decode(
        [token for token, on in zip(row["input_ids"], row[mask], strict=True) if on]
    )


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_text(prepare, name):
    source = shared("text/rust_book.jsonl")
    tokenizer, rows = prepare(source, name, "--keep", "path")
    assert rows == [
        {"input_ids": [*tokenizer.encode(row["text"]), tokenizer.eos_token_id], "path": row["path"]}
        for row in rows_of(source)
    ]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_prompts_and_completions(prepare, name):
    source = shared("text/gsm8k_1000.jsonl")
    tokenizer, rows = prepare(
        source, name, "--prompt-column", "question", "--completion-column", "answer"
    )
    for row, given in zip(rows, rows_of(source), strict=True):
        answer = given["answer"] + tokenizer.eos_token
        assert tokenizer.decode(row["input_ids"]) == given["question"] + answer
        assert trained(tokenizer, row, "completion_mask").endswith(answer)
        first = row["completion_mask"].index(1)
        assert len(tokenizer.decode(row["input_ids"][first + 1 :])) < len(answer)


def test_chats_under_the_tokenizers_own_template(prepare):
    source = shared("text/mt_bench_chat.jsonl")
    tokenizer, rows = prepare(source, SMOL)
    assert "assistant_masks" in rows[0]
    for row, given in zip(rows, rows_of(source), strict=True):
        text = tokenizer.apply_chat_template(given["messages"], tokenize=False)
        assert tokenizer.decode(row["input_ids"]) == text.rstrip()
        assert row["input_ids"][-2] != row["input_ids"][-1] == tokenizer.eos_token_id


def test_chats_get_masks_where_the_template_marks_them(prepare, tmp_path):
    source = shared("text/mt_bench_chat.jsonl")
    (tmp_path / "chat.jinja").write_text(MARKED)
    tokenizer, rows = prepare(source, SMOL, "--chat-template", tmp_path / "chat.jinja")
    for row, given in zip(rows, rows_of(source), strict=True):
        answers = [turn["content"] for turn in given["messages"] if turn["role"] == "assistant"]
        assert (
            trained(tokenizer, row, "assistant_masks").split()
            == "".join(answer + "<|im_end|>" for answer in answers).split()
        )


def test_one_eos_survives_truncation_in_a_file_from_windows(prepare, tmp_path):
    lines = ['{"text": "a b c d e f"}', "", '{"text": "a<|endoftext|>"}', '{"text": ""}', ""]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    tokenizer, rows = prepare(
        tmp_path / "in.jsonl", GPT2, "--overflow", "truncate", "--keep-last", 1, seq_length=3
    )
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == [
        "a b<|endoftext|>",
        "a<|endoftext|>",
    ]


def test_it_has_the_defaults_of_the_command(prepare, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"instruction": "x", "output": "y", "text": "a b c d"}')
    with pytest.raises(SystemExit, match="1"):
        prepare(tmp_path / "in.jsonl", SMOL, seq_length=3)
    assert "--columns instruction,output" in capsys.readouterr().err
    tokenizer, rows = prepare(tmp_path / "in.jsonl", GPT2, "--text-column", "text", seq_length=3)
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == ["a b c", " d<|endoftext|>"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"body": "a"}', "--text-column"),
        ('{"text": 5}', "'text' must hold text"),
        ('{"prompt": "a", "completion": null}', "row 0. Column 'completion' is null"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no chat template"),
    ],
)
def test_bad_input(prepare, tmp_path, capsys, line, message):
    (tmp_path / "in.jsonl").write_text(line)
    with pytest.raises(SystemExit, match="1"):
        prepare(tmp_path / "in.jsonl", GPT2)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
