"""`prepare`, and `verify`, `inspect` and `show` on text."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.text.encoder import Encoder
from tests.helpers import contents, need, read_packs, shared
from tests.text.chats import (
    GPT2,
    SMOL,
    answer,
    call,
    columns_of,
    load,
    read_rows,
    template,
    tool,
    trained_runs,
    user,
    write_rows,
)

pytestmark = pytest.mark.slow
CHAT = {"messages": [user("Q"), answer("A")]}


@pytest.fixture
def sequences(tmp_path):
    """Prepares a source, and gives its sequences in their order."""

    def run(source, name=SMOL, seq_length=4096, **options):
        out = tmp_path / "out"
        ap.prepare(
            source,
            out,
            seq_length,
            tokenizer=load(name),
            row_index="row",
            overwrite=True,
            **options,
        )
        return ap.unpack(read_packs(out), row_index="row").to_pydict()

    return run


@pytest.fixture
def pairs(tmp_path):
    """Three files in two formats."""
    rows = read_rows(shared("text/gsm8k_preference.jsonl"))[:90]
    rows = [{**row, "id": number} for number, row in enumerate(rows)]
    (folder := tmp_path / "pairs").mkdir()
    write_rows(folder / "0.jsonl", rows[:30])
    pq.write_table(pa.Table.from_pylist(rows[30:60]), folder / "1.parquet", row_group_size=7)
    write_rows(folder / "2.jsonl", rows[60:])
    return folder, rows


def test_plain_text_is_split_by_default(cli, tmp_path):
    source, out = shared("text/rust_book.jsonl"), tmp_path / "out.parquet"
    flags = ["--tokenizer", GPT2, "--seq-length", 1024, "--json"]
    report = json.loads(
        cli("prepare", source, out, *flags, "--row-index", "row", "--keep", "path").out
    )
    assert report["tokens_dropped"] == 0 < report["sequences_split"]
    assert report["tokens_trained"] == report["tokens_out"]
    assert ap.unpack(read_packs(out), row_index="row").to_pylist() == [
        {"input_ids": [*load(GPT2).encode(row["text"], verbose=False), 50256], "path": row["path"]}
        for row in read_rows(source)
    ]
    assert cli("verify", source, out).code == 0
    [outcome] = json.loads(cli("inspect", source, *flags, "--strategy", "bfd").out)["outcomes"]
    assert (outcome["packs"], outcome["tokens_dropped"]) == (report["packs"], 0)


@pytest.mark.parametrize("window", [2000, "all"])
def test_pairs_stay_together_and_each_row_is_tokenised_once(
    sequences, pairs, cli, tmp_path, window, monkeypatch
):
    (folder, rows), seen, encode = pairs, [], Encoder.encode
    expected = ap.tokenize(columns_of(rows), load(SMOL), keep=["id"])
    monkeypatch.setattr(
        Encoder, "encode", lambda s, rows, *more: seen.extend(rows) or encode(s, rows, *more)
    )
    assert (
        sequences(folder, seq_length=2048, window=window, shard_size=1500, keep=["id"]) == expected
    )
    assert len(seen) == len(rows)
    assert len(contents(tmp_path / "out")) > 4
    for pack in read_packs(tmp_path / "out").to_pylist():
        assert pack["pair"][::2] == pack["pair"][1::2]
        assert pack["chosen"] == [True, False] * (len(pack["pair"]) // 2)
    assert cli("verify", folder, tmp_path / "out").code == 0

    rows[75]["rejected"] += "!"
    write_rows(folder / "2.jsonl", rows[60:])
    assert "2.jsonl: the piece of row 15 " in cli("verify", folder, tmp_path / "out").err


@pytest.mark.parametrize("window", [500, "all"])
def test_group_by_names_a_column_of_the_source(sequences, tmp_path, window):
    rows = [{"text": f"word {n} " * 9, "doc": n // 3} for n in range(60)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet", row_group_size=4)
    found = sequences(
        tmp_path / "in.parquet", seq_length=256, group_by="doc", shard_size=20, window=window
    )
    assert found == ap.tokenize(columns_of(rows), load(SMOL), keep=["doc"])
    for docs in read_packs(tmp_path / "out")["doc"].to_pylist():
        assert docs[::3] == docs[1::3] == docs[2::3]


def test_the_output_is_the_same_however_it_is_run_or_resumed(pairs, tmp_path):
    def run(name, **how):
        ap.prepare(pairs[0], tmp_path / name, 2048, tokenizer=SMOL, shard_size=1500, **how)
        return contents(tmp_path / name)

    alone = run("alone", workers=1)
    assert run("threads", workers=3, engine="tokenizers") == alone
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert run("processes", executor=executor) == alone
    (tmp_path / "alone" / "part-00001.parquet").unlink()
    assert run("alone") == alone


def test_a_row_is_rendered_as_written_whatever_came_before(sequences, tmp_path, monkeypatch):
    monkeypatch.setattr("arrowpack.sources.json.lines._BYTES_PER_BATCH", 200)
    late = [
        {
            "messages": [user("Q"), call("lamp", {"room": "hall"})],
            "tools": [tool("lamp", room="string")],
        },
        {"messages": [user("Q"), call("heat", {"room": 19, "big": 2**70, "day": "2020-01-01"})]},
        {
            "messages": [
                user([{"type": "text", "text": "a cat"}]),
                answer("A", reasoning_content="R"),
            ]
        },
    ]
    rows = [{**CHAT, "note": 1}] * 20 + [{**row, "note": "x2"} for row in late]
    how = {"chat_template": template("qwen3")}
    found = sequences(write_rows(tmp_path / "in.jsonl", rows), **how)["input_ids"][20:]
    late[2]["messages"][0] = user("a cat")
    for ids, row in zip(found, late, strict=True):
        text = load(SMOL).apply_chat_template(
            row["messages"], row.get("tools"), tokenize=False, **how
        )
        assert load(SMOL).decode(ids) == text.rstrip()


def test_parquet_files_with_other_structs_and_with_the_json_feature(sequences, tmp_path):
    chats = [[user("Q"), call("set", one)] for one in ({"room": "hall"}, {"room": 1}, {"to": None})]
    for number in (0, 1):
        pq.write_table(pa.table({"messages": [chats[number]]}), tmp_path / f"{number}.parquet")
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_dict({"messages": chats[2:]}, features).to_parquet(tmp_path / "2.parquet")
    how = {"chat_template": template("qwen2_5")}
    found = sequences(f"{tmp_path}/*.parquet", **how)
    assert found["input_ids"] == [
        ap.tokenize({"messages": [chat]}, load(SMOL), **how)["input_ids"][0] for chat in chats
    ]


@pytest.mark.parametrize("keep_last", [0, 1])
def test_a_cut_sequence_does_not_train_on_its_eos(tmp_path, keep_last):
    rows = [{"prompt": "a b c d e f g h", "completion": " i"}, {"prompt": "a", "completion": " b"}]
    source, how = (
        write_rows(tmp_path / "in.jsonl", rows),
        {"overflow": "truncate", "keep_last": keep_last},
    )
    report = ap.prepare(source, tmp_path / "out", 5, tokenizer=load(GPT2), **how)
    assert read_packs(tmp_path / "out")["completion_mask"].to_pylist() == [[0, 1, 1]]
    assert (report.sequences_untrained, report.tokens_trained) == (1, 2)


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_job_with_no_trained_token_is_an_error(tmp_path, name):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "a " * 99, "completion": "b"}] * 3)
    with pytest.raises(ap.ArrowpackError, match=r"None of the 3 .* has a trained token"):
        ap.prepare(source, tmp_path / name, 64, tokenizer=load(SMOL), overflow="truncate")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("window", [100, "all"])
def test_rows_with_special_tokens_need_a_choice_and_are_counted(tmp_path, window):
    for number in range(3):
        write_rows(tmp_path / f"{number}.jsonl", [{"text": "a<|endoftext|>b"}, {"text": "c"}])
    how = {"tokenizer": load(GPT2), "shard_size": 1, "window": window}
    with pytest.raises(ValueError, match=r"jsonl: .*row 0.*special_tokens='control'"):
        ap.prepare(f"{tmp_path}/*.jsonl", tmp_path / "out", 8, **how)
    report = ap.prepare(f"{tmp_path}/*.jsonl", tmp_path / "out", 8, special_tokens="control", **how)
    assert report.sequences_with_special_tokens == 3


@pytest.mark.parametrize("window", [100, "all"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("null", "Can't read"),
        ('{"messages": [', "Can't read"),
        ('{"body": "no format"}', "no column 'messages'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "'image'"),
        (json.dumps({"messages": [user("long " * 99), answer("A")]}), "--overflow split"),
    ],
)
def test_a_bad_row_is_named_with_its_file(cli, tmp_path, monkeypatch, line, message, window):
    monkeypatch.setattr("arrowpack.sources.json.lines._BYTES_PER_BATCH", 200)
    good = write_rows(tmp_path / "0.jsonl", [CHAT] * 7).read_text()
    (tmp_path / "1.jsonl").write_text(f"{good}\n{line}\n{good}")
    flags = ["--tokenizer", SMOL, "--seq-length", 64, "--overflow", "error", "--window", window]
    result = cli("prepare", f"{tmp_path}/*.jsonl", tmp_path / "out.parquet", *flags)
    [error] = [line for line in result.err.splitlines() if line.startswith("Error")]
    assert all(part in error for part in ("1.jsonl: ", "row 7", message))
    assert not (tmp_path / "out.parquet").exists()


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_job_knows_its_tokenizer_by_content(cli, tmp_path, name):
    source, folder = write_rows(tmp_path / "in.jsonl", [CHAT]), tmp_path / "tokenizer"
    tokenizer = need("transformers").AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)

    def prepare(*flags, tokenizer=folder):
        return cli(
            "prepare", source, tmp_path / name, "--tokenizer", tokenizer, "--seq-length", 64, *flags
        )

    assert prepare().code == prepare(tokenizer=SMOL).code == 0
    assert "train_on was None, and is now 'last'" in prepare("--train-on", "last").err
    tokenizer.chat_template += " "
    tokenizer.save_pretrained(folder)
    assert "another tokenizer" in prepare().err
    load(GPT2).save_pretrained(folder)
    assert "another tokenizer" in prepare().err
    assert "isn't the tokenizer that the job used" in cli("verify", source, tmp_path / name).err
    assert cli("verify", source, tmp_path / name, "--tokenizer", SMOL).code == 0


def test_a_template_file_and_a_source_from_windows(cli, tmp_path):
    (tmp_path / "chat.jinja").write_text(template("qwen2_5"), "utf-8-sig", newline="\r\n")
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(CHAT)}\n\n" * 2, "utf-8-sig", newline="\r\n")
    flags = ["--tokenizer", SMOL, "--seq-length", 128, "--chat-template", tmp_path / "chat.jinja"]
    assert cli("prepare", tmp_path / "in.jsonl", tmp_path / "out", *flags).code == 0
    expected = ap.tokenize(columns_of([CHAT] * 2), SMOL, chat_template=template("qwen2_5"))
    assert ap.unpack(read_packs(tmp_path / "out")).to_pydict() == expected
    assert trained_runs(load(SMOL), *(one[0] for one in expected.values())) == ["A<|im_end|>"]
    assert cli("verify", tmp_path / "in.jsonl", tmp_path / "out").code == 0


def test_show_marks_the_trained_text_and_keeps_the_data_as_text(cli, tmp_path, monkeypatch):
    rows = [
        {
            "prompt": "[red]:smile: \x1b[31m ⟦x⟧\n── Piece 9:",
            "completion": " Yes\r\nsir",
            "id": "\x07",
        },
        {"prompt": "Q", "completion": " é", "id": "b"},
    ]
    how = {"keep": ["id"], "pad": True, "pad_values": {"input_ids": 0}, "max_sequences": 1}
    how["seed"] = None
    ap.prepare(write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", 64, tokenizer=GPT2, **how)
    title, _, heading, *text = cli("show", tmp_path / "out").out.splitlines()
    assert title.startswith("Pack 0 of 2: 1 piece")
    assert heading.endswith(r"6 trained, id='\x07'")
    assert text == [
        r"│ [red]:smile: \x1b[31m \u27e6x\u27e7",
        r"│ ── Piece 9:⟦ Yes\r",
        "│ sir<|endoftext|>⟧",
    ]
    assert "│ Q⟦ é<|endoftext|>⟧\n" in cli("show", tmp_path / "out", "--pack", 1).out
    assert "--pack must be from 0 to 1" in cli("show", tmp_path / "out", "--pack", 2).err

    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    assert (
        "Q\x1b[30;48;5;114m é<|endoftext|>\x1b[0m" in cli("show", tmp_path / "out", "--pack", 1).out
    )


def test_show_needs_a_tokenizer_for_packs_of_tokens(cli, tmp_path):
    ap.pack_files(shared("tokens/gsm8k_gpt2.parquet"), tmp_path / "out", 512)
    assert "Pass --tokenizer" in cli("show", tmp_path / "out").err
    assert "⟧" in cli("show", tmp_path / "out", "--tokenizer", GPT2, "--pack", 2000).out


def test_a_missing_column_is_answered_with_those_that_the_rows_have(cli, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "Q", "completion": "A"}])
    flags = "--tokenizer", SMOL, "--seq-length", 64, "--budget", "labels=8"
    message = cli("prepare", source, tmp_path / "out", *flags).err
    assert "'labels', which the input lacks. Choose from 'prompt', 'completion'." in message
    assert "--keep" not in message
