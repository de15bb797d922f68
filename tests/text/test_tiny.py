"""Each row format from end to end, with a tokenizer that needs no download."""

import pytest

import arrowpack as ap
from tests.helpers import ROOT, need, read_packs
from tests.text.chats import CHAT, answer, decoded, user, write_rows

TINY = ROOT / "tests" / "storage" / "release-0.2" / "text" / "tokenizer"


@pytest.fixture(scope="module")
def tokenizer():
    return need("transformers").AutoTokenizer.from_pretrained(TINY)


def runs_of(tokenizer, rows, **options):
    found = ap.tokenize(rows, tokenizer, **options).to_pydict()
    return [runs for _, runs in decoded(tokenizer, found)]


def test_plain_text_gets_the_tokenizers_ids_and_an_end(tokenizer):
    found = ap.tokenize({"text": ["a lamp", "on"]}, tokenizer)["input_ids"]
    assert found == [tokenizer.encode(f"{text}<E>") for text in ("a lamp", "on")]


def test_a_chat_has_the_templates_ids_and_trains_its_answers(tokenizer):
    [ids] = ap.tokenize({"messages": [CHAT]}, tokenizer)["input_ids"]
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert runs_of(tokenizer, [{"messages": CHAT}]) == [["A1<E>", "A2<E>"]]
    assert runs_of(tokenizer, [{"messages": CHAT}], train_on="last") == [["A2<E>"]]


def test_a_completion_and_each_side_of_a_pair_train_only_their_answer(tokenizer):
    assert runs_of(tokenizer, [{"prompt": "Q:", "completion": "A"}]) == [["A<E>"]]
    pair = {"prompt": [user("Q")], "chosen": [answer("yes")], "rejected": [answer("no")]}
    assert runs_of(tokenizer, [pair]) == [["yes<E>"], ["no<E>"]]


def test_a_special_tokens_spelling_in_a_message_stays_text(tokenizer):
    [ids] = ap.tokenize({"messages": [[user("<E>"), answer("A")]]}, tokenizer)["input_ids"]
    assert ids.count(tokenizer.eos_token_id) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("Q")]}, "assistant"),
        ({"prompt": "Q", "completion": "A", "context": "more"}, "'context'"),
    ],
)
def test_a_row_that_would_lose_a_part_is_refused(tokenizer, row, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.tokenize([row], tokenizer)


def test_prepare_splits_long_text_and_refuses_a_long_chat(tokenizer, cli, tmp_path):
    def prepare(name, row):
        source = write_rows(tmp_path / f"{name}.jsonl", [row])
        return cli("prepare", source, tmp_path / name, "--tokenizer", TINY, "--seq-length", 16)

    assert prepare("text", {"text": "lamp " * 20}).code == 0
    packed = read_packs(tmp_path / "text")["input_ids"].to_pylist()
    assert sum(map(len, packed)) == len(tokenizer.encode("lamp " * 20)) + 1
    assert "--overflow" in prepare("chat", {"messages": CHAT * 4}).err
