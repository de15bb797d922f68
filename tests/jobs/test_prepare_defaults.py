"""With no option, `prepare` cuts only plain text, and every pack has a target."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.text.encoder import Encoder
from tests.helpers import ROOT, read_packs, shared
from tests.text.chats import CHAT, GPT2, SMOL, answer, load, template, user, write_rows
from tests.text.test_reasoning import THREE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Planning a window")]
BOOK = "One more word. " * 300
LEFT_OUT = "packs that are left out, with no trained token"
LONG_ROWS = {
    "chat": {"messages": [user("Q"), answer(BOOK)]},
    "completion": {"prompt": "Q", "completion": BOOK},
    "alpaca": {"instruction": "Q", "output": BOOK},
    "pair": {"prompt": "Q", "chosen": BOOK[:180], "rejected": BOOK[:181] + "x"},
}
SHORT_ROWS = {kind: {"messages": CHAT} for kind in LONG_ROWS}
SHORT_ROWS["pair"] = {"prompt": "Q", "chosen": "Yes", "rejected": "No"}


@pytest.fixture
def prepare(tmp_path, cli):
    """Prepares and verifies rows. Gives the report and the packs."""

    def run(rows, seq_length=64, tokenizer=SMOL, **options):
        source = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        out = tmp_path / "out"
        report = ap.prepare(source, out, seq_length, tokenizer=tokenizer, overwrite=True, **options)
        result = cli("verify", source, out)
        assert result.code == 0, result.err
        return report, read_packs(out / "train" if "holdout" in options else out)

    return run


def targets_of(packs):
    """For each pack, the trained tokens that follow the first of their piece."""
    counts = []
    for pack in packs.to_pylist():
        masks = [pack[name] for name in ("assistant_masks", "completion_mask") if name in pack]
        mask = masks[0] if masks else [1] * len(pack["input_ids"])
        counts.append(sum(on for on, at in zip(mask, pack["position_ids"], strict=True) if at))
    return counts


@pytest.mark.parametrize("window", [100, "all"])
def test_a_book_beside_a_chat_is_split(prepare, window):
    report, packs = prepare([{"messages": CHAT}, {"text": BOOK}], window=window, row_index="row")
    assert (report.sequences_split, report.tokens_dropped) == (1, 0)
    book = ap.unpack(packs, row_index="row")["input_ids"][1].as_py()
    assert book == load(SMOL).encode(BOOK + "<|im_end|>")


def test_a_book_beside_a_column_of_null_chats_is_split(prepare, tmp_path):
    chats = pa.array([CHAT, None])[1:]
    pq.write_table(pa.table({"text": [BOOK], "messages": chats}), tmp_path / "rows.parquet")
    report, _ = prepare(tmp_path / "rows.parquet")
    assert (report.sequences_split, report.tokens_dropped) == (1, 0)


@pytest.mark.parametrize("kind", LONG_ROWS)
@pytest.mark.parametrize("window", [100, "all"])
def test_a_long_row_is_refused_until_the_user_chooses(prepare, kind, window):
    rows = [SHORT_ROWS[kind], LONG_ROWS[kind], SHORT_ROWS[kind]]
    length = sum(map(len, ap.tokenize([rows[1]], load(SMOL))["input_ids"].to_pylist()))
    message = rf"rows\.jsonl: .*row 1\. It has {length:,} tokens.*overflow='drop'.*max_bad_rows"
    with pytest.raises(ValueError, match=message):
        prepare(rows, window=window)

    skipped, packs = prepare(rows, window=window, max_bad_rows=1)
    assert [bad.row for bad in skipped.bad_rows] == [1]
    assert (skipped.sequences_empty, sum(skipped.row_formats.values())) == (0, 2)
    dropped, same_packs = prepare(rows, window=window, overflow="drop")
    assert (dropped.tokens_dropped, same_packs) == (length, packs)


def test_the_error_comes_before_later_rows_are_tokenised(prepare, monkeypatch):
    encode, counts = Encoder.encode, []
    monkeypatch.setattr("arrowpack.sources.json.lines._BYTES_PER_BATCH", 1000)
    monkeypatch.setattr(
        Encoder, "encode", lambda *args: (counts.append(len(args[1])), encode(*args))[1]
    )
    with pytest.raises(ValueError, match="row 0"):
        prepare([LONG_ROWS["chat"], *[{"messages": CHAT}] * 500])
    assert sum(counts) == 1


@pytest.mark.parametrize("window", [100, "all"])
@pytest.mark.parametrize(
    "options",
    [
        {"overflow": "truncate"},
        {"overflow": "truncate", "keep_last": 1},
        {"overflow": "split", "row_index": "row"},
        {"strategy": "wrapped"},
    ],
)
def test_no_pack_without_a_target_is_written(prepare, window, options):
    rows = [{"prompt": BOOK, "completion": " Yes, it is."}, {"prompt": "Q", "completion": " A"}]
    report, packs = prepare(rows * 3, window=window, **options)
    assert all(targets_of(packs))
    assert report.notes[LEFT_OUT] >= 3
    assert report.packs == len(packs)
    assert report.tokens_out == sum(map(len, packs["input_ids"].to_pylist()))
    assert report.tokens_trained == sum(map(sum, packs["completion_mask"].to_pylist()))


def test_verify_still_misses_no_piece_with_a_target(prepare, cli, tmp_path):
    rows = [{"prompt": BOOK, "completion": " Yes"}, {"prompt": "Q", "completion": " A"}]
    prepare(rows, overflow="truncate")
    other = write_rows(tmp_path / "other.jsonl", [*rows, {"prompt": "Q", "completion": " B"}])
    assert "row 2 that starts at token 0 isn't in" in cli("verify", other, tmp_path / "out").err


def test_an_end_token_is_left_out_only_if_it_would_be_a_pack_of_its_own(prepare):
    text = {"text": " a" * 64}
    report, packs = prepare([text])
    assert (targets_of(packs), report.tokens_dropped) == ([63], 1)
    report, packs = prepare([text, {"text": "b"}])
    assert (sorted(targets_of(packs)), report.tokens_dropped) == ([1, 63], 0)


@pytest.mark.parametrize(
    "off",
    [
        {"messages": CHAT, "weight": 0},
        {"text": "T", "weight": 0.0},
        {"messages": [user("Q"), answer("A", weight=0)]},
    ],
)
def test_a_row_that_the_data_switches_off_is_left_out_and_counted(prepare, off):
    report, packs = prepare([off, {"messages": CHAT, "weight": 1}])
    assert report.notes == {"rows that the data switches off": 1}
    assert len(ap.unpack(packs)) == 1


def test_reasoning_is_split_and_a_group_of_it_is_never_cut(prepare):
    options = {"chat_template": template("qwen3"), "keep": ["id"]}
    rows = [{"messages": THREE, "id": 7}]
    report, packs = prepare(rows, **options)
    assert report.sequences == 3
    text = load(SMOL).decode([token for ids in packs["input_ids"].to_pylist() for token in ids])
    assert all(f"R{number}" in text for number in "123")
    with pytest.raises(ValueError, match=f"It has {report.tokens_in} tokens"):
        prepare(rows, group_by="id", reasoning="split", **options)


def test_a_split_chat_that_is_too_long_is_one_bad_row(prepare):
    long = [*THREE, user("Q"), answer(BOOK, reasoning_content="R")]
    rows = [{"messages": long}, {"messages": THREE}]
    report, _ = prepare(rows, chat_template=template("qwen3"), max_bad_rows=1, row_index="row")
    assert (report.rows_skipped, report.sequences, report.sequences_empty) == (1, 3, 0)


@pytest.mark.parametrize("holdout", [{}, {"holdout": 0.5}])
def test_show_names_no_input_row_once_a_chat_is_split(prepare, cli, tmp_path, holdout):
    options = {"chat_template": template("qwen3"), "row_index": "row", **holdout}
    for chat, names_row in ((CHAT, True), (THREE, False)):
        prepare([{"messages": [user(str(n)), *chat[1:]]} for n in range(20)], **options)
        for folder in (path.parent for path in (tmp_path / "out").rglob("_arrowpack.json")):
            assert ("rows.jsonl, row" in cli("show", folder).out) == names_row


def test_columns_leaves_out_a_column_that_would_be_refused(prepare):
    rows = [{"instruction": "I", "output": "O", "context": "More.", "id": 1, "score": 0.5}]
    with pytest.raises(ValueError, match=r"'context'.*columns=\['instruction', 'output'\]"):
        prepare(rows)
    report, _ = prepare(rows, columns=["instruction", "output"])
    assert report.sequences == 1


def test_a_name_in_the_data_cannot_steer_the_terminal(cli, tmp_path):
    source = write_rows(tmp_path / "\x1b[31m.jsonl", [{"messages": [user("Q")]}])
    result = cli("prepare", source, tmp_path / "out", "--tokenizer", SMOL, "--seq-length", 64)
    [error] = [line for line in result.err.splitlines() if line.startswith("Error")]
    assert "\x1b" not in error
    assert r"\x1b[31m.jsonl" in error


@pytest.mark.parametrize("tokenizer", [SMOL, GPT2])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rust_book", {}),
        ("gsm8k_preference", {}),
        ("gsm8k_1000", {"prompt_column": "question", "completion_column": "answer"}),
        ("mt_bench_chat", {"chat_template": "smollm2"}),
    ],
)
def test_public_files_need_no_flag(prepare, tokenizer, name, options):
    if "chat_template" in options:
        options = {"chat_template": template(options["chat_template"])}
        tokenizer = SMOL
    report, _ = prepare(shared(f"text/{name}.jsonl"), 4096, tokenizer, **options)
    assert (report.tokens_dropped, report.rows_skipped) == (0, 0)


def test_the_example_needs_no_flag(prepare):
    assert prepare(ROOT / "examples" / "chats.jsonl", 2048)[0].tokens_dropped == 0
