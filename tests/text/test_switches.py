"""What the data switches off is not trained, and a key that may be a switch needs a decision."""

import re

import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import read_packs
from tests.text.chats import (
    CHAT,
    END,
    SMOL,
    answer,
    call,
    decoded,
    detail,
    load,
    part,
    result,
    template,
    tokenised,
    trained_runs,
    two,
    user,
    write_rows,
)
from tests.text.test_turns import KNOWN, LISTED, characters

pytestmark = pytest.mark.slow


def runs(*turns, **options):
    return [run for _, own in tokenised({"messages": list(turns)}, **options) for run in own]


def exact_runs(chat, source, **options):
    """The text and the trained runs, with one token for each byte."""
    options |= {"tokenizer": characters(), "chat_template": source, "engine": "tokenizers"}
    [sequence] = tokenised({"messages": chat}, **options)
    return sequence


@pytest.mark.parametrize(
    "turn",
    [
        answer([part("Bad.", train=False), part(" Good.")]),
        answer([part("Bad.", weight=0), part(" Good.", weight=1)]),
        answer([part("Bad", masked=True), part(""), part(".", loss="false"), part(" Good.")]),
        answer("Bad. Good.", train_detail=[detail(0, 3, False), detail(4, 9, True)]),
        answer("Bad. Good.", training_detail=[detail(4, 99, True)]),
        answer([part("Ba"), part("d. Good.")], train_detail=[detail(4, 9, True)]),
    ],
)
@pytest.mark.parametrize("source", ["smollm2", "smollm2_training"])
def test_only_the_part_that_is_on_is_trained(turn, source):
    [(text, own)] = tokenised({"messages": [user("Q"), turn]}, chat_template=source)
    assert own == [" Good." + END]
    assert "Bad. Good." in text


@pytest.mark.parametrize(
    "source", [name for name in KNOWN if LISTED[name][0] == "kept" and "llava_next" not in name]
)
def test_each_template_leaves_out_just_those_parts(source):
    """LLaVA-NeXT's template renders only one part of an answer, so such a row is refused."""

    def chat(**off):
        parts = [part("no1", **off), part("yes1"), part("no2", **off), part("yes2")]
        return [user("Q"), answer(parts), user("Q"), answer([part("yes3"), part("no3", **off)])]

    whole_text, whole = exact_runs(chat(), source)
    text, found = exact_runs(chat(train=False), source)
    assert text == whole_text
    assert "".join(found) == re.sub(r"no\d", "", "".join(whole))


@pytest.mark.parametrize("source", ["qwen3", "qwen3_training", "qwen2_5"])
@pytest.mark.parametrize("thought", ["<think>\nA wrong idea.\n</think>\n\n", "<think></think>"])
def test_inline_reasoning_is_switched_off_with_its_tags(source, thought):
    chat = [user("Q"), answer([part(thought, train=False), part("Good.")])]
    assert [run.rstrip() for run in exact_runs(chat, source)[1]] == ["Good." + END]


def test_a_chat_that_is_split_has_its_spans_in_each_sequence():
    turn = answer([part("Bad.", train=False), part(" Good.")], reasoning_content="Hm.")
    found = runs(user("Q"), turn, user("Q"), turn, chat_template="qwen3")
    assert re.findall("Hm|Bad|Good", "".join(found)) == ["Hm", "Good"] * 2


def test_offsets_count_the_characters_of_a_quoted_special_token():
    turn = answer(f"{END}{END} b c", train_detail=[detail(20, 21, True)])
    assert runs(user("Q"), turn) == [" b", END]


def test_the_call_of_a_turn_whose_text_is_off_is_trained():
    turn = call("lamp", {"room": "hall"}, content=[part("Bad.", train=False)])
    found = "".join(runs(user("Q"), turn, result("on"), chat_template="qwen2_5"))
    assert re.findall("Bad|hall", found) == ["hall"]


def test_a_turn_whose_parts_are_all_off_is_off():
    assert runs(CHAT[0], answer([part("A1", train=False)]), *CHAT[2:]) == ["A2" + END]


def test_a_part_of_a_question_can_be_off_where_all_is_trained():
    question = user([part("Secret", train=False), part(" question")])
    found = "".join(runs(question, answer("A"), train_on="all"))
    assert re.findall("Secret|question", found) == ["question"]
    assert runs(question, answer("A")) == ["A" + END]


