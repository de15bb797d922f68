"""The kernel for lists of integers, against Python's own parser."""

import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arrowpack.errors import RowError
from arrowpack.sources.json.columns import LineBlock, converted, parse_line
from arrowpack.sources.json.integer_lists import INT64_LIST, IntegerLists, is_worth_searching

ITEMS = ["0", "-0", "7", "-100", "50256", "9" * 18, "9" * 19, "-" + "9" * 19, "1.5", "1e2", "null"]
FAULTS = ["07", "-", "--1", "- 1", "+1", "1 2", "", "1-", "\f1", "[", "]", '"', "\\", "}", "NaN"]
OTHERS = ["null", "3", '"[1]"', r'"\"[1]"', r'"\\"', '{"a": [1]}', "[[1]]", '["a", [2]]', "[ ]"]
SPACES = st.sampled_from(["", "", " ", "\t", "  "])


def lists_of(items):
    spaced = st.tuples(SPACES, st.sampled_from(items), SPACES).map("".join)
    return st.lists(spaced, max_size=3).map(lambda texts: f"[{','.join(texts)}]")


def lines_of(values):
    field = st.tuples(st.sampled_from(["a", "b", r"\u0061", "c[1]"]), values)
    fields = st.lists(field.map(lambda pair: '"{}": {}'.format(*pair)), max_size=3)
    line = fields.map(lambda texts: ("{" + ", ".join(texts) + "}").encode())
    return st.lists(line, min_size=1, max_size=5)


VALID = st.one_of(lists_of(ITEMS[:5]), lists_of(ITEMS), st.sampled_from(OTHERS))
LONGEST = b'{"z": [' + b"1, " * 200 + b"1]}"


def loaded(line):
    try:
        return json.loads(line)
    except ValueError:
        return None


@given(lines_of(VALID | lists_of(ITEMS[:4] + FAULTS)))
def test_each_value_is_what_python_reads_and_each_fault_stays(lines):
    lists = IntegerLists(lines)
    for line, short in zip(lines, lists.short_lines, strict=True):
        written, left = loaded(line), loaded(short)
        assert (written is None) == (left is None)
        assert list(left or ()) == list(written or ())
        for name, value in (left or {}).items():
            column = lists.column(json.dumps(value).encode())
            found = value if column is None else column.to_pylist()[0]
            assert json.dumps(found) == json.dumps(written[name])


@given(lines_of(VALID))
def test_a_block_sees_the_same_as_without_the_kernel(lines):
    with_kernel = LineBlock([*lines, LONGEST])
    without = LineBlock([*lines, b'{"z": "%b"}' % LONGEST[6:]])
    names = ["a", "b", "c[1]", "a.a"]
    assert with_kernel.records(names) == without.records(names)
    for name in names:
        assert with_kernel._text(name) == without._text(name)
        if (lists := with_kernel._integer_lists(name)) is not None:
            assert lists.to_pylist() == without._storable(name)


def test_lists_are_taken_out_whatever_stands_beside_them():
    lines = [b'{"id": "[5]", "x": [31, 7], "y": [], "z": [-100]}\n', b'{"x": [%b]}' % (b"9" * 19)]
    assert IntegerLists(lines).short_lines == [
        b'{"id": "[5]", "x": [0], "y": [], "z": [1]}',
        lines[1],
    ]


def test_the_shortest_lists_fit_the_buffers():
    lists = IntegerLists([b"{" + b"[1]" * 20_000])
    assert lists.short_lines[0].endswith(b"[19998][19999]")
    assert lists.column(b"[19999],null,[]").to_pylist() == [[1], None, []]
    assert lists.column(b"[20000]") is None


def test_a_column_with_a_float_keeps_its_integers():
    block = LineBlock([b'{"x": [31], "y": [5, 6]}', b'{"x": [0.5]}'])
    table = block.table(block.seen(None).schema())
    assert table.schema.types == [pa.list_(pa.float64()), INT64_LIST]
    assert table.to_pydict() == {"x": [[31], [0.5]], "y": [[5, 6], None]}


def test_an_error_names_its_place_in_the_line_as_written():
    bad = b'{"x": [1000, 2000, 3000] "y": 1}'
    _, [error] = converted([b'{"x": [1]}', bad], lambda block: block.names)
    with pytest.raises(RowError, match="column 26") as expected:
        parse_line(bad, 1)
    assert str(error) == str(expected.value)


def test_a_long_text_is_not_copied_for_a_small_list(monkeypatch):
    monkeypatch.setattr("arrowpack.sources.json.integer_lists.LONG", 100)
    assert is_worth_searching(LONGEST)
    assert not is_worth_searching(b'{"x": [1], "text": "%b"}' % (b"word " * 100))
