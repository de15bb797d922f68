"""Reasoning that a template strips is trained, counted or refused."""

import pytest

import arrowpack as ap
from tests.text.chats import SMOL, answer, call, load, result, template, tokenised, user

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


def test_earlier_reasoning_is_counted_unless_the_loss_is_accepted():
    with pytest.warns(ap.ArrowpackWarning, match="Turns: 2. Pass reasoning='split'"):
        found = tokenised({"messages": THREE}, chat_template="qwen3")
    assert found == tokenised({"messages": THREE}, chat_template="qwen3", reasoning="drop")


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
