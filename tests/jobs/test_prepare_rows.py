"""`prepare` on mixed formats, split chats and templates that write the date."""

import datetime
import json
import shutil
from importlib import resources

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import contents, need, read_packs
from tests.text.chats import CHAT, SMOL, answer, load, template, user, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Planning a window")]


def prepare(source, out, **options):
    return ap.prepare(source, out, 256, **{"tokenizer": load(SMOL), **options})


def sequences(out):
    return ap.unpack(read_packs(out)).sort_by("row").to_pydict()


def test_formats_mix_and_the_summary_names_them(tmp_path, cli):
    chats = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}] * 2 + [{"text": "T", "url": "u"}])
    alpaca = pa.table({"instruction": ["I"] * 3, "output": ["O"] * 3, "id": [1, 2, 3]})
    pq.write_table(alpaca, tmp_path / "b.parquet")
    (tmp_path / "c.csv").write_text("prompt,completion\nP,C\n")
    sources, out = [chats, tmp_path / "b.parquet", tmp_path / "c.csv"], tmp_path / "out"
    shown = cli("prepare", *sources, out, "--tokenizer", SMOL, "--seq-length", 256)
    for words in ("2 as chat", "3 as alpaca", "not read: 'url', 'id'", "ends with '<|im_end|>'"):
        assert words in " ".join(shown.out.split())
    report = prepare(sources, out)
    assert report.row_formats == {"chat": 2, "alpaca": 3, "completion": 1, "text": 1}
    assert (report.sequences, report.sequences_empty, report.sequences_untrained) == (7, 0, 0)
    assert read_packs(out).column_names[:3] == ["input_ids", "assistant_masks", "seq_lengths"]
    assert cli("verify", *sources, out).code == 0


@pytest.mark.parametrize(
    ("named", "name"),
    [
        ({"prompt_column": "q", "completion_column": "a"}, "completion"),
        ({"text_column": "q"}, "text"),
    ],
)
def test_named_columns_choose_the_format_of_the_files_that_have_them(tmp_path, cli, named, name):
    sources, out = [write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}] * 2)], tmp_path / "out"
    sources += [write_rows(tmp_path / "b.jsonl", [{"q": "Q", "a": "A", "messages": CHAT}])]
    report = prepare(sources, out, row_index="row", **named)
    assert report.row_formats == {"chat": 2, name: 1}
    found = sequences(out)
    assert load(SMOL).decode(found["input_ids"][2]).startswith("Q")
    assert 0 < sum(found["assistant_masks"][0]) < len(found["input_ids"][0])
    assert cli("verify", *sources, out).code == 0
    sources += [write_rows(tmp_path / "c.jsonl", [{"body": "B"}])]
    with pytest.raises(ValueError, match=r"c.jsonl.*'q', which the input lacks"):
        prepare(sources, tmp_path / "other", **named)


def test_pairs_are_a_job_of_their_own(tmp_path):
    chats = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}])
    pairs = write_rows(tmp_path / "b.jsonl", [{"prompt": "P", "chosen": "A", "rejected": "B"}])
    with pytest.raises(ValueError, match=r"a.jsonl.*job of its own"):
        prepare([chats, pairs], tmp_path / "out")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_nested_field_is_kept(tmp_path, cli, name):
    rows = [{"text": "a", "metadata": {"url": url, "at": 1}} for url in "xy"] + [{"text": "b"}]
    write_rows(
        tmp_path / "a.jsonl", [{**rows[0], "metadata": {"url": "x", "at": "noon"}}, *rows[1:]]
    )
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    prepare(tmp_path / name, tmp_path / "out", keep=["metadata.url"], row_index="row")
    assert sequences(tmp_path / "out")["metadata.url"] == ["x", "y", None]
    assert cli("verify", tmp_path / name, tmp_path / "out").code == 0
    with pytest.raises(ValueError, match=r"metadata\.link"):
        prepare(tmp_path / name, tmp_path / "other", keep=["metadata.link"])


def thinking(number):
    turns = (user(f"Q{number}"), answer("A", reasoning_content=f"R{number}"))
    return {"messages": [*turns * (number % 3 + 1)], "id": number}


