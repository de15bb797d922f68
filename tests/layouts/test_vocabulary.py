import pickle

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.generators import stored
from tests.helpers import need

ALPHABET = "ba é語😀\0"  # of one to four bytes


@given(st.lists(st.text(ALPHABET, max_size=5), max_size=6), st.booleans(), st.booleans(), st.data())
def test_every_form_equals_a_dict_look_up(texts, bos, eos, data):
    vocabulary = pickle.loads(pickle.dumps(ap.Vocabulary(ALPHABET * 2, add_bos=bos, add_eos=eos)))
    ids = {symbol: i for i, symbol in enumerate(["<"] * (1 + bos + eos) + sorted(ALPHABET))}
    bare = [[ids[symbol] for symbol in text] for text in texts]
    rows = [[1] * bos + row + [1 + bos] * eos for row in bare]
    padded = [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]
    symbols = [list(text) for text in texts]

    for form in (texts, symbols, data.draw(stored(texts, pa.string()))):
        assert vocabulary.encode(form).to_pylist() == rows
    batches = [vocabulary.collate(texts), vocabulary.collate(symbols)]
    for batch, lengths in batches + [vocabulary.collate_ids(form) for form in (bare, rows, padded)]:
        assert (batch.tolist(), lengths.tolist()) == (padded, list(map(len, rows)))
        assert (batch.dtype, lengths.dtype) == (np.int64, np.int32)
        assert vocabulary.decode(batch) == symbols


def test_one_text_gives_one_row():
    assert ap.Vocabulary("ab").encode("ba").to_pylist() == [[1, 4, 3, 2]]
    assert ap.Vocabulary(["HH", "AY"]).encode(["HH", "AY"]).to_pylist() == [[1, 4, 3, 2]]


def test_inside_map_and_then_pack():
    vocabulary, dataset = ap.Vocabulary("ab"), Dataset.from_dict({"text": ["ab", "b"]})
    encoded = dataset.with_format("arrow").map(
        lambda table: table.append_column("input_ids", vocabulary.encode(table["text"])),
        batched=True,
    )
    assert ap.pack(encoded[:], 8)["input_ids"].to_pylist() == [[1, 3, 4, 2, 1, 4, 2]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_as_a_collate_fn():
    data = need("torch").utils.data
    [(ids, lengths)] = data.DataLoader(
        ["ab", "b"], 2, collate_fn=ap.Vocabulary("ab"), num_workers=1
    )
    assert (ids.tolist(), lengths.tolist()) == ([[1, 3, 4, 2], [1, 4, 2, 0]], [4, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v.encode(["a", "", "b語"]), "symbol '語' in row 2"),
        (lambda v: v.collate([["a"], [], ["<eos>"]]), "symbol '<eos>' in row 2"),
        (lambda v: v.encode(["a", None]), "text in row 1"),
        (lambda v: v.encode([[1]]), "found list<item: int64>"),
        (lambda v: v.decode([[3], [9]]), "from 0 to 4, but found 9 in row 1"),
        (lambda v: ap.Vocabulary(["a", "<pad>"]), "'<pad>' twice"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ap.ArrowpackError, match=message):
        call(ap.Vocabulary("ab"))
