"""Hypothesis strategies for tables and options."""

import datetime
import decimal
from itertools import pairwise

import pyarrow as pa
from hypothesis import strategies as st

# Each type with a function from a number to a value of it.
VALUES = [
    (pa.int8(), lambda n: n % 128),
    (pa.uint16(), lambda n: n),
    (pa.int64(), lambda n: -n),
    (pa.float32(), lambda n: n / 2),
    (pa.bool_(), lambda n: n % 3 == 0),
    (pa.string(), lambda n: "é" * (n % 3) + str(n)),
    (pa.large_binary(), lambda n: b"x" * (n % 4)),
    (pa.string_view(), lambda n: str(n) * (n % 9)),
    (pa.binary(3), lambda n: n.to_bytes(3, "big")),
    (pa.decimal128(9, 2), decimal.Decimal),
    (pa.date32(), lambda n: datetime.date.fromordinal(n + 1)),
    (pa.null(), lambda n: None),
    (pa.dictionary(pa.int32(), pa.string()), lambda n: "abc"[n % 3]),
    (pa.list_(pa.float32(), 2), lambda n: [n, n + 0.5]),
    (pa.list_(pa.string()), lambda n: [str(n), None][: n % 3]),
    (pa.map_(pa.string(), pa.int32()), lambda n: [("k", n)][: n % 2]),
    (pa.struct({"a": pa.int32(), "b": pa.string()}), lambda n: {"a": n, "b": str(n)}),
]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]


@st.composite
def stored(draw, rows, kind):
    """These rows as Arrow may hold them: in any chunks, each a slice of a longer array."""
    cuts = sorted(draw(st.lists(st.integers(0, len(rows)), max_size=3)))
    chunks = []
    for start, stop in pairwise([0, *cuts, len(rows)]):
        lead = rows[: draw(st.integers(0, 3))]
        chunks.append(pa.array(lead + rows[start:stop] + lead, kind).slice(len(lead), stop - start))
    return pa.chunked_array(chunks, kind)


@st.composite
def tables(draw, max_rows=20):
    """A table with the token columns `input_ids` and `other`, and carried `id`, `note`, `group`."""
    lengths = draw(st.lists(st.integers(0, 6) | st.integers(0, 20), max_size=max_rows))
    fixed = bool(lengths) and lengths[0] > 0 and draw(st.integers(0, 9)) == 0
    if fixed:
        lengths = [lengths[0]] * len(lengths)
    ids = [[100 * row + at for at in range(length)] for row, length in enumerate(lengths)]

    def values():
        kind, make = draw(st.sampled_from(VALUES))
        with_nulls = draw(st.booleans())
        return kind, lambda n: None if with_nulls and n % 5 == 1 else make(n)

    def token_column(kind, make):
        rows = [[make(n) for n in row] or draw(st.sampled_from([[], None])) for row in ids]
        listed = pa.list_(kind, lengths[0]) if fixed else draw(st.sampled_from(LISTS))(kind)
        return draw(stored(rows, listed))

    note_kind, note = values()
    return pa.table(
        {
            "id": draw(stored(list(range(len(ids))), pa.int64())),
            "input_ids": token_column(pa.int32(), lambda n: n),
            "note": draw(stored([note(n) for n in range(len(ids))], note_kind)),
            "group": draw(group_keys(len(ids))),
            "other": token_column(*values()),
        }
    )


TOKENS = ["input_ids", "other"]


@st.composite
def options(draw):
    """Keywords for `pack` that go together, apart from `carry`."""
    seq_length = draw(st.integers(1, 16))
    strategy = draw(st.sampled_from(["bfd", "ffd", "tight", "sequential", "wrapped", "bfd_split"]))
    align = draw(st.just(1) | st.integers(1, min(seq_length, 4)))
    chosen = {
        "seq_length": seq_length,
        "strategy": strategy,
        "keep_last": draw(st.integers(0, min(seq_length // align * align, 3))),
        "position_ids": draw(st.booleans()),
        "position_start": draw(st.sampled_from([0, 2])),
        "row_index": draw(st.sampled_from([None, "row"])),
        "align": align,
        "pad": draw(st.booleans()),
        "pad_values": {"input_ids": -1},
    }
    if strategy not in ("wrapped", "bfd_split"):
        chosen["overflow"] = draw(st.sampled_from(["truncate", "truncate_left", "split", "drop"]))
    if strategy != "wrapped":
        chosen["max_sequences"] = draw(st.none() | st.integers(1, 4))
        chosen["seed"] = draw(st.none() | st.integers(0, 9))
    # Only under drop may a group have more members than a pack has places.
    places = min(chosen.get("max_sequences") or seq_length, seq_length // align)
    overflow = chosen.get("overflow", "split")
    if overflow == "drop" or (overflow != "split" and places >= LARGEST_GROUP):
        chosen["group_by"] = draw(st.sampled_from([None, "group", "group"]))
    return chosen


LARGEST_GROUP = 3


@st.composite
def group_keys(draw, rows):
    """Keys that come again after other keys, with some nulls."""
    sizes = draw(st.lists(st.integers(1, LARGEST_GROUP), min_size=rows, max_size=rows))
    keys = [key % 3 or None for key, size in enumerate(sizes) for _ in range(size)]
    return draw(stored(keys[:rows], pa.int8()))


def with_whole_groups(table, chosen):
    """Take the empty rows out of their groups, unless such groups may be dropped."""
    if chosen.get("overflow") == "drop":
        return table
    rows = zip(table["group"].to_pylist(), table["input_ids"].to_pylist(), strict=True)
    keys = [key if ids else None for key, ids in rows]
    if keys == table["group"].to_pylist():
        return table
    return table.set_column(table.column_names.index("group"), "group", pa.array(keys, pa.int8()))
