"""Each test causes an error, follows its advice as worded, and checks what is then trained."""

import copy
from functools import cache, partial

import pytest

import arrowpack as ap
from arrowpack.errors import Arg
from tests.helpers import need, read_packs
from tests.text.chats import (
    CHAT,
    END,
    GPT2,
    SMOL,
    answer,
    call,
    detail,
    load,
    part,
    result,
    tokenised,
    tool,
    two,
    user,
    write_rows,
)

pytestmark = pytest.mark.slow
SIDES = {"chosen": " yes", "rejected": " no"}
STORY = {"prompt": "Write.", "text": " Once."}
THINKS = answer("A1", reasoning_content="Hm")
PROSE = "First, think about the question."
CALL = call("lamp", {"room": "hall"})
LINES = "{% for turn in messages %}{{ '\\n' + turn.role + ': ' + turn.content }}{% endfor %}"
WORDS = ["Q1", "A1", "Q2", "A2", "Hm", "hall", "Write", "Once", "yes", "no", "Bad", "Good"]


def chat(*turns):
    return {"messages": list(turns)}


def trained(row, tokenizer=None, **options):
    """The `WORDS` that are trained."""
    sequences = tokenised(row, tokenizer=tokenizer, **options)
    text = " ".join(run for _, runs in sequences for run in runs)
    return " ".join(word for word in WORDS if word in text)


def as_advised(work, remedy, match=None, **options):
    """`work` with `remedy`. Without it, `work` must fail, and advise each option of `remedy`."""
    with pytest.raises(ap.ArrowpackError, match=match) as caught:
        work(**options)
    named = [part for part in caught.value.parts if isinstance(part, Arg)]
    for name, value in remedy.items():
        assert name in {arg.name for arg in named if arg.value in (None, ..., value)}, caught.value
    return work(**options | remedy)


# The row, the first options, the options that the error advises, and what is then trained.
OPTIONS = [
    (STORY, {}, {"text_column": "text"}, "Once"),
    (STORY, {}, {"prompt_column": "prompt", "completion_column": "text"}, "Once"),
    (STORY, {}, {"columns": ["text"]}, "Once"),
    (STORY | {"id": 1}, {"keep": ["id"]}, {"keep": ["id", "prompt"]}, "Once"),
    ({"instruction": "Q1", "output": "A1", "text": "Once"}, {}, {"text_column": "text"}, "Once"),
    ({"instruction": "Q1", "output": "A1", "text": "Once"}, {}, {"keep": ["text"]}, "A1"),
    ({"body": "Once"}, {}, {"text_column": "body"}, "Once"),
    ({"turns": CHAT}, {}, {"messages_column": "turns"}, "A1 A2"),
    ({"q": "Q1", "a": " A1"}, {}, {"prompt_column": "q", "completion_column": "a"}, "A1"),
    ({"question": "Q1", **SIDES}, {}, {"prompt_column": "question"}, "yes no"),
    ({"question": "Q1", **SIDES}, {}, {"columns": ["chosen", "rejected"]}, "yes no"),
    ({"prompt": "", "q": "Q1", "completion": " A1"}, {}, {"prompt_column": "q"}, "A1"),
    ({"prompt": " ", "completion": "Once"}, {}, {"text_column": "completion"}, "Once"),
    ({"instruction": "", "output": "Once"}, {}, {"text_column": "output"}, "Once"),
    ({"prompt": "", "q": "Q1", **SIDES}, {}, {"prompt_column": "q"}, "yes no"),
    (chat(*CHAT) | {"label": False}, {}, {"untrained_if": ["label=false"]}, ""),
    (chat(*CHAT) | {"label": False}, {}, {"untrained_if": ["label=true"]}, "A1 A2"),
    (chat(*CHAT) | {"weight": 0.5}, {}, {"columns": ["messages"]}, "A1 A2"),
    (chat(*CHAT) | {"skip": True}, {}, {"untrained_if": ["skip=true"]}, ""),
    (chat(*CHAT) | {"skip": True}, {}, {"ignore_keys": ["skip"]}, "A1 A2"),
    (two({"ok": False}, {"ok": True}), {}, {"untrained_if": ["ok=false"]}, "A2"),
    (two({"ok": False}, {"ok": True}), {}, {"untrained_if": ["ok=true"]}, "A1"),
    (two({}, {"ok": True}), {}, {"untrained_if": ["ok=false", "ok=missing"]}, "A2"),
    (two({"a": 0, "b": 0}, {}), {"ignore_keys": ["a"]}, {"ignore_keys": ["a", "b"]}, "A1 A2"),
    (two({"loss": 0.7}, {"loss": 0}), {}, {"ignore_keys": ["loss"]}, "A1 A2"),
    (two({"plan": PROSE}, {}), {}, {"ignore_keys": ["plan"]}, "A1 A2"),
    (two({"train_detail": "x"}, {}), {}, {"ignore_keys": ["train_detail"]}, "A1 A2"),
    (two({}, {}, {"train": True}), {}, {"train_on": "all"}, "Q1 A1 Q2 A2"),
    (
        chat(user("Q1"), answer([part("Bad"), part(" Good", ok=True)])),
        {},
        {"untrained_if": ["ok=false", "ok=missing"]},
        "Good",
    ),
    (chat(user("Q1"), CALL), {}, {"chat_template": "qwen2_5"}, "hall"),
    (chat(*CHAT) | {"tools": [tool("lamp")]}, {}, {"chat_template": "qwen2_5"}, "A1 A2"),
    (chat(*CHAT[1:]), {"chat_template": "gemma"}, {"chat_template": "qwen2_5"}, "A1 A2"),
    (chat(CHAT[0], THINKS), {}, {"chat_template": "qwen3"}, "A1 Hm"),
    (chat(*[CHAT[0], THINKS] * 2), {}, {"chat_template": "qwen3"}, "A1 Hm"),
    (chat(CHAT[0], THINKS, *CHAT[2:]), {}, {"reasoning": "drop"}, "A1 A2"),
    (
        chat(CHAT[0], THINKS, CHAT[2]),
        {"chat_template": "qwen3", "reasoning": "drop"},
        {"reasoning": "split"},
        "A1 Hm",
    ),
    (
        chat(CHAT[0], THINKS, CHAT[2]),
        {"chat_template": "qwen3_6", "train_on": "all"},
        {"chat_template_kwargs": {"preserve_thinking": True}},
        "Q1 A1 Q2 Hm",
    ),
    (
        chat(CHAT[0], CALL, result("on"), *CHAT[1:3], CALL, result(""), CHAT[3]),
        {"chat_template": "deepseekv3"},
        {"chat_template": "deepseekv3_training"},
        "A1 A2 hall",
    ),
    (
        chat({"role": "developer", "content": "Be brief."}, *CHAT),
        {},
        {"chat_template": "gptoss"},
        "A1 A2",
    ),
    (
        chat(*CHAT) | {"documents": [{"title": "T", "text": "A page."}]},
        {"chat_template": "{% if documents %}{% endif %}" + LINES},
        {"columns": ["messages"]},
        "A1 A2",
    ),
]


