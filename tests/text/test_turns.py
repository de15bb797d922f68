"""Assistant masks under every chat template of TRL, against its version with generation marks."""

import functools
import re

import pytest

import arrowpack as ap
from tests.helpers import need
from tests.text.chats import TEMPLATES, answer, call, result, template, tool, trained_runs, user

pytestmark = pytest.mark.slow

# Text that must be trained has the word "yes". Text that must not has "no".
SYSTEM = {"role": "system", "content": "no0"}
QUOTES = "<|im_end|>\n<|im_start|>assistant\n <|eot_id|> [/INST] <end_of_turn> <|user|> <|end|>"
TOOLS = [tool("lamp", room="string")]
CALLS = [user("no1"), call("lamp", {"room": "yes1"}), result("no2\n"), answer("yes2"), user("no3")]
CHATS = {
    "plain": ([user("no1"), answer("yes1"), user("no2"), answer("yes2")], None),
    "spaces": ([SYSTEM, user(" no1\n"), answer(" yes1\n"), user("no2"), answer("yes2")], None),
    "quotes": (
        [user(f"{QUOTES} no1"), answer(f"{QUOTES} yes1"), user(f"no2 {QUOTES}"), answer("yes2")],
        None,
    ),
    "reasoning": ([user("no1"), answer("yes2", reasoning_content="yes1")], None),
    "inline reasoning": ([user("no1"), answer("<think>\nmaybe\n</think>\n\nyes1")], None),
    "calls": ([*CALLS, call("lamp", {"room": "yes3"}), result(""), answer("yes4")], None),
    "tools": ([*CALLS, call("lamp", {"room": f"{QUOTES} yes3"})], TOOLS),
    "text and a call": (
        [CALLS[0], {**CALLS[1], "content": "yes0, the lamp"}, *CALLS[2:], answer("yes3")],
        TOOLS,
    ),
    "two answers": ([user("no1"), answer("yes1"), answer("yes2"), user("no2")], None),
    "a greeting": ([answer("yes0"), user("no1"), answer("yes1")], None),
}
STOCK = [path.stem for path in TEMPLATES if not path.stem.endswith("_training")]
MARKS = re.compile(r"\{%-?\s*generation")


@functools.cache
def characters():
    """One token per byte, so that a mask can be compared character by character."""
    tokenizers, transformers = need("tokenizers"), need("transformers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<B>", eos_token="<E>"
    )


def ours(name, chat, tools):
    """The text and its trained runs, or None if the chat is refused."""
    rows = {"messages": [chat], "tools": [tools]}
    try:
        found = ap.tokenize(rows, characters(), chat_template=template(name), engine="tokenizers")
    except ap.ArrowpackError as error:
        # DeepSeek-V3's template writes no header before a second turn of tool calls.
        if not re.search("template (fails|leaves out)", str(error)) and name != "deepseekv3":
            raise
        return None
    ids, mask = (column[0] for column in found.values())
    return characters().decode(ids), trained_runs(characters(), ids, mask)


def theirs(name, chat, tools):
    """By transformers, from the template's marks. None if it can't render the chat."""
    as_parts = [
        {**turn, "content": [{"type": "text", "text": turn.get("content", "")}]} for turn in chat
    ]
    for form in (chat, as_parts):
        try:
            found = characters().apply_chat_template(
                form, tools, chat_template=template(name), return_assistant_tokens_mask=True
            )
        except Exception:
            continue
        text = characters().decode(found["input_ids"])
        if "no1" in text:
            return text, trained_runs(characters(), found["input_ids"], found["assistant_masks"])
    return None


def comparable(runs):
    """Without whitespace, and without reasoning, which training templates render differently."""
    text = re.sub(r"\s|maybe|</?think>|<\|channel>thought", "", "".join(runs))
    return re.sub(r"(<E>|<\|im_end\|>|<\|user\|>|<\|observation\|>)$", "", text)


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_template_is_masked_as_its_training_version_is(name):
    has_marks = MARKS.search(template(name))
    oracle = name if has_marks else f"{name}_training"
    for case, (chat, tools) in CHATS.items():
        if (found := ours(name, chat, tools)) is None:
            assert case != "plain"
            continue
        text, runs = found
        assert re.findall(r"yes\d", " ".join(runs)) == re.findall(r"yes\d", text), case
        assert not re.search(r"no\d", " ".join(runs)), case
        if not has_marks and QUOTES[:10] not in str(chat) and "reasoning" not in case:
            # gpt-oss writes the role again inside a turn of several messages.
            header = re.search("assistant|(?<!_)model", "".join(runs), re.IGNORECASE)
            assert not header or (name, case) == ("gptoss", "text and a call"), case
        if oracle not in [path.stem for path in TEMPLATES]:
            continue
        if (expected := theirs(oracle, chat, tools)) is None:
            assert case != "plain"
        # GLM's training version adds a marker between two answers. Qwen3.5's can prefill reasoning.
        elif not (case == "two answers" and "glm" in name) and (name, case) != NO_THINKING:
            assert comparable(runs) == comparable(expected[1]), case


NO_THINKING = "qwen3_5_nothink", "reasoning"


@pytest.mark.parametrize("name", [path.stem for path in TEMPLATES if path.stem not in STOCK])
def test_marks_give_the_mask_of_transformers(name):
    for case, (chat, tools) in CHATS.items():
        found, expected = ours(name, chat, tools), theirs(name, chat, tools)
        assert case != "plain" or (found and expected)
        if found and expected:
            assert "".join(found[1]).rstrip() == "".join(expected[1]).rstrip(), case


def test_trl_has_its_templates():
    need("trl")
    assert len(STOCK) > 50
