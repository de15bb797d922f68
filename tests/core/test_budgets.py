"""Several budgets, held to one contract by a naive model over Python lists."""

from itertools import groupby

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arrowpack as ap
from tests import reference
from tests.helpers import shrink_blocks

thorough = settings(max_examples=3 * settings().max_examples)
STREAMS = {"input_ids": ("seq_lengths", ""), "labels": ("labels_lengths", "labels_")}
PADS = {"input_ids": -1, "mask": 0, "labels": -100}
PAIRS = {"input_ids": [[1, 2, 3], [4], [5, 6]], "labels": [[7], [8, 9, 10], [11, 12]]}


@st.composite
def cases(draw):
    """A table whose tokens are all different, and options that accept it."""
    size = st.none() | st.integers(0, 12)
    shapes = draw(st.lists(st.tuples(size, size, st.sampled_from([None, 0, 0, 1, 2, 5]))))

    def stream(which):
        return [
            None
            if one[which] is None
            else [1000 * row + 100 * which + i for i in range(one[which])]
            for row, one in enumerate(shapes)
        ]

    count = draw(st.sampled_from([None, "count", "images"]))
    columns = {
        "id": pa.array(range(len(shapes)), pa.int64()),
        "labels": pa.array(stream(1), draw(st.sampled_from([pa.list_, pa.large_list]))(pa.int64())),
        "input_ids": pa.array(stream(0), pa.list_(pa.int32())),
        "mask": pa.array(stream(0), pa.list_(pa.int64())),
        "count": pa.array([one[2] for one in shapes], pa.int8()),
        "images": pa.array(
            [(one[2] and ["x"] * one[2]) or None for one in shapes], pa.list_(pa.utf8())
        ),
        "key": pa.array([draw(st.integers(0, 3)) for _ in shapes], pa.int64()),
    }
    table = pa.Table.from_batches(
        pa.table(columns).to_batches(draw(st.integers(1, 20))), pa.table(columns).schema
    )
    chosen = {
        "seq_length": draw(st.integers(3, 20)),
        "budgets": {"labels": draw(st.integers(3, 20)), **({count: 4} if count else {})},
        "strategy": draw(st.sampled_from(["bfd", "ffd", "sequential", "tight"])),
        "overflow": draw(st.sampled_from(["drop", "truncate", "truncate_left"])),
        "group_by": draw(st.sampled_from([None, None, "key"])),
        "max_sequences": draw(st.none() | st.integers(1, 4)),
        "align": draw(st.sampled_from([1, 1, 2, 3])),
        "pad": draw(st.booleans()),
        "position_ids": draw(st.booleans()),
        "position_start": draw(st.integers(0, 2)),
        "carry": ["images"],
        "pad_values": {"input_ids": -1},
    }
    if chosen["overflow"] == "truncate":
        chosen["keep_last"] = draw(st.integers(0, 2))
    if chosen["strategy"] != "sequential":
        chosen["seed"] = draw(st.none() | st.integers(0, 3))
    return table, chosen


class Model:
    """`items` maps each stream to the places that a row keeps, for the rows of each group."""

    def __init__(self, table, chosen):
        self.rows, self.chosen, self.items, self.is_refused = table.to_pylist(), chosen, [], False
        limits = {"input_ids": chosen["seq_length"], **chosen["budgets"]}
        self.options = {
            name: reference.settle({**chosen, "seq_length": limits[name]}) for name in STREAMS
        }
        self.has_count, self.kept = len(limits) > 2, {}
        for _, members in groupby(self.rows, lambda row: row[chosen["group_by"] or "id"]):
            members = list(members)
            present = [row["id"] for row in members if any(self.sizes(row))]
            if len(present) == len(members):
                self.add(present)
            elif present and chosen["overflow"] != "drop":
                self.is_refused = True

    def sizes(self, row):
        return [*(len(row[name] or []) for name in STREAMS), (row["count"] or 0) * self.has_count]

    def add(self, group):
        for row in group:
            self.kept[row] = {
                name: list(range(len(self.rows[row][name] or []))) for name in STREAMS
            }
        if not self.fits(group):
            if self.chosen["overflow"] == "drop":
                return
            for name, o in self.options.items():
                pieces = [(row, self.kept[row][name]) for row in group if self.kept[row][name]]
                for row, places in reference.truncated(pieces, o):
                    self.kept[row][name] = places
                    self.is_refused |= not places
            self.is_refused |= bool(self.count(group)) or not self.fits(group)
        if group:
            self.items.append(group)

    def count(self, rows):
        return sum(self.sizes(self.rows[row])[2] for row in rows)

    def pieces(self, rows, name):
        return [(row, self.kept[row][name]) for row in rows]

    def fits(self, rows):
        return (
            all(o.size(self.pieces(rows, name)) <= o.room for name, o in self.options.items())
            and self.count(rows) <= 4
            and len(rows) <= (self.chosen["max_sequences"] or len(rows))
        )

    def render(self, packs):
        result = {}
        for name, (lengths, prefix) in STREAMS.items():
            own = ["labels"] if prefix else [key for key in self.table_names if key != "labels"]
            columns = {key: [row[key] for row in self.rows] for key in own}
            o = self.options[name]
            o.row_index = None
            found = reference.render([self.pieces(one, name) for one in packs], columns, PADS, o)
            result[lengths] = found.pop("seq_lengths")
            result |= {key if key in own else prefix + key: one for key, one in found.items()}
        return result

    table_names = ("id", "labels", "input_ids", "mask", "count", "images", "key")


