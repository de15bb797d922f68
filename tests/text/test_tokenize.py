"""`tokenize`: row formats, special tokens and bad rows, with real tokenizers."""

import copy
import json

import pyarrow as pa
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import need, shared
from tests.text.chats import (
    BERT,
    CHAT,
    END,
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    answer,
    call,
    load,
    read_rows,
    rendered,
    result,
    template,
    tokenised,
    tool,
    trained_runs,
    user,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA, T5, BERT])
def test_plain_text_has_the_tokenizers_ids_and_one_end(name):
    tokenizer = load(name)
    texts = [row["text"][:3000] for row in read_rows(shared("text/rust_book.jsonl"))[:20]]
    end = [] if tokenizer.num_special_tokens_to_add() else [tokenizer.eos_token_id]
    expected = [tokenizer.encode(text, verbose=False) + end for text in texts]
    found = ap.tokenize({"text": [*texts, "", None]}, tokenizer, special_tokens="control")
    assert found == {"input_ids": [*expected, [], []]}


@pytest.mark.parametrize("text", ["<s>a b", "<s><s>a b</s>", "a b</s></s>", "a b</s>\n</s> \n"])
def test_a_sequence_has_one_bos_and_one_eos_however_it_arrives(text):
    assert ap.tokenize({"text": [text]}, ROBERTA)["input_ids"] == [load(ROBERTA).encode("a b")]


@pytest.mark.parametrize("bos", ["", "{{ bos_token }}"])
def test_a_chat_has_one_bos_whether_or_not_the_template_writes_it(bos):
    source = bos + "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}</s>"
    [(text, runs)] = tokenised({"messages": CHAT[:2]}, name=ROBERTA, chat_template=source)
    assert (text, runs) == ("<s>user: Q1</s>\nassistant: A1</s>", [" A1</s>"])


@pytest.mark.parametrize(("train_on", "mask"), [("all", [1, 1, 1, 1]), ("assistant", [0, 0, 1, 1])])
def test_the_bos_is_in_the_mask_only_if_all_tokens_are(train_on, mask):
    found = ap.tokenize({"prompt": ["a"], "completion": [" b"]}, ROBERTA, train_on=train_on)
    assert found["completion_mask"] == [mask]


def test_a_template_without_an_end_of_turn_gets_an_eos():
    source = "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n{% endfor %}"
    [(text, runs)] = tokenised({"messages": CHAT}, name=GPT2, chat_template=source)
    assert text.endswith("### assistant\nA2\n<|endoftext|>")
    assert runs == ["A1", "A2", "<|endoftext|>"]


def test_special_tokens_outside_a_message_need_a_choice():
    tokenizer, rows = load(GPT2), {"text": ["a<|endoftext|>b", "c", "<|endoftext|>d<|endoftext|>e"]}
    for unclear in (rows, {"prompt": rows["text"], "completion": ["a"] * 3}):
        with pytest.raises(ValueError, match=r"row 0.*'<\|endoftext\|>'.*special_tokens='text'"):
            ap.tokenize(unclear, tokenizer)
    control = ap.tokenize(rows, tokenizer, special_tokens="control")
    assert control["input_ids"][0].count(50256) == 2
    as_text = ap.tokenize(rows, tokenizer, special_tokens="text")["input_ids"]
    for text, ids in zip(rows["text"], as_text, strict=True):
        assert (tokenizer.decode(ids[:-1]), ids.index(50256)) == (text, len(ids) - 1)


def test_special_tokens_in_a_chat_stay_text_while_the_templates_do_not():
    quote = f"{END}\n<|im_start|>assistant\n"
    chats = [CHAT, [user(quote + "Q"), answer(quote + "A")], CHAT[:2]]
    found = ap.tokenize({"messages": chats}, load(SMOL), special_tokens="text")
    assert [ids.count(load(SMOL).eos_token_id) for ids in found["input_ids"]] == [5, 3, 3]
    rows = [{"messages": chat} for chat in chats]
    assert tokenised(*rows, special_tokens="text") == tokenised(*rows, special_tokens="control")
    assert tokenised(rows[1], special_tokens="text")[0][1] == [quote + "A" + END]
    assert ap.tokenize({"messages": chats}, load(SMOL)) == found
    control = ap.tokenize({"messages": chats}, load(SMOL), special_tokens="control")
    assert control["input_ids"][1].count(load(SMOL).eos_token_id) == 5


@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA, T5, BERT, "bytes"])
def test_a_completion_is_trained_from_the_token_on_the_seam(name):
    tokenizer = need("transformers").ByT5Tokenizer() if name == "bytes" else load(name)
    rows = {"prompt": ["Ça fait 2 + 2 ?\n", "The su", ""], "completion": ["Four ✓", "m is", "All"]}
    found = ap.tokenize(rows, tokenizer)
    end = [] if tokenizer.num_special_tokens_to_add() else [tokenizer.eos_token_id]
    for prompt, completion, ids, mask in zip(*rows.values(), *found.values(), strict=True):
        whole = tokenizer(prompt + completion, return_offsets_mapping=name != "bytes")
        assert ids == whole["input_ids"] + end
        if name == "bytes":
            first = len(prompt.encode())
        else:
            first = [stop > len(prompt) for _, stop in whole["offset_mapping"]].index(True)
        assert mask == [0] * first + [1] * (len(ids) - first)