def test_parts_are_obeyed_in_arrow_rows_and_in_pairs():
    side = [answer([part("Bad.", train=False), part(" Good.")])]
    rows = pa.Table.from_pylist(
        [{"prompt": "Q", "chosen": side, "rejected": [answer([part("No")])]}]
    )
    found = decoded(load(SMOL), ap.tokenize(rows, load(SMOL)).to_pydict())
    assert [runs for _, runs in found] == [[" Good." + END], ["No" + END]]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (two({"zork": False}, {"zork": True}), "zork"),
        (two({"zork": 0}, {}), "zork"),
        (two({}, {"zork": "true"}), "zork"),
        (two({"zork": False}, {"zork": False}), "zork"),
        (two({"skip": True}, {"skip": True}), "skip"),
        (two({"Train": False}, {"Train": False}, {"Train": False}), "Train"),
        (two({"is_good_turn": False}, {"is_good_turn": True}), "is_good_turn"),
        (two({"lossSpans": [[0, 1]]}, {}), "lossSpans"),
        (two({"sample_weight": 0.5}, {}), "sample_weight"),
        (two({"extra": {"spans": [{"train": False}]}}, {}), "extra"),
        ({"messages": [user("Q"), answer([part("a", zork=False), part("b")])]}, "zork"),
        ({"messages": CHAT, "train": False}, "train"),
        ({"messages": CHAT, "do_not_train": 1}, "do_not_train"),
        ({"messages": CHAT, "turn_mask": [0, 0, 0, 1]}, "turn_mask"),
        ({"prompt": "P\n", "completion": "C", "skip": "yes"}, "skip"),
    ],
)
def test_a_key_that_may_be_a_switch_needs_a_decision(row, key):
    with pytest.raises(ValueError, match=rf"row 0.*'{key}'.*ignore_keys=\['{key}'\]"):
        tokenised(row)
    [(_, found)] = tokenised(row, ignore_keys=[key])
    assert "".join(found).replace(END, "") in ("A1A2", "ab", "C")
    assert tokenised(row, ignore_keys=["*"]) == tokenised(row, ignore_keys=[key])


def test_a_side_of_a_pair_that_is_switched_off_is_refused():
    row = {"chosen": {"messages": CHAT, "weight": 0}, "rejected": {"messages": CHAT[:2]}}
    with pytest.raises(ValueError, match=r"row 0.*'weight': 0"):
        tokenised(row)


@pytest.mark.parametrize(
    "row",
    [
        two({"toxic": True, "redacted": False}, {"toxic": False}, {"toxic": False}),
        two({"rank": 0, "turn_id": 0, "reward": 1.0}, {"rank": 1, "turn_id": 1, "reward": 0.0}),
        two({"verified": True}, {"verified": True}),
        two({"edited": False}, {"edited": False}, {"edited": False}),
        two({"votes": 1}, {"votes": 7}),
        two({"training_stage": "sft"}, {"constraints": [1, 2]}),
        two({"weight": 1}, {"weight": 1.0}, {"weight": 1}),
        two({}, {}, {"zork": False}),
        {"messages": CHAT, "train": True, "loss": 2.5, "train_id": 0, "is_english": False},
        {"messages": CHAT, "attention_mask": [1, 1], "masked": False},
    ],
)
def test_metadata_needs_no_decision(row):
    assert tokenised(row) == tokenised({"messages": CHAT})


def test_a_key_that_the_template_reads_is_the_templates_to_obey():
    source = template("smollm2").replace("{% for", "{{ messages[1].zork }}{% for", 1)
    [(text, _)] = tokenised(two({"zork": False}, {}), chat_template=source)
    assert text.startswith("False")


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (answer([part("a", weight=0.5)]), "0 or 1"),
        (answer("abc", train_detail=[detail(9, 12, True)]), "must list spans"),
        (answer("abc", train_detail=[[0, 1]]), "must list spans"),
        (answer("abc", train_detail=[]), "must list spans"),
        (answer("abc", train_detail=[detail(0, 1, False)]), "the rest"),
        (answer("a", tool_calls=[{"name": "f", "arguments": {}, "train": False}]), "tool call"),
        (answer("a", tool_calls=[{"name": "f", "arguments": {}, "zork": False}]), "'zork'"),
    ],
)
def test_a_switch_that_cannot_be_obeyed_is_refused(turn, message):
    with pytest.raises(ValueError, match=f"row 0.*{message}"):
        runs(user("Q"), turn, chat_template="qwen2_5")


def test_a_job_stores_the_decisions_and_verifies(tmp_path, cli):
    rows = [two({"zork": False, "seen": True}, {}), {"messages": CHAT, "skip": True}]
    source = write_rows(tmp_path / "rows.jsonl", rows)
    command = "prepare", source, tmp_path / "out", "--tokenizer", SMOL, "--seq-length", 128
    assert "--untrained-if zork=false" in cli(*command).err
    assert (
        cli(*command, "--untrained-if", "zork=false,skip=true", "--ignore-keys", "seen").code == 0
    )
    [pack] = read_packs(tmp_path / "out").to_pylist()
    assert trained_runs(load(SMOL), pack["input_ids"], pack["assistant_masks"]) == ["A2" + END]
    assert cli("verify", source, tmp_path / "out").code == 0
