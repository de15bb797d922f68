"""Errors about the columns of rows and of packs."""

import numpy as np
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.remedies.advice import A, advised, message_of, pieces

TAGS = [["a"], ["b", "c", "d"]]
LABELS = [[7], [8, 9, 6]]
PAD = {"pad": True, "pad_values": {"input_ids": 0}}


def rows_of(columns, **options):
    """The rows that packs hold, in the order of the input."""
    return ap.unpack(ap.pack(pa.table(columns), 8, "sequential", **options)).to_pydict()


def with_ids(**columns):
    return {"input_ids": A, **columns}


# The rows, the options, and each advice with a value for it. The packs must then hold the rows.
OPTIONS = [
    (with_ids(tags=TAGS), {}, {"carry": None}),
    (with_ids(tags=TAGS, more=TAGS), {"carry": ["tags"]}, {"carry": None}),
    (with_ids(labels=LABELS), {}, {"budgets": 8}),
    (with_ids(labels=LABELS, more=LABELS), {"budgets": {"labels": 8}}, {"budgets": 8}),
    (with_ids(key=[[1], [1]]), {"group_by": "key"}, {"carry": None}),
    (with_ids(key=[[1], [1]], tags=TAGS), {"group_by": "key", "carry": ["tags"]}, {"carry": None}),
    (with_ids(pair=[0, 0], chosen=[True, False]), {}, {"group_by": None}),
    ({"tags": TAGS, "tokens": A}, {}, {"carry": None}),
    ({"text": ["a", "b"], "words": [["a", "b"], ["c"]]}, {}, {"column": None}),
    ({"text": ["a", "b"], "tokens": A}, {"column": "text"}, {"column": "tokens"}),
    ({"values": [[1, None], [2]]}, {}, {"column": None}),
    (with_ids(), {"pad": True}, {"pad_values": 0}),
    (with_ids(more=LABELS), PAD | {"budgets": {"more": 8}}, {"pad_values": 0}),
    (with_ids(labels=pa.array(A, pa.list_(pa.uint8()))), PAD, {"pad_values": 0}),
]


@pytest.mark.parametrize(("columns", "options", "advice"), OPTIONS)
def test_the_advised_option_keeps_the_rows(columns, options, advice):
    [(name, chosen)] = advice.items()
    message = message_of(name, rows_of, columns, **options)
    options = options | advised(message, name, chosen)
    assert rows_of(columns, **options) == pa.table(columns).to_pydict()


def test_the_advice_for_a_pad_id_keeps_the_other_pad_values():
    columns, options = with_ids(labels=A), {"pad": True, "pad_values": {"labels": -1}}
    message = message_of("id of the pad token", ap.pack, columns, 6, **options)
    packs = ap.pack(columns, 6, **options | advised(message, "pad_values", 0))
    assert (packs["input_ids"][0][-1], packs["labels"][0][-1]) == (0, -1)


MASK = [[1, 0, 1], [1, 1]]

# The rows, the options, what the error says, and the rows after doing that.
CHANGES = [
    (with_ids(seq_lengths=[3, 2]), {}, "rename that column", with_ids(size=[3, 2])),
    (with_ids(segment_ids=A), PAD, "Rename it", with_ids(segments=A)),
    (with_ids(attention_mask=MASK), {}, "rename the column", with_ids(mine=MASK)),
    (with_ids(tags=TAGS), {}, "remove it before packing", with_ids()),
    (
        with_ids(pair=[0, 0], chosen=[True, False]),
        {},
        "remove the column 'pair'",
        with_ids(chosen=[True, False]),
    ),
    (
        with_ids(size=["a", "b"]),
        {"budgets": {"size": 8}},
        "with the size of each",
        with_ids(size=[1, 1]),
    ),
    (
        with_ids(labels=LABELS, labels_lengths=[1, 3]),
        {"budgets": {"labels": 8}},
        "Rename one",
        with_ids(labels=LABELS, size=[1, 3]),
    ),
    ({"input_ids": [[row] for row in A]}, {}, "replace each row with row[0]", with_ids()),
    ({"input_ids": [1, 2, 3]}, {}, "put each column in a list", {"input_ids": [[1, 2, 3]]}),
    ({"tokens": [1, 2, 3]}, {}, "put each column in a list", {"tokens": [[1, 2, 3]]}),
    ({"input_ids": [*A, [None]]}, {}, "remove the row", with_ids()),
]


@pytest.mark.parametrize(("columns", "options", "says", "changed"), CHANGES)
def test_the_advised_change_lets_the_rows_be_packed(columns, options, says, changed):
    message_of(says, rows_of, columns, **options)
    assert rows_of(changed, **options) == changed


def test_the_row_index_gets_another_name():
    message_of("Choose another name", rows_of, with_ids(id=[7, 8]), row_index="id")
    assert rows_of(with_ids(id=[7, 8]), row_index="row") == with_ids(id=[7, 8], row=[0, 1])


def test_packs_are_unpacked_before_they_are_packed_again():
    packs = ap.pack(with_ids(), 8)
    message_of("Run unpack on it first", ap.pack, packs, 3)
    assert pieces(ap.pack(ap.unpack(packs), 3)) == A


def test_text_is_tokenised_first(tiny):
    rows = {"text": ["on"], "licenses": [["MIT"]]}
    message_of("Tokenise the text first", ap.pack, rows, 8)
    assert pieces(ap.pack(ap.tokenize(rows, tiny), 8)) == [tiny.encode("on<E>")]


@pytest.mark.parametrize("single", [A, np.array([[1, 2], [3, 4]]), pa.chunked_array([A])])
def test_a_single_column_gets_a_name(single):
    message_of("{'input_ids': sequences}", ap.pack, single, 8)
    assert pieces(ap.pack({"input_ids": single}, 8)) == pa.array(list(single)).to_pylist()


@pytest.mark.parametrize("added", [[7], [[7, 8, 9]]])
def test_a_column_that_was_added_to_packs_is_removed(added):
    packs = ap.pack(pa.table(with_ids()), 8).append_column("mine", [added])
    message_of("before unpacking", ap.unpack, packs)
    assert pieces(packs.drop_columns("mine")) == A


def test_a_column_whose_role_is_unknown_is_removed():
    packs = ap.pack({"input_ids": [[1], [2]], "id": [7, 8]}, 8)
    message_of("'id' could be per token or per sequence. Remove it", ap.unpack, packs)
    del packs["id"]
    assert pieces(packs) == [[1], [2]]


def test_the_index_to_keep_is_named():
    packs = ap.pack(with_ids(), 8, row_index="row")
    message = message_of("to name the column", ap.unpack, packs, keep_index=True)
    rows = ap.unpack(packs, keep_index=True, **advised(message, "row_index", "row"))
    assert rows == with_ids(row=[0, 1])
