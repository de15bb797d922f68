"""Each part of a row is used, or the row is refused."""

import json
import tracemalloc

import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict, concatenate_datasets

import arrowpack as ap
from tests.text.chats import (
    CHAT,
    END,
    GPT2,
    SMOL,
    T5,
    answer,
    call,
    load,
    rendered,
    result,
    template,
    tokenised,
    tool,
    user,
)

pytestmark = pytest.mark.slow
SIDES = {"chosen": "Yes", "rejected": "No"}


def trained(*rows, **options):
    return ["".join(runs) for _, runs in tokenised(*rows, **options)]


@pytest.mark.parametrize(
    "off", [{"loss": False}, {"loss_mask": 0}, {"weight": 0}, {"train": False}]
)
@pytest.mark.parametrize("source", ["smollm2", "smollm2_training"])
def test_a_turn_that_is_switched_off_is_not_trained(off, source):
    chat = [CHAT[0], answer("A1", **off), *CHAT[2:]]
    assert tokenised({"messages": chat}, chat_template=source) == tokenised(
        {"messages": CHAT}, chat_template=source, train_on="last"
    )


@pytest.mark.parametrize("source", ["gemma4_training", "gemma4", "qwen3_training"])
@pytest.mark.parametrize(("off", "options"), [({"weight": 0}, {}), ({}, {"train_on": "last"})])
def test_a_turn_with_text_and_a_call_can_be_left_untrained(source, off, options):
    first = call("lamp", {"room": "hall"}, content="A1", **off)
    chat = [user("Q1"), first, result("on"), answer("A2", **off), user("Q2"), answer("A3")]
    [text] = trained({"messages": chat}, chat_template=source, **options)
    assert [word for word in ("A1", "hall", "A2", "A3") if word in text] == ["A3"]


PROSE = "First, think about the question."


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"system": "S", "prompt": "P", **SIDES}, r"'system' .*columns=\['prompt', 'chosen'"),
        ({"prompts": "P", **SIDES}, "'prompts'"),
        ({"instruction": "I", "context": "C", "output": "O"}, "'context'"),
        ({"instruction": "I", "Input": "C", "output": "O"}, "'Input'"),
        ({"instruction": "I", "reasoning": "R", "output": "O"}, "'reasoning'"),
        ({"prompt": "P", "completion": "C", "label": False}, r"keep=\['label'\]"),
        ({"prompt": "P 0", "completion": "C", "label": 0}, "'label'"),
        ({"messages": CHAT, "weight": 0.5}, "'weight'"),
        ({"messages": CHAT, "loss_weight": 0}, "'loss_weight'"),
        ({"messages": CHAT, "images": ["a.png"]}, "'images'"),
        ({"text": "T", "prompt": "P", "completion": "C"}, "'text'"),
        ({"text": "T", "answer": "A"}, "'answer'"),
        ({"messages": CHAT, **SIDES}, "'messages'"),
        ({"messages": CHAT, "documents": [{"text": "D"}]}, "'documents'"),
        ({"messages": [user("Q"), answer("A", thought="T")]}, "key 'thought' of turn 1"),
        ({"messages": [user("Q"), answer("A", plan=PROSE)]}, "key 'plan' of turn 1"),
        ({"messages": [user("Q") | {"train": True}, answer("A")]}, "train_on='all'"),
        ({"messages": [{"role": "judge", "content": "J"}, *CHAT]}, "role 'judge'"),
        ({"messages": CHAT, "chat_template_kwargs": {"efort": 1}}, "'efort'"),
        ({"instruction": "Todo", "output": ""}, "empty answer"),
        ({"prompt": "P", "completion": " "}, "answer is empty"),
        ({"prompt": "P", "chosen": "", "rejected": "No"}, "answer is empty"),
        ({"messages": [*CHAT[:3], answer("\n")]}, "turn 3 is an empty answer"),
        ({"messages": CHAT[:1]}, "no assistant turn"),
        ({"prompt": CHAT[:1], "completion": CHAT[:2]}, "repeats the prompt"),
        ({"prompt": [user("Q0")], "chosen": CHAT, "rejected": CHAT[:2]}, "repeats the prompt"),
        ({"prompt": str(CHAT[:1]), "completion": str(CHAT[1:2])}, "isn't JSON"),
    ],
)
def test_a_row_that_would_be_trained_wrongly_is_refused(row, message):
    with pytest.raises(ValueError, match=f"row 0.*{message}"):
        tokenised(row)


def test_naming_the_columns_does_not_lose_an_input():
    row = {"instruction": "I", "input": "More.", "output": "O", "text": "All of it."}
    named = {"prompt_column": "instruction", "completion_column": "output"}
    with pytest.raises(ValueError, match="'input'"):
        tokenised(row, **named)
    assert trained(row | {"input": "", "output": " O"}, **named) == [" O" + END]
    assert trained(row, columns=["instruction", "input", "output"]) == ["O" + END]


