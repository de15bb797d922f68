"""Whichever engine runs, the ids are those of transformers."""

import random

import pytest

import arrowpack as ap
from arrowpack.text.tokens import engines
from arrowpack.text.tokens.tokenizer import Tokenizer
from tests.helpers import need, shared
from tests.text.chats import BERT, GPT2, ROBERTA, SMOL, T5, load, read_rows

pytestmark = pytest.mark.slow


def odd_texts(count):
    rng = random.Random(0)
    common = [
        *" \n\t\r'.,0123456789aAé",
        "  ",
        "'s",
        "\n\n",
        " 1",
        "<|endoftext|>",
        "<s>",
        "٣",
        "²",
    ]
    return [
        "".join(
            rng.choice(common) if rng.random() < 0.8 else chr(rng.choice(points))
            for _ in range(rng.randrange(1, 40))
        )
        for points in (range(0x3000), range(0xE000, 0x1FB00))
        for _ in range(count // 2)
    ]


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA])
def test_fastokens_gives_the_ids_of_transformers(name, as_text):
    need("fastokens")
    tokenizer, texts = load(name), odd_texts(4000)
    found = engines.new_engine(Tokenizer.load(tokenizer), "fastokens").encode(texts, as_text)
    expected = tokenizer(texts, add_special_tokens=False, split_special_tokens=as_text)
    assert [found.row(n).tolist() for n in range(len(texts))] == expected["input_ids"]


@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA, T5, BERT])
def test_masks_are_those_of_the_tokenizers_offsets(name):
    tokenizer, texts = load(name), odd_texts(600)
    rows = {
        "prompt": ["a" + text for text in texts[:300]],
        "completion": [t + "z" for t in texts[300:]],
    }
    found = ap.tokenize(rows, tokenizer, special_tokens="text")
    for prompt, completion, mask in zip(*rows.values(), found["completion_mask"], strict=True):
        how = {"return_offsets_mapping": True, "split_special_tokens": True}
        offsets = tokenizer(prompt + completion, **how)["offset_mapping"]
        for (start, stop), is_trained in zip(offsets, mask, strict=False):
            # A token of only spaces may have an empty range.
            assert start == stop or is_trained == (stop > len(prompt))


@pytest.mark.parametrize("name", [GPT2, T5, BERT])
def test_a_long_text_is_tokenised_in_sections_with_the_same_ids(name, monkeypatch):
    monkeypatch.setattr(engines, "CHUNK", 2000)
    monkeypatch.setattr("arrowpack.util.long_text.CHUNK", 2000)
    texts = [row["text"] for row in read_rows(shared("text/rust_book.jsonl"))[:12]] + ["x" * 5000]
    engine = engines.new_engine(Tokenizer.load(load(name)), "tokenizers")
    call, sizes = engine.call, []
    engine.call = lambda texts, *more: (sizes.extend(map(len, texts)), call(texts, *more))[1]
    found = engine.encode(texts, False)
    assert max(sizes) < max(map(len, texts)) / 2
    expected = load(name)(texts, add_special_tokens=False, verbose=False)["input_ids"]
    assert [found.row(n).tolist() for n in range(len(texts))] == expected


def test_a_tokenizer_that_fastokens_cannot_load_is_refused_only_if_it_was_asked_for():
    assert ap.tokenize({"text": ["a"]}, T5) == {"input_ids": [load(T5).encode("a")]}
    with pytest.raises(ap.ArrowpackError, match="engine='tokenizers'"):
        ap.tokenize({"text": ["a"]}, T5, engine="fastokens")


@pytest.mark.parametrize("word", ["world", "zebra"], ids=["at the start", "as it runs"])
def test_other_ids_stop_the_work(word, monkeypatch):
    """This tokenizer changes the text in Python, where fastokens can't know of it."""
    need("fastokens")

    class Rewriting(type(load(GPT2))):
        def __call__(self, texts, **options):
            return super().__call__([text.replace(word, "horse") for text in texts], **options)

    tokenizer = Rewriting.from_pretrained(GPT2)
    with pytest.raises(ap.ArrowpackError, match=f"other ids than transformers for .*{word}"):
        ap.tokenize({"text": ["a zebra"]}, tokenizer)
    found = ap.tokenize({"text": [f"a {word}"]}, tokenizer, engine="tokenizers")
    assert tokenizer.decode(found["input_ids"][0]) == "a horse<|endoftext|>"


def test_a_changed_tokenizer_is_not_served_from_a_cache():
    tokenizer = need("transformers").AutoTokenizer.from_pretrained(GPT2)
    before = ap.tokenize({"text": ["qqzz"]}, tokenizer)
    tokenizer.add_tokens(["qqzz"])
    assert ap.tokenize({"text": ["qqzz"]}, tokenizer) == {"input_ids": [[50257, 50256]]} != before


@pytest.mark.parametrize("name", [T5, GPT2])
def test_a_tokenizer_that_changes_later_does_not_change_the_cache(name):
    first, second = (need("transformers").AutoTokenizer.from_pretrained(name) for _ in range(2))
    expected = ap.tokenize({"text": ["qqzz"]}, first, engine="tokenizers")
    first.add_tokens(["qqzz"])
    assert ap.tokenize({"text": ["qqzz"]}, second, engine="tokenizers") == expected
