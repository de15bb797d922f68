"""The work and the memory of tokenising follow the input. Steps are counted, not timed."""

import sys
import threading
from collections import Counter

import numpy as np
import pytest

import arrowpack as ap
from arrowpack.text.tokens.documents import ids_in_sections
from arrowpack.text.tokens.engines import Engine, FastEngine
from arrowpack.util.long_text import LongText
from tests.helpers import need, read_packs
from tests.text.chats import (
    CHAT,
    SMOL,
    answer,
    call,
    load,
    part,
    result,
    template,
    tokenised,
    user,
    write_rows,
)

pytestmark = pytest.mark.slow
PARTS = [part("Bad.", train=False), part(" Good.")]
EXCHANGES = {
    "plain": [user("Q"), answer("A")],
    "calls": [user("Q"), call("lamp", {"room": "hall"}), result("on"), answer("A")],
    "switches": [user("Q"), answer("A", weight=0, id="a"), user("Q"), answer(PARTS)],
}


def lines_run(work):
    """How many lines of Python the work runs, in any module."""
    lines = 0

    def trace(_frame, _event, _argument):
        nonlocal lines
        lines += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("kind", EXCHANGES)
def test_ten_times_the_turns_take_ten_times_the_steps(kind):
    def steps(turns):
        rows = {"messages": [EXCHANGES[kind] * (turns // len(EXCHANGES[kind]))]}
        return lines_run(lambda: ap.tokenize(rows, load(SMOL), chat_template=template("qwen2_5")))

    steps(4)
    assert steps(2400) < 11 * steps(240)


@pytest.fixture
def seen(monkeypatch):
    """Counts the characters that reach the tokenizer."""
    counts = Counter()

    def count(engine, name):
        real = getattr(engine, name)

        def counted(self, texts, as_text):
            counts["characters"] += sum(map(len, texts))
            return real(self, texts, as_text)

        monkeypatch.setattr(engine, name, counted)

    count(Engine, "_in_one_call")
    count(FastEngine, "_encode_fast")
    return counts


def test_a_tokenizer_without_offsets_reads_a_chat_in_linear_steps(seen):
    tokenizer = need("transformers").ByT5Tokenizer()
    source = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"

    def characters(times):
        seen.clear()
        row = {"messages": CHAT * times}
        [(_, runs)] = tokenised(row, tokenizer=tokenizer, chat_template=source)
        assert runs == ["A1</s>", "A2</s>"] * times
        return seen["characters"]

    assert characters(300) < 12 * characters(30)


BOOK = "One more line of the long book. " * 300_000


@pytest.fixture
def prepare(tmp_path):
    """Writes rows to `rows.jsonl`, and prepares them into a folder beside that file."""

    def run(rows, folder="out", **options):
        source = write_rows(tmp_path / "rows.jsonl", rows)
        return ap.prepare(source, tmp_path / folder, 512, tokenizer=SMOL, **options)

    return run


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": [user("Q"), answer(BOOK)]}, {}),
        ({"messages": [user(BOOK[:100]), answer("A")] * 20_000}, {}),
        ({"messages": [user("Q"), answer("A", reasoning_content=BOOK)]}, {}),
        ({"messages": [user("Q"), call("save", {"text": BOOK})]}, {}),
        ({"prompt": BOOK, "completion": "C"}, {}),
        ({"prompt": "P", "chosen": "C", "rejected": BOOK}, {}),
        ({"text": BOOK}, {"overflow": "error"}),
    ],
)
def test_a_row_that_cannot_fit_is_refused_after_its_start(prepare, seen, row, options):
    with pytest.raises(ValueError, match=r"row 0.*tokens, but a pack holds 512.*overflow='drop'"):
        prepare([row], chat_template=template("qwen3"), **options)
    assert 0 < seen["characters"] < len(BOOK) / 8


@pytest.mark.parametrize(
    ("turn", "options"),
    [
        (answer("A1", metadata={"page": BOOK[:700_000]}), {}),
        (answer("A1" + " " * 700_000), {"chat_template": "llama3"}),
        (answer(f"<think>{BOOK[:700_000]}</think>A1"), {"reasoning": "drop"}),
        (answer("A1", reasoning_content=BOOK[:700_000], weight=0), {}),
    ],
)
def test_long_text_that_is_not_rendered_does_not_count(prepare, turn, options):
    options = options | {"chat_template": template(options.get("chat_template", "qwen3"))}
    assert prepare([{"messages": [CHAT[0], turn, *CHAT[2:]]}], **options).sequences == 1


def test_a_row_that_is_refused_early_can_be_skipped_or_cut(prepare, tmp_path, cli):
    rows = [{"messages": CHAT}, {"messages": [user("Q"), answer(BOOK)]}]
    skipped = prepare(rows, "skip", max_bad_rows=1)
    assert [bad.row for bad in skipped.bad_rows] == [1]
    assert cli("verify", tmp_path / "rows.jsonl", tmp_path / "skip").code == 0
    cut = prepare(rows, "cut", overflow="truncate")
    assert cut.tokens_out == skipped.tokens_out + 512


def test_digits_that_are_read_in_threes_are_tokenised_in_short_sections(monkeypatch):
    tokenizers = need("tokenizers")
    vocabulary = {f"{n:0{width}d}": 0 for width in (1, 2, 3) for n in range(10**width)}
    vocabulary = {token: number for number, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    threes = tokenizers.Regex(r"\p{N}{1,3}")  # as in the tokenizers of Llama 3 and DeepSeek
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(threes, "isolated")
    monkeypatch.setattr("arrowpack.util.long_text.CHUNK", 3000)
    text = "".join(str(n * n) for n in range(10_000))
    sizes = []

    def encode(section):
        sizes.append(len(section))
        return np.array(backend.encode(section).ids, np.int32)

    ids = np.concatenate(list(ids_in_sections(LongText.of(text).chunks(), encode)))
    assert ids.tolist() == backend.encode(text).ids
    assert max(sizes) < 6000


def test_ids_in_a_temporary_file_give_the_same_packs(prepare, tmp_path, monkeypatch, cli):
    rows = [{"messages": CHAT}, {"text": BOOK}]
    prepare(rows, "held")
    monkeypatch.setattr("arrowpack.text.tokens.documents.MAX_HELD", 100_000)
    prepare(rows, "spilled")
    assert read_packs(tmp_path / "spilled") == read_packs(tmp_path / "held")
    assert cli("verify", tmp_path / "rows.jsonl", tmp_path / "spilled").code == 0
    for thread in threading.enumerate():
        if "_release_pages" in thread.name:
            thread.join(10)
            assert not thread.is_alive()