@pytest.mark.parametrize(
    "extra",
    [
        {"id": 7, "score": 0.5, "source": PROSE, "url": "a", "metadata": {"text": PROSE}},
        {"prompt": "Q1", "answer": "A2", "conversations": CHAT},
        {"weight": 1.0, "label": True, "context": None, "images": []},
        {"messages": [turn | {"id": 1, "score": 0.5, "name": "Ann Lee"} for turn in CHAT]},
        {"messages": [turn | {"metadata": {"note": PROSE}} for turn in CHAT]},
    ],
)
def test_metadata_and_copies_pass_without_a_word(extra):
    assert tokenised({"messages": CHAT} | extra) == tokenised({"messages": CHAT})


def test_a_column_that_is_kept_is_the_users_to_read():
    rows = {"messages": [CHAT], "label": [False], "weight": [0.5]}
    found = ap.tokenize(rows, load(SMOL), keep=["label", "weight"])
    assert (found["label"], found["weight"]) == ([False], [0.5])


def test_messages_as_json_text_are_a_chat():
    row = {"prompt": CHAT[:3], "completion": CHAT[3:]}
    assert tokenised({name: json.dumps(row[name]) for name in row}) == tokenised(row)
    other_json = '[{"content": "A", "from": "Paris"}]'
    assert trained({"prompt": "P ", "completion": other_json}) == [f" {other_json}{END}"]


SYSTEM = {"role": "system", "content": "S"}
QUESTION = [SYSTEM, *CHAT[:3]]
YES, NO = [answer("Yes")], [answer("No")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:3], "chosen": QUESTION + YES, "rejected": QUESTION + NO},
        {"messages": QUESTION + YES, "rejected_response": "No"},
        {"messages": QUESTION + YES, "rejected_messages": QUESTION + NO},
        {"input": {"messages": QUESTION}, "preferred_output": YES, "non_preferred_output": NO},
        {"chosen": {"messages": QUESTION + YES}, "rejected": {"messages": QUESTION + NO}},
        {"messages": QUESTION + YES, **SIDES},
        {"messages": QUESTION + YES, "chosen": QUESTION + YES, "rejected": QUESTION + NO},
        {"prompt": json.dumps(QUESTION), "chosen": json.dumps(YES), "rejected": json.dumps(NO)},
    ],
)
def test_each_way_to_write_a_pair_has_the_question_once(row):
    assert tokenised(row) == [
        (rendered(QUESTION + side, "smollm2"), [side[0]["content"] + END]) for side in (YES, NO)
    ]


def test_the_tools_of_an_openai_pair_are_rendered():
    tools = [tool("lamp", room="string")]
    row = {"preferred_output": YES, "non_preferred_output": NO}
    row["input"] = {"messages": QUESTION, "tools": tools}
    [(text, _), _] = tokenised(row, chat_template="qwen2_5")
    assert text == rendered(QUESTION + YES, tools=tools)


@pytest.mark.parametrize("prompt", ["P ", CHAT[:1]])
def test_an_empty_answer_may_be_rejected(prompt):
    assert trained({"prompt": prompt, "chosen": "Yes", "rejected": ""})[1] == END


def test_a_completion_answers_a_chat_that_ends_with_a_question():
    assert trained({"messages": CHAT[:3], "completion": "A2"}) == ["A2" + END]


def test_sides_that_start_with_their_prompt_have_it_once():
    found = tokenised({"prompt": "It is", "chosen": "It is so", "rejected": "It is not"})
    assert found == [(f"It is{side}{END}", [side + END]) for side in (" so", " not")]


@pytest.mark.parametrize("source", ["gptoss", "gptoss_training"])
def test_a_call_that_the_template_loses_is_refused(source):
    calls = [call("square", {"x": x})["tool_calls"][0] for x in (111, 222)]
    with pytest.raises(ValueError, match="leaves out the call of 'square'"):
        tokenised(
            {"messages": [user("Q"), {"role": "assistant", "tool_calls": calls}]},
            chat_template=source,
        )


def test_tools_without_their_wrapper_are_rendered():
    chat, lamp = [user("Q"), call("lamp", {"room": "hall"})], tool("lamp", room="string")
    rows = [{"messages": chat, "tools": [one]} for one in (lamp, lamp["function"])]
    wrapped, bare = tokenised(*rows, chat_template="gptoss")
    assert bare == wrapped


def test_the_header_of_a_turn_is_not_trained_even_inside_marks():
    [text] = trained({"messages": CHAT}, chat_template="muse_spark")
    assert "A1" in text
    assert "<|start|>assistant" not in text