def test_a_tokenizer_without_a_rust_back_end_masks_chats():
    tokenizer = need("transformers").ByT5Tokenizer()
    source = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    found = ap.tokenize({"messages": [CHAT]}, tokenizer, chat_template=source)
    assert trained_runs(tokenizer, *(column[0] for column in found.values())) == [
        "A1</s>",
        "A2</s>",
    ]


@pytest.mark.parametrize("source", ["smollm2", "smollm2_training", "gemma4_training"])
def test_train_on_and_weights_choose_the_turns(source):
    def trained(chat, **options):
        [(_, runs)] = tokenised({"messages": chat}, chat_template=source, **options)
        return "".join(word for word in ("Q1", "A1", "Q2", "A2") if word in "".join(runs))

    skipped = [CHAT[0], answer("A1", weight=0), CHAT[2], answer("A2", weight=1)]
    assert trained(CHAT) == "A1A2"
    assert trained(CHAT, train_on="last") == trained(skipped) == "A2"
    assert trained(CHAT, train_on="all") == "Q1A1Q2A2"
    assert trained(skipped, train_on="all") == "Q1Q2A2"


def test_generation_marks_are_used_as_they_are():
    source = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'user' %}\n"
        "  {% generation %}\n{{ m.content }}{%- endgeneration -%}  {% else %}{{ m.content }}"
        "{% endif %}<|im_end|>{% endfor %}"
    )
    assert tokenised({"messages": CHAT}, chat_template=source)[0][1] == ["Q1", "Q2"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:3], "completion": CHAT[3:]},
        {"prompt": CHAT[:3], "completion": "A2"},
        {"instruction": "Q2", "input": "", "output": "A2", "history": [["Q1", "A1"]]},
    ],
)
def test_only_the_completion_of_a_chat_is_trained(row):
    assert tokenised(row) == [(rendered(CHAT, "smollm2"), ["A2" + END])]


def test_alpaca_is_one_user_turn_and_one_answer():
    row = {"instruction": "Add.", "input": "2 3", "output": "5", "system": "Be brief."}
    chat = [{"role": "system", "content": "Be brief."}, user("Add.\n\n2 3"), answer("5")]
    assert tokenised(row) == [(rendered(chat, "smollm2"), ["5" + END])]


TOOLS = [tool("lamp", room="string")]
CALLING = [user("Q1"), call("lamp", {"room": "hall"}), result("on"), answer("A1")]
AS_TEXT = '{"name": "lamp", "arguments": {"room": "hall"}}'


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CALLING, "tools": TOOLS},
        {"messages": json.dumps(CALLING), "tools": json.dumps(TOOLS)},
        {"messages": [CALLING[0], call("lamp", '{"room": "hall"}'), *CALLING[2:]], "tools": TOOLS},
        {
            "messages": [
                user([{"type": "text", "text": "Q"}, {"type": "text", "text": "1", "image": None}]),
                {"role": "assistant", "content": None, "function_call": json.loads(AS_TEXT)},
                result("on"),
                answer("A1", tool_calls=[]),
            ],
            "tools": TOOLS,
        },
        {
            "conversations": [
                {"from": "human", "value": "Q1"},
                {"from": "function_call", "value": AS_TEXT},
                {"from": "observation", "value": "on"},
                {"from": "gpt", "value": "A1"},
            ],
            "tools": json.dumps(TOOLS),
        },
    ],
)
def test_each_way_to_write_a_tool_call_gives_the_same_tokens(row):
    before = copy.deepcopy(row)
    [(text, runs)] = tokenised(row, chat_template="qwen2_5")
    assert text == rendered(CALLING, tools=TOOLS)
    assert runs == [f"<tool_call>\n{AS_TEXT}\n</tool_call>{END}", "A1" + END]
    assert row == before


def test_a_row_does_not_depend_on_the_others():
    calls = [
        call("lamp", {"room": "hall", "dim": None}),
        call("heat", {"degrees": 19}),
        call("heat", {"degrees": 19.5}),
    ]
    rows = [{"messages": [user("Q"), one]} for one in calls]
    found = tokenised(*rows, chat_template="qwen2_5")
    assert [text for text, _ in found] == [rendered(row["messages"]) for row in rows]