@pytest.mark.parametrize(("row", "options", "remedy", "expected"), OPTIONS)
def test_an_advised_option_gives_the_right_data(row, options, remedy, expected):
    assert as_advised(partial(trained, row), remedy, **options) == expected


# The row, the advice, the row after it is followed, and what is then trained.
EDITS = [
    (
        {"conversations": [{"from": "me", "value": "Q1"}, {"from": "gpt", "value": "A1"}]},
        "Use one of .*human",
        {"conversations": [{"from": "human", "value": "Q1"}, {"from": "gpt", "value": "A1"}]},
        "A1",
    ),
    (chat({"role": "judge", "content": "Q1"}, CHAT[1]), "Use system, user", chat(*CHAT[:2]), "A1"),
    (chat(CHAT[0]), "Add the answer", chat(*CHAT[:2]), "A1"),
    (chat(CHAT[0], answer(" ")), "Fill or remove", chat(*CHAT[:2]), "A1"),
    (chat(user(""), CHAT[1]), r"Fill the prompts\.$", chat(*CHAT[:2]), "A1"),
    (chat(user("Q1\ufdd0"), CHAT[1]), "U.FDD0. Remove it", chat(*CHAT[:2]), "A1"),
    (two({"thought": "Hm"}, {}), "into the content", chat(CHAT[0], answer("Hm A1")), "A1 Hm"),
    (two({}, {}, {"train": True}), "remove the key", chat(*CHAT), "A1 A2"),
    (two({"mask": [1]}, {}), "replace it with 'train': false", two({"train": False}, {}), "A2"),
    (
        chat(CHAT[0], answer("Bad Good", train_detail=[detail(0, 2, 0)])),
        "Add an entry for the rest",
        chat(CHAT[0], answer("Bad Good", train_detail=[detail(0, 2, 0), detail(3, 7, 1)])),
        "Good",
    ),
    (
        chat(CHAT[0], answer("A1", tool_calls=[{"name": "lamp", "train": 0, "arguments": {}}])),
        "Move the switch to the turn",
        chat(CHAT[0], CALL | {"train": 0}, *CHAT[2:]),
        "A2",
    ),
    (
        chat(CHAT[0], answer("", tool_calls=[{"name": "lamp", "args": {"room": "hall"}}])),
        "under 'arguments'",
        chat(CHAT[0], answer("", tool_calls=[{"name": "lamp", "arguments": {"room": "hall"}}])),
        "hall",
    ),
    (
        {"prompt": CHAT[:1], "completion": CHAT[:2]},
        "remove one of the two",
        {"prompt": CHAT[:1], "completion": CHAT[1:2]},
        "A1",
    ),
    (chat(*CHAT) | {"chat_template_kwargs": {"efort": 1}}, "remove the name", chat(*CHAT), "A1 A2"),
]