def test_a_row_overrides_the_arguments_of_the_template():
    rows = [
        {"messages": CHAT, "chat_template_kwargs": {"reasoning_effort": "high"}},
        {"messages": CHAT},
    ]
    found = tokenised(
        *rows, chat_template="gptoss", chat_template_kwargs={"reasoning_effort": "low"}
    )
    for (text, _), effort in zip(found, ("high", "low"), strict=True):
        assert text == rendered(CHAT, "gptoss", reasoning_effort=effort)


def test_the_template_gets_the_columns_that_it_reads():
    source = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + template("smollm2")
    [(text, _)] = tokenised(
        {"messages": CHAT, "documents": [{"text": "Doc."}]}, chat_template=source
    )
    assert text == "Doc." + rendered(CHAT, "smollm2")


def test_a_joined_dataset_gives_each_row_what_it_gives_alone():
    rows = [
        {"messages": CHAT},
        {"instruction": "I", "output": "O"},
        {"prompt": "P", "completion": "C"},
    ]
    joined = concatenate_datasets([Dataset.from_list([row] * 3) for row in [*rows, {"text": "T"}]])
    found = ap.tokenize(DatasetDict(train=joined), load(SMOL))
    assert isinstance(found, DatasetDict)
    assert found["train"].column_names == ["input_ids", "assistant_masks"]
    alone = [ap.tokenize(pa.Table.from_pylist([row]), load(SMOL)).to_pylist()[0] for row in rows]
    plain = load(SMOL).encode("T" + END)
    expected = [*(list(one.values()) for one in alone), [plain, [1, 1]]]
    assert [list(row.values()) for row in found["train"]] == [
        one for one in expected for _ in range(3)
    ]


def test_pairs_of_a_dataset_are_numbered_through_it_and_must_stay_together():
    pairs = ap.tokenize(Dataset.from_list([{"prompt": "P Q R ", **SIDES}] * 1200), load(GPT2))
    assert pairs["pair"][-1] == 1199
    with pytest.raises(ValueError, match=r"packed apart.*group_by='pair'"):
        ap.pack_dataset(pairs, 64)
    with pytest.warns(ap.ArrowpackWarning, match="equal.*Pairs: 1,200"):
        ap.pack_dataset(pairs, 4, group_by="pair", overflow="truncate")


def test_the_token_that_ends_plain_text_can_be_chosen():
    found = ap.tokenize({"text": ["a"]}, load(SMOL), eos_token="<|endoftext|>")
    assert load(SMOL).decode(found["input_ids"][0]) == "a<|endoftext|>"
    with pytest.raises(ValueError, match="is not a token"):
        ap.tokenize({"text": ["a"]}, load(SMOL), eos_token="<end>")


@pytest.mark.parametrize("convert", [dict, pa.table, Dataset.from_dict])
def test_a_nested_field_is_kept(convert):
    rows = convert({"text": ["a", "b"], "metadata": [{"url": "x", "size": 1}, None]})
    found = ap.tokenize(rows, load(GPT2), keep=["metadata.url"])["metadata.url"]
    assert pa.chunked_array([list(found)]).to_pylist() == ["x", None]
    with pytest.raises(ValueError, match="link"):
        ap.tokenize(rows, load(GPT2), keep=["metadata.link"])


def test_a_change_to_one_tokenizer_does_not_reach_its_copy():
    changed, fresh = (type(load(T5)).from_pretrained(T5) for _ in range(2))
    ap.tokenize({"text": ["qqzz"]}, changed)
    changed.add_tokens(["qqzz"])
    for one in (fresh, changed):
        assert ap.tokenize({"text": ["qqzz"]}, one)["input_ids"] == [one.encode("qqzz")]


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"from": ["x"], "value": "a"}]},
        {"instruction": "I", "output": "O", "history": 3},
        {"messages": [user("Q"), call("f", nested(120))]},
        {"messages": [user("Q"), call("f", nested(5000))]},
        {"messages": [user("Q"), answer("A", loss=[1])]},
        {"messages": CHAT, "tools": 3},
        {"messages": CHAT, "chat_template_kwargs": [1]},
        {"messages": 3},
        {"prompt": 3, "completion": {}},
    ],
)
def test_no_row_gives_a_traceback(row):
    with pytest.raises(ap.ArrowpackError, match="row 1"):
        tokenised({"messages": CHAT}, row, chat_template="qwen2_5")


def test_one_unusual_character_does_not_multiply_the_memory_of_a_long_chat():
    def peak(text):
        tracemalloc.start()
        ap.tokenize({"messages": [[user("Q"), answer(text)]]}, load(SMOL))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    text = "some words " * 400_000
    peak("warm \x04")
    assert peak(text + "\x04") < 1.5 * peak(text)
