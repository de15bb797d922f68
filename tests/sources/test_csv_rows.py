"""Splitting the bytes of a CSV file into rows."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arrowpack.sources.csv.rows import Dialect, cell_bytes, split_rows

COMMAS = Dialect(",")


def filled(rows):
    return [row for row in rows if "".join(row).strip()]


@given(
    st.lists(st.lists(st.text('a é,;\t"\r\n', max_size=5), min_size=1, max_size=3), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(0, 60),
)
def test_any_cut_of_a_written_file_gives_its_rows(written, separator, quoting, cut):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(written)
    data = text.getvalue().encode()
    first_rows, first_size = split_rows(data[:cut], Dialect(separator))
    later_rows, later_size = split_rows(data[first_size:], Dialect(separator))
    assert first_size + later_size == len(data)
    assert filled(row.cells for row in first_rows + later_rows) == filled(written)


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
    [row], _ = split_rows(data, dialect)
    assert [cell_bytes(cell) for cell in row.cells] == expected


def test_a_malformed_row_ends_after_its_last_cell():
    rows, _ = split_rows(b'"a" "b","c\nd"\ne,f\n', COMMAS)
    assert [row.is_malformed for row in rows] == [True, False]
    assert rows[1].cells == ["e", "f"]


def test_a_row_with_an_open_quote_is_left_for_the_next_block():
    rows, size = split_rows(b'a,b\nc, "d\ne\n', COMMAS)
    assert [row.cells for row in rows] == [["a", "b"]]
    assert size == len(b"a,b\n")


@pytest.mark.parametrize("users_limit", [10, 1 << 30])
def test_a_long_cell_is_read_and_the_users_limit_is_not_lowered(users_limit):
    original_limit = csv.field_size_limit(users_limit)
    try:
        [row], _ = split_rows(b"a" * 200_000 + b"\n", COMMAS)
        assert row.cells == ["a" * 200_000]
        assert csv.field_size_limit() >= users_limit
    finally:
        csv.field_size_limit(original_limit)