@pytest.mark.parametrize(("row", "advice", "edited", "expected"), EDITS)
def test_an_advised_edit_gives_the_right_data(row, advice, edited, expected):
    with pytest.raises(ap.ArrowpackError, match=advice):
        trained(row, chat_template="qwen2_5" if "lamp" in str(row) else "smollm2")
    assert trained(edited, chat_template="qwen2_5") == expected


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (chat(*[CHAT[0], THINKS] * 2), {}),
        (chat(CHAT[0], THINKS, CHAT[2]), {"chat_template": "qwen3", "train_on": "all"}),
        (
            {"prompt": "Q1", "chosen": [THINKS, CHAT[2]], "rejected": CHAT[1:2]},
            {"chat_template": "qwen3"},
        ),
    ],
)
def test_reasoning_is_not_advised_where_it_would_fail(row, options):
    with pytest.raises(ap.ArrowpackError, match="leaves out the reasoning") as caught:
        trained(row, **options)
    assert "reasoning=" not in str(caught.value)


@pytest.mark.parametrize(("choice", "count"), [("text", 0), ("control", 1)])
def test_a_special_tokens_string_becomes_what_is_chosen(choice, count):
    rows = {"text": ["a<|endoftext|>b"]}
    tokenize = partial(ap.tokenize, rows, load(SMOL))
    [ids] = as_advised(tokenize, {"special_tokens": choice})["input_ids"]
    assert load(SMOL).decode(ids) == rows["text"][0] + END
    assert ids.count(load(SMOL).convert_tokens_to_ids("<|endoftext|>")) == count


@cache
def without_eos():
    tokenizer = copy.deepcopy(load(GPT2))
    tokenizer.eos_token = None
    return tokenizer


@pytest.mark.parametrize("rows", [{"text": ["A1"]}, {"messages": [CHAT[:2]]}])
def test_a_tokenizer_without_an_eos_gets_the_named_one(rows):
    tokenize = partial(ap.tokenize, rows, without_eos(), chat_template=LINES)
    [ids] = as_advised(tokenize, {"eos_token": "<|endoftext|>"})["input_ids"]
    assert load(GPT2).decode(ids).endswith("A1<|endoftext|>")


def test_a_tokenizer_without_a_template_gets_the_named_one():
    train = partial(trained, chat(*CHAT), load(GPT2))
    assert as_advised(train, {"chat_template": "smollm2"}) == "A1 A2"


@pytest.mark.parametrize(
    ("row", "options", "remedy"),
    [
        (chat(*CHAT), {"engine": "fastokens"}, {"engine": "tokenizers"}),
        (chat(user("<unk>"), *CHAT[1:]), {}, {"special_tokens": "control"}),
    ],
)
def test_a_tokenizer_without_a_rust_back_end_gets_advice_that_works(row, options, remedy):
    tokenizer = need("transformers").ByT5Tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<unk>"]})
    options = options | {"chat_template": LINES.replace("{% endfor", "</s>{% endfor")}
    assert as_advised(partial(trained, row, tokenizer), remedy, **options) == "A1 A2"


LONG = "word " * 100


@pytest.mark.parametrize(
    ("short", "long"),
    [
        (chat(*CHAT), chat(CHAT[0], answer(LONG))),
        ({"prompt": "Q1", **SIDES}, {"prompt": "Q1", "chosen": LONG, "rejected": " no"}),
    ],
)
@pytest.mark.parametrize(
    ("remedy", "rows"),
    [
        ({"seq_length": 256}, 2),
        ({"overflow": "truncate"}, 2),
        ({"overflow": "drop"}, 1),
    ],
)
def test_each_choice_for_a_long_row_works(tmp_path, short, long, remedy, rows):
    source = write_rows(tmp_path / "rows.jsonl", [short | {"id": 0}, long | {"id": 1}])
    prepare = partial(ap.prepare, source, tmp_path / "out", tokenizer=SMOL, keep=["id"])
    report = as_advised(prepare, remedy, match=r"rows.jsonl.* row 1", seq_length=64)
    assert set(ap.unpack(read_packs(tmp_path / "out"))["id"].to_pylist()) == set(range(rows))
    assert (report.tokens_dropped == 0) == ("seq_length" in remedy)