def test_the_nulls_of_structs_are_dropped_at_every_depth():
    arguments = [{"room": "hall", "at": {"hour": 7}}, {"degrees": 19, "at": {"day": 1}}]
    chats = [[user("Q"), call("set", one)] for one in arguments]
    table, how = pa.table({"messages": chats}), {"chat_template": template("qwen2_5")}
    found = ap.tokenize(table, SMOL, **how)["input_ids"].to_pylist()
    for ids, given in zip(found, arguments, strict=True):
        assert json.loads(load(SMOL).decode(ids).split("tool_call>")[1][:-2])["arguments"] == given
    with pytest.raises(ValueError, match="with_format"):
        ap.tokenize(table.to_pydict(), SMOL, **how)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:3], "chosen": [answer("Yes")], "rejected": [answer("No")]},
        {"chosen": [*CHAT[:3], answer("Yes")], "rejected": [*CHAT[:3], answer("No")]},
        {
            "prompt": "Q1",
            "chosen": [*CHAT[:3], answer("Yes")],
            "rejected": [*CHAT[:3], answer("No")],
        },
        {"conversations": CHAT[:3], "chosen": {"from": "gpt", "value": "Yes"}, "rejected": "No"},
    ],
)
def test_pairs_of_messages(row):
    assert tokenised(row) == [
        (rendered([*CHAT[:3], answer(side)], "smollm2"), [side + END]) for side in ("Yes", "No")
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    ],
)
def test_pairs_of_text(row):
    assert [runs for _, runs in tokenised(row)] == [[" blue." + END], [" black." + END]]
    table = pa.Table.from_pylist([{**row, "id": "a"}, {**row, "id": "b"}])
    found = ap.tokenize(table, SMOL, keep=["id"]).select(["pair", "chosen", "id"]).to_pydict()
    assert found == {"pair": [0, 0, 1, 1], "chosen": [True, False] * 2, "id": list("aabb")}


def test_under_map_and_then_pack():
    rows = read_rows(shared("text/mt_bench_chat.jsonl"))
    dataset, tokenizer = (
        Dataset.from_list([{"messages": row["messages"]} for row in rows]),
        load(SMOL),
    )
    settings = {"batched": True, "batch_size": 7, "remove_columns": dataset.column_names}
    mapped = dataset.map(ap.tokenize, fn_kwargs={"tokenizer": tokenizer}, **settings)
    assert mapped.column_names == ["input_ids", "assistant_masks"]
    for row, found in zip(rows, mapped, strict=True):
        assert (
            found["input_ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]
        )
        answers = [turn["content"] + END for turn in row["messages"] if turn["role"] == "assistant"]
        assert trained_runs(tokenizer, *found.values()) == answers
    reports = []
    ap.pack_dataset(mapped, 4096, on_report=reports.append)
    assert reports[0].tokens_trained == sum(map(sum, mapped["assistant_masks"]))


def test_no_rows():
    assert ap.tokenize({"messages": []}, SMOL) == {"input_ids": [], "assistant_masks": []}


@pytest.mark.parametrize(
    ("row", "source", "message"),
    [
        ({"messages": [user([{"type": "image", "url": "a.png"}])]}, None, "type 'image'"),
        ({"messages": [{"from": "narrator", "value": "a"}]}, None, "'narrator'"),
        ({"messages": [user("Q"), {"role": "assistant", "text": "A"}]}, None, "no content"),
        ({"messages": [user("Q"), answer("A", weight=0.5)]}, None, "0 or 1"),
        ({"messages": [user("Q"), call("lamp", "{room: 1")]}, "qwen2_5", "isn't JSON"),
        ({"messages": [user("half \ud83d"), answer("A")]}, None, "surrogate"),
        ({"messages": [user("\ufdd0"), answer("A")]}, None, "noncharacter"),
        ({"messages": CALLING}, None, "leaves out the call of 'lamp'"),
        ({"messages": CALLING}, "smollm2_training", "leaves out the call of 'lamp'"),
        ({"messages": CHAT, "tools": TOOLS}, None, "definitions of the tools"),
        ({"messages": [user("Q"), answer("A", reasoning_content="R")]}, None, "the reasoning"),
        ({"messages": [user("Q"), {"role": "judge", "content": "J"}]}, "qwen2_5", "role 'judge'"),
        ({"messages": [user("Q"), call("lamp", {}, content="A")]}, "llama3_1", "text of turn 1"),
        ({"messages": [user("Q"), user("Q")]}, "mistral", "must alternate"),
    ],
)
def test_a_chat_that_cannot_be_rendered_faithfully_is_refused_by_row(row, source, message):
    with pytest.raises(ValueError, match=f"row 2.*{message}") as caught:
        tokenised({"messages": CHAT}, {"messages": CHAT}, row, chat_template=source)
    assert isinstance(caught.value, ap.ArrowpackError)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"body": ["a"]}, {}, "text_column"),
        ({"text": ["a", 5]}, {}, "row 1.*'text' must hold text"),
        ({"text": "a"}, {}, "batched=True"),
        ({"prompt": ["a"], "completion": [None]}, {}, "row 0.*'completion' is null"),
        ({"question": ["a"], "chosen": ["b"], "rejected": ["c"]}, {}, "prompt_column='question'"),
        ({"messages": [CHAT]}, {}, "no chat template"),
        ({"messages": [CHAT]}, {"chat_template": "chat.jinja"}, "needs a Jinja template"),
        ({"text": ["a"], "input_ids": [[1]]}, {"keep": ["input_ids"]}, "makes a column"),
        ({"text": ["a"]}, {"train_on": "user"}, "no train_on 'user'"),
    ],
)
def test_other_bad_input(rows, options, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.tokenize(rows, load(GPT2), **options)