def checked(pack, table, chosen):
    """The packs and the report of `pack`, after the checks that hold for every entry point."""
    model, reports = Model(table, chosen), []
    if model.is_refused:
        with pytest.raises(ap.ArrowpackError, match=r"doesn't fit|has an empty"):
            pack(table, **chosen)
        return None, None, model
    packed = pack(table, on_report=reports.append, **chosen)
    packed.validate(full=True)
    packs, [report] = packed["id"].to_pylist(), reports
    assert packed.to_pydict() == model.render(packs)
    assert all(pack and model.fits(pack) for pack in packs)
    kept = [row for item in model.items for row in item]
    assert sorted(row for pack in packs for row in pack) == kept
    homes = {row: (number, at) for number, pack in enumerate(packs) for at, row in enumerate(pack)}
    for item in model.items:
        number, at = homes[item[0]]
        assert packs[number][at : at + len(item)] == item

    use = report.budgets["labels"]
    counts = {
        "input_ids": (report.tokens_in, report.tokens_out, report.sequences_truncated),
        "labels": (use.total_in, use.total_out, use.sequences_truncated),
    }
    for name, found in counts.items():
        given_sizes = [len(row[name] or []) for row in model.rows]
        sizes = {row: len(model.kept[row][name]) for row in kept}
        cuts = sum(size < given_sizes[row] for row, size in sizes.items())
        assert found == (sum(given_sizes), sum(sizes.values()), cuts)
    assert report.tokens_trained == use.total_out
    assert report.sequences_empty == sum(not any(model.sizes(row)) for row in model.rows)
    assert report.sequences_dropped == len(table) - report.sequences_empty - len(kept)
    for name in chosen["budgets"].keys() - {"labels"}:
        use = report.budgets[name]
        assert (use.total_in, use.total_out) == (model.count(range(len(table))), model.count(kept))
    return packed, report, model


@thorough
@given(cases(), st.booleans())
def test_pack_keeps_the_contract_and_unpack_reverses_it(case, in_small_blocks):
    table, chosen = case
    with pytest.MonkeyPatch.context() as patch:
        if in_small_blocks:
            shrink_blocks(patch)
        packed, report, model = checked(ap.pack, table, chosen)
    if packed is None:
        return
    assert report.lower_bound <= len(packed) == report.packs
    assert packed.schema.equals(ap.packed_schema(table.schema, **chosen), check_metadata=True)
    expected = [
        {
            **model.rows[row],
            **{
                name: [model.rows[row][name][at] for at in model.kept[row][like]]
                for name, like in (("input_ids",) * 2, ("mask", "input_ids"), ("labels",) * 2)
            },
        }
        for item in model.items
        for row in item
    ]
    numbered = ap.pack(table, row_index="row", **chosen)
    assert ap.unpack(numbered, row_index="row").to_pylist() == expected


@thorough
@given(cases(), st.integers(1, 60))
def test_a_stream_keeps_the_contract_for_any_chunks(case, window):
    def stream(table, **options):
        batches = ap.pack_stream(table.to_batches() or [table], window=window, **options)
        return pa.Table.from_batches(list(batches), ap.packed_schema(table.schema, **chosen))

    table, chosen = case
    packed, *_ = checked(stream, table, chosen)
    if packed is not None:
        assert packed.equals(stream(table.combine_chunks(), **chosen))


@pytest.mark.parametrize("how", [{}, {"batch_size": 2}])
def test_datasets_give_the_packs_of_a_table(how):
    options = {"seq_length": 4, "budgets": {"labels": 4}}
    dataset = datasets.Dataset.from_dict(PAIRS)
    expected = dataset.map(ap.pack, batched=True, fn_kwargs=options, **how).to_dict()
    assert expected["labels_lengths"] in ([[1, 3], [2]], [[3, 1], [2]])
    assert ap.pack_dataset(dataset, **options, map_kwargs=how).to_dict() == expected
    streamed = ap.pack_dataset(dataset.to_iterable_dataset(), **options)
    assert sorted(map(sorted, (pack["labels"] for pack in streamed))) == [[7, 8, 9, 10], [11, 12]]
    back = dataset.from_dict(expected).map(ap.unpack, batched=True, remove_columns=list(expected))
    assert sorted(back["labels"]) == PAIRS["labels"]


