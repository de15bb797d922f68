"""The cells of a CSV file, compared with Python's own reader."""

import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from arrowpack.sources.csv.cells import STRAY, Dialect, split_rows


def cells_of(rows):
    return [[cell.decode() for cell in rows.row(number)] for number in range(len(rows))]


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
    first = split_rows(data[:cut], Dialect(separator))
    second = split_rows(data[first.size :], Dialect(separator))
    assert first.size + second.size == len(data)
    assert filled(cells_of(first) + cells_of(second)) == filled(written)


@given(st.text('a,"\n', max_size=12))
def test_a_wrong_quote_is_noticed_if_and_only_if_the_strict_reader_notices_it(text):
    data = f"{text}\n".encode()
    rows = split_rows(data, Dialect(","))
    is_wrong = rows.size < len(data) or any(rows.marks & STRAY)
    try:
        expected = list(csv.reader(io.StringIO(f"{text}\n"), strict=True))
    except csv.Error:
        assert is_wrong
    else:
        assert not is_wrong
        assert filled(cells_of(rows)) == filled(expected)
