"""Texts and masks under every chat template of TRL, against those of transformers.

`templates.txt` says which chats each template keeps, which it must split to keep their reasoning,
for which it asks for `reasoning="drop"`, and which it refuses, and why.
`python -m tests.text.test_turns` writes it.
"""

import functools
import json
import re
from contextlib import suppress
from itertools import product
from pathlib import Path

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
    "earlier reasoning": (
        [user("no1"), answer("yes1", reasoning_content="maybe"), user("no2"), answer("yes2")],
        None,
    ),
    "two calls": (
        [
            user("no1"),
            {
                **CALLS[1],
                "tool_calls": [
                    *CALLS[1]["tool_calls"],
                    *call("lamp", {"room": "yes2"})["tool_calls"],
                ],
            },
        ],
        TOOLS,
    ),
    "two answers": ([user("no1"), answer("yes1"), answer("yes2"), user("no2")], None),
    "a greeting": ([answer("yes0"), user("no1"), answer("yes1")], None),
}
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
MARKS = re.compile(r"\{%-?\s*generation")
TABLE = Path(__file__).with_name("templates.txt")
LISTED = {
    name: row for name, *row in map(str.split, TABLE.read_text(encoding="utf-8").splitlines())
}
KNOWN = [path.stem for path in TEMPLATES if path.stem in LISTED]
"""Those that a later TRL adds are tested once the table is written again."""
STOCK = [name for name in KNOWN if not name.endswith("_training")]
REFUSALS = {
    "template fails": "fails",
    "template leaves out": "omits",
    "Can't tell where": "unclear",
}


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
    """The outcome as `templates.txt` names it, the text, and its trained runs."""

    def tokenise(**options):
        rows = {"messages": [chat], "tools": [tools]}
        options |= {"chat_template": template(name), "engine": "tokenizers"}
        return ap.tokenize(rows, characters(), **options)

    try:
        found = tokenise(reasoning="drop")
    except ap.ArrowpackError as error:
        [outcome] = [REFUSALS[words] for words in REFUSALS if words in str(error)]
        return outcome, None, None
    ids, mask = (column[0] for column in found.values())
    text, runs = characters().decode(ids), trained_runs(characters(), ids, mask)
    try:
        by_default = tokenise()
    except ap.ArrowpackError as error:
        return "asks" if "reasoning='drop'" in str(error) else str(error), text, runs
    if by_default == found:
        return "kept", text, runs
    sequences = zip(*by_default.values(), strict=True)
    trained = "".join(run for own in sequences for run in trained_runs(characters(), *own))
    words = re.findall(r"yes\d|maybe", str(chat))
    assert sorted(re.findall(r"yes\d|maybe|no\d", trained)) == sorted(words)
    return "split", text, runs


def spellings(chat):
    """The chat, and with empty content, text parts, arguments as JSON text, or other keys."""
    for key, as_json, as_parts, filled in product(REASONING_KEYS, *[[False, True]] * 3):
        turns = json.loads(json.dumps(chat).replace("reasoning_content", key))
        for turn in turns:
            if filled:
                turn.setdefault("content", "")
            if as_parts and "content" in turn:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            for function in (one["function"] for one in turn.get("tool_calls", ()) if as_json):
                function["arguments"] = json.dumps(function["arguments"])
        yield turns


def theirs(name, chat, tools, masks=True):
    """What transformers gives for each spelling that the template reads."""
    how = {"chat_template": template(name), "return_assistant_tokens_mask": masks}
    for turns in spellings(chat):
        found = None
        with suppress(Exception):
            found = characters().apply_chat_template(turns, tools, **how)
        text = found and characters().decode(found["input_ids"])
        is_whole = text and "no1" in text and ("room" in text or "room" not in str(chat))
        is_whole = is_whole and all(word in text for word in re.findall(r"yes\d", str(chat[-1])))
        if is_whole and "{'room'" not in text and "{'type': 'text'" not in text:
            mask = found.get("assistant_masks")
            yield text, mask and trained_runs(characters(), found["input_ids"], mask)