def test_objects_that_arrow_cannot_hold_are_counted_and_kept():
    first, second, third = object(), object(), object()
    rows = {"input_ids": [[1], [2], [3], [4]], "images": [[first, second], [], [third], None]}
    packed = ap.pack(rows, 8, "sequential", budgets={"images": 2}, carry=["images"])
    assert packed["images"] == [[[first, second], []], [[third], None]]


def test_each_stream_warns_of_its_own_loss():
    with pytest.warns(ap.ArrowpackWarning) as caught:
        ap.pack(PAIRS, 2, budgets={"labels": 1})
    first, second = (str(one.message) for one in caught)
    assert "1 of 3 sequences to fit seq_length=2 dropped 1 of 6" in first
    assert "2 of 3 sequences to fit budgets={'labels': 1} dropped 3 of 6" in second


@pytest.mark.parametrize("overflow", [None, "truncate", "truncate_left", "error"])
@pytest.mark.parametrize(("length", "images"), [(2, 9), (9, 2)])
def test_a_sequence_with_images_is_never_cut(overflow, length, images):
    rows = {"input_ids": [[1], [2, 3, 4]], "n": [0, 3]}
    with pytest.raises(ap.ArrowpackError, match=r"row 1 has a size of 3.*never cut.*'drop'"):
        ap.pack(rows, length, budgets={"n": images}, overflow=overflow)
    assert ap.pack(rows, length, budgets={"n": images}, overflow="drop")["input_ids"] == [[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overflow": "split"}, "cuts a sequence by one column"),
        ({"strategy": "bfd_split"}, "cuts a sequence by one column"),
        ({"strategy": "wrapped"}, "cuts a sequence by one column"),
        ({"strategy": "balanced"}, "has one capacity"),
        ({"budgets": None}, r"second stream of tokens, pass budgets=\{'labels': SIZE\}"),
        ({"budgets": 4}, "must map columns to capacities"),
        ({"budgets": {"labels": 0}}, "budgets"),
        ({"budgets": {"label": 4}}, "Did you mean 'labels'"),
        ({"budgets": {"input_ids": 4}}, "whose capacity is seq_length"),
        ({"budgets": {"labels": 4, "name": 4}}, "lists or of integers"),
        ({"budgets": {"labels": 4, "n": 4}}, "'n' is -1 in row 2"),
        ({"budgets": dict.fromkeys("abcdefgh", 1)}, "the limit is 7"),
        ({"align": 8, "pad_values": {"input_ids": 0}}, "align=8 doesn't fit"),
        ({"keep_last": 5}, "keep_last=5 doesn't fit"),
        ({"row_index": "labels_lengths"}, "labels_lengths"),
        ({"group_by": "labels"}, "is a token column"),
    ],
)
def test_what_has_no_sound_meaning_is_refused(options, message):
    rows = {**PAIRS, "name": list("abc"), "n": [0, 1, -1]}
    with pytest.raises(ap.ArrowpackError, match=message):
        ap.pack(rows, 8, **{"budgets": {"labels": 4}, **options})


def test_a_stream_other_than_labels_needs_its_own_pad_value():
    rows, options = {"input_ids": [[1]], "audio": [[2, 3]]}, {"budgets": {"audio": 3}, "pad": True}
    with pytest.raises(ap.ArrowpackError, match="'audio': ID"):
        ap.pack(rows, 2, pad_values={"input_ids": 0}, **options)
    packed = ap.pack(rows, 2, pad_values={"input_ids": 0, "audio": 9}, **options)
    assert (packed["audio"], packed["audio_segment_ids"]) == ([[2, 3, 9]], [[1, 1, 0]])


def test_eight_budgets():
    sizes = np.random.default_rng(0).integers(0, 6, (300, 7))
    rows = {"input_ids": [[1]] * 300, **dict(zip("abcdefg", sizes.T, strict=True))}
    packed = ap.pack(rows, 9, budgets=dict.fromkeys("abcdefg", 12))
    assert all(sum(pack) <= 12 for name in "abcdefg" for pack in packed[name])
    assert sum(map(len, packed["input_ids"])) == 300 > 3 * len(packed["a"])


@pytest.mark.parametrize("name", ["labels", "labels_lengths"])
def test_unpack_notices_a_stream_that_was_changed(name):
    packed = ap.pack(PAIRS, 4, budgets={"labels": 4})
    packed[name][0] = packed[name][0][:-1]
    with pytest.raises(ap.ArrowpackError, match="labels"):
        ap.unpack(packed)
