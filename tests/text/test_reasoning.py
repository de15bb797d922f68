"""Reasoning that a template strips is trained, counted or refused."""

import pytest

import arrowpack as ap
from tests.text.chats import CHAT, SMOL, answer, call, load, result, template, tokenised, user

pytestmark = pytest.mark.slow
THREE = [
    turn for n in "123" for turn in (user(f"Q{n}"), answer(f"A{n}", reasoning_content=f"R{n}"))
]
AGENT = [
    user("Q1"),
    call("lamp", {"room": "A1"}, content="", reasoning_content="R1"),
    result("on"),
    answer("A2", reasoning_content="R2"),
    *THREE[4:],
]


@pytest.mark.parametrize(
    ("source", "turn"),
    [
        ("olmo3_think", answer("No.", reasoning_content="Hmm")),
        ("qwen3_coder", answer("No.", reasoning_content="Hmm")),
        ("deepseek_r1_distill", answer("<think>Hmm</think>No.")),
    ],
)
def test_the_last_reasoning_is_never_lost(source, turn):
    with pytest.raises(ValueError, match=r"row 0.*leaves out the reasoning of turn 1"):
        tokenised({"messages": [user("Q"), turn]}, chat_template=source, reasoning="drop")


@pytest.mark.parametrize("chat", [THREE, AGENT, [*THREE, user("Q4")]])
def test_earlier_reasoning_is_split_by_default(chat):
    found = tokenised({"messages": chat}, chat_template="qwen3")
    assert found == tokenised({"messages": chat}, chat_template="qwen3", reasoning="split")
    trained = "".join(run for _, runs in found for run in runs)
    assert all(f"R{number}" in trained for number in "123")


def test_a_chat_without_reasoning_stays_whole():
    assert len(tokenised({"messages": CHAT}, chat_template="qwen3")) == 1


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": THREE}, {"chat_template": "qwen3", "train_on": "all"}),
        ({"prompt": "Q", "chosen": THREE[1:], "rejected": "No"}, {"chat_template": "qwen3"}),
        ({"messages": [*THREE[:3], answer("A")]}, {"chat_template": "smollm2"}),
    ],
)
def test_reasoning_that_a_split_cannot_keep_is_dropped_only_on_request(row, options):
    with pytest.raises(ValueError, match=r"reasoning of turn 1.*reasoning='drop'"):
        tokenised(row, **options)
    assert "R1" not in tokenised(row, reasoning="drop", **options)[0][0]


@pytest.mark.parametrize("source", ["qwen3", "qwen3_5_think", "glm4moe", "qwen3_training"])
@pytest.mark.parametrize("chat", [THREE, AGENT])
def test_split_trains_each_turn_once_as_the_model_sees_it(source, chat):
    found = tokenised({"messages": chat}, chat_template=source, reasoning="split")
    answers = [at for at, turn in enumerate(chat) if turn["role"] == "assistant"]
    for number, at in enumerate(answers, 1):
        start = load(SMOL).apply_chat_template(
            chat[: at + 1], chat_template=template(source), tokenize=False
        )
        [(text, run)] = [(text, run) for text, runs in found for run in runs if f"A{number}" in run]
        assert text.startswith(start.rstrip())
        assert f"R{number}" in run
    assert len(found) == (1 if source == "qwen3_training" else 3 if chat is THREE else 2)


def test_each_sequence_of_a_split_chat_has_the_kept_columns():
    rows = {"messages": [THREE, THREE[:2]], "id": ["a", "b"]}
    found = ap.tokenize(
        rows, load(SMOL), chat_template=template("qwen3"), reasoning="split", keep=["id"]
    )
    assert found["id"] == list("aaab")