def kept_chats(name):
    """Checks the outcome and the text of each chat. Gives those that are kept."""
    for (case, (chat, tools)), expected in zip(CHATS.items(), LISTED[name], strict=True):
        outcome, text, runs = ours(name, chat, tools)
        assert outcome == expected, case
        if outcome == "omits" and case.endswith("reasoning"):
            word, has_marks = (
                re.search("yes1|maybe", str(chat))[0],
                bool(MARKS.search(template(name))),
            )
            for render, trained in theirs(name, chat, tools, has_marks):
                assert word not in "".join(trained if has_marks else render), case
        if outcome in ("kept", "split", "asks"):
            if "reasoning" in case:  # under `drop`, it is all there only if it is kept
                words = re.findall(r"yes\d|maybe", str(chat))
                assert all(word in text for word in words) == (outcome == "kept"), case
            render, _ = next(theirs(name, chat, tools, masks=False))
            assert without_end(text) == without_end(render), case
            yield case, chat, tools, render, runs


def without_end(text):
    return re.sub(r"(\s|<E>|<\|observation\|>)+$", "", text)


def comparable(runs):
    """Without whitespace, and without reasoning, which training templates render differently.

    Some stock templates have a turn's header inside their marks. It is never trained.
    """
    ignored = r"\s|maybe|</?think>|<\|channel>thought|<assistant>|<\|(im_)?start\|>assistant"
    text = re.sub(ignored, "", "".join(runs))
    return re.sub(r"(<E>|<\|im_end\|>|<\|user\|>|<\|observation\|>)$", "", text)


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_template_is_masked_as_its_training_version_is(name):
    has_marks = MARKS.search(template(name))
    oracle = name if has_marks else f"{name}_training"
    for case, chat, tools, text, runs in kept_chats(name):
        assert re.findall(r"yes\d", " ".join(runs)) == re.findall(r"yes\d", text), case
        assert not re.search(r"no\d", " ".join(runs)), case
        assert not runs[0].startswith(("<assistant>", "<|start|>", "<|im_start|>")), case
        if not has_marks and QUOTES[:10] not in str(chat) and "reasoning" not in case:
            header = re.search("assistant|(?<!_)model", "".join(runs), re.IGNORECASE)
            assert not header or (name.split("_")[0], case) in SEVERAL_MESSAGES, case
        if oracle not in [path.stem for path in TEMPLATES]:
            continue
        if (expected := next(theirs(oracle, chat, tools), None)) is None:
            assert case != "plain"
        # GLM's training version adds a marker between two answers. Some don't train reasoning.
        elif not (case == "two answers" and "glm" in name) and (name, case) not in NO_THINKING:
            assert comparable(runs) == comparable(expected[1]), case


SEVERAL_MESSAGES = ("gptoss", "text and a call"), ("muse", "two calls")
"""These write the role again inside a turn."""
NO_THINKING = ("qwen3_5_nothink", "reasoning"), ("minicpmv4_7", "reasoning")


@pytest.mark.parametrize("name", [name for name in KNOWN if name not in STOCK])
def test_marks_give_the_mask_of_transformers(name):
    for case, chat, tools, _, runs in kept_chats(name):
        _, expected = next(theirs(name, chat, tools))
        assert "".join(runs).rstrip() == "".join(expected).rstrip(), case


@pytest.mark.parametrize("name", [name for name in KNOWN if name.startswith(("glm", "gptoss"))])
@pytest.mark.parametrize("more", [{}, {"content": "yes0"}, {"reasoning_content": "yes0"}])
def test_a_last_call_ends_as_it_does_before_its_result(name, more):
    chat = [CALLS[0], CALLS[1] | more]
    _, text, [run] = ours(name, chat, TOOLS)
    _, longer, [inner] = ours(name, [*chat, result("no2")], TOOLS)
    assert longer.startswith(text)
    assert run == inner.rstrip()
    assert text.endswith(run)


def test_trl_has_its_templates():
    need("trl")
    assert len(STOCK) > 50


if __name__ == "__main__":
    rows = [["template", *(case.replace(" ", "_") for case in CHATS)]]
    rows += [[one.stem, *(ours(one.stem, *it)[0] for it in CHATS.values())] for one in TEMPLATES]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (" ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
    TABLE.write_text("".join(lines), encoding="utf-8")