@pytest.mark.parametrize("window", [300, "all"])
def test_split_chats_are_numbered_through_all_shards(tmp_path, cli, window):
    rows, out = list(map(thinking, range(60))), tmp_path / "out"
    how = {"chat_template": template("qwen3"), "reasoning": "split", "keep": ["id"]}
    source = write_rows(tmp_path / "a.jsonl", rows)
    report = prepare(source, out, window=window, shard_size=500, row_index="row", **how)
    assert (report.row_formats, report.sequences) == ({"chat": 60}, 120)
    assert sequences(out) == ap.tokenize(rows, load(SMOL), **how).to_pydict() | {
        "row": list(range(120))
    }
    assert cli("verify", source, out).code == 0
    write_rows(source, [*rows, {"messages": [user("long " * 300), answer("A")]}])
    with pytest.raises(ValueError, match="row 60"):
        prepare(source, tmp_path / "other", window=window, overflow="error", **how)


def test_a_holdout_keeps_the_sequences_of_a_chat_together(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("arrowpack.jobs.pack.holdout.SMALL_WINDOW", 100)
    source, out = write_rows(tmp_path / "a.jsonl", map(thinking, range(60))), tmp_path / "out"
    prepare(
        source, out, chat_template=template("qwen3"), reasoning="split", keep=["id"], holdout=0.5
    )
    train, held = (
        ap.unpack(read_packs(out / name))["id"].to_pylist() for name in ("train", "validation")
    )
    assert len(train + held) == 120
    assert not set(train) & set(held)
    assert cli("verify", source, out).code == 0


def test_a_job_keeps_its_date(tmp_path, cli, monkeypatch):
    rows = ({"messages": [user(str(number)), answer("A")]} for number in range(40))
    source, out = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    how = {"chat_template": template("llama3_2"), "holdout": 0.5}
    prepare(source, out, **how)
    before = contents(out / "validation")
    shutil.rmtree(out / "validation")

    class Later(datetime.datetime):
        now = staticmethod(lambda: datetime.datetime(2099, 1, 2))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    prepare(source, out, **how)
    assert contents(out / "validation") == before
    assert cli("verify", source, out).code == 0
    prepare(source, out, overwrite=True, **how)
    assert "02 Jan 2099" in cli("show", out / "train").out


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    load(SMOL).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": load(SMOL).chat_template})
    )
    assert ap.tokenize({"messages": [CHAT]}, tmp_path) == ap.tokenize(
        {"messages": [CHAT]}, load(SMOL)
    )


def test_mistrals_own_tokenizer_gives_its_own_ids(tmp_path, cli):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(
        resources.files(need("mistral_common")) / "data/tekken_240911.json", folder / "tekken.json"
    )
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    own = need("transformers").MistralCommonBackend.from_pretrained(folder, mode="finetuning")
    source = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}, {"text": "Ça va 12?"}])
    expected = [own.apply_chat_template(CHAT)["input_ids"], own.encode("Ça va 12?")]
    prepare(source, tmp_path / "out", tokenizer=folder, row_index="row")
    assert sequences(tmp_path / "out")["input_ids"] == expected
    assert ap.tokenize({"messages": [CHAT]}, own)["input_ids"] == expected[:1]


def test_a_tokenizer_with_its_own_code_runs_only_when_that_is_allowed(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    (folder := tmp_path / "own").mkdir()
    (folder / "own.py").write_text(
        "from transformers import ByT5Tokenizer\nclass Own(ByT5Tokenizer): pass"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    source, out = write_rows(tmp_path / "a.jsonl", [{"text": "a"}]), tmp_path / "out"
    for command in (
        ["prepare", source, out, "--tokenizer", folder, "--seq-length", 8],
        ["verify", source, out],
    ):
        assert "trust_remote_code" in cli(*command).err
        assert cli(*command, "--trust-remote-code").code == 0


@pytest.mark.parametrize("name", ["out", "out/part-00000.parquet", "out.parquet"])
def test_show_names_the_file_and_row_of_each_piece(tmp_path, cli, name):
    first = write_rows(tmp_path / "a.jsonl", [{"prompt": "P", "chosen": "A", "rejected": "B"}] * 2)
    (second := tmp_path / "b.csv").write_text("prompt,chosen,rejected\nP,A,B\nP,A,Last\n")
    prepare([first, second], tmp_path / name.partition("/")[0], row_index="row")
    second.unlink()
    [piece] = [one for one in cli("show", tmp_path / name).out.split("──") if "Last" in one]
    assert "from b.csv, row 1" in piece
