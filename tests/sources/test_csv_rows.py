"""Splitting a CSV file into rows."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arrowpack.sources.csv.rows import Dialect, Fault, cell_bytes, lines_of, split_rows

COMMAS = Dialect(",")


def rows_of(data, dialect=COMMAS):
    with lines_of(io.BytesIO(data), None) as lines:
        return list(split_rows(lines, dialect))


def filled(rows):
    return [row for row in rows if "".join(row).strip()]


@given(
    st.lists(st.lists(st.text('a é,;\t"\r\n', max_size=5), min_size=1, max_size=3), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_written_file_gives_its_rows(written, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(written)
    rows = rows_of(text.getvalue().encode(), Dialect(separator))
    assert [row for row in rows if row.fault] == []
    assert filled(row.cells for row in rows) == filled(written)


@pytest.mark.parametrize(
    ("data", "dialect", "expected"),
    [
        (b' "a,b" , "c, ""d"" ," \n', COMMAS, [b"a,b", b'c, "d" ,']),
        (b" a, b \n", COMMAS, [b" a", b" b "]),
        (b' a,  b, " c"\n', Dialect(",", skips_spaces=True), [b" a", b"b", b" c"]),
        (b' "a" \t"b\n', Dialect("\t", has_quotes=False), [b' "a" ', b'"b']),
        (b"a\0b,caf\xe9\n", COMMAS, [b"a\0b", b"caf\xe9"]),
    ],
)
def test_a_cell_keeps_its_bytes(data, dialect, expected):
    [row] = rows_of(data, dialect)
    assert [cell_bytes(cell) for cell in row.cells] == expected


def test_a_malformed_row_ends_after_its_last_cell():
    rows = rows_of(b'"a" "b","c\nd"\ne,f\n')
    assert [row.fault for row in rows] == [Fault.TEXT_AFTER_QUOTE, None]
    assert (rows[1].cells, rows[1].lines) == (["e", "f"], range(2, 3))


def test_a_row_with_an_open_quote_is_the_last():
    rows = rows_of(b'a,b\nc, "d\ne\n')
    assert [(row.cells, row.fault) for row in rows] == [
        (["a", "b"], None),
        ([], Fault.UNCLOSED_QUOTE),
    ]


def test_a_line_that_is_too_long_is_the_last_row():
    rows = rows_of(b"a\n" + b"b" * 5_000_000 + b"\nc\n")
    assert [row.fault for row in rows] == [None, Fault.TOO_LONG]


@pytest.mark.parametrize("users_limit", [10, 1 << 30])
def test_a_long_cell_is_read_and_the_users_limit_is_not_lowered(users_limit):
    original_limit = csv.field_size_limit(users_limit)
    try:
        [row] = rows_of(b"a" * 200_000 + b"\n")
        assert row.cells == ["a" * 200_000]
        assert csv.field_size_limit() >= users_limit
    finally:
        csv.field_size_limit(original_limit)
