"""The contract that every strategy and option is held to, on tables of every shape."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arrowpack as ap
from tests import reference
from tests.generators import TOKENS, options, tables, with_whole_groups
from tests.helpers import shrink_blocks

thorough = settings(max_examples=4 * settings().max_examples)


@thorough
@given(tables(), options(), st.booleans())
def test_packs_equal_the_naive_packers(table, chosen, in_small_blocks):
    table = with_whole_groups(table, chosen)
    with pytest.MonkeyPatch.context() as patch:
        if in_small_blocks:
            shrink_blocks(patch)
        packed = ap.pack(table, carry=["note"], **chosen)
    packed.validate(full=True)
    columns, o = table.to_pydict(), reference.settle(chosen)
    items = reference.cut(columns, o)
    packs = reference.plan(items, o)
    if o.strategy == "tight" or o.seed is not None:
        # Any valid choice of packs will do, if there aren't more of them.
        found = packs_in(packed, items)
        assert len(found) <= len(packs)
        assert all(o.size(pack) <= o.room for pack in found)
        assert all(len(pack) <= (o.max_sequences or o.room) for pack in found)
        packs = found
    pad_values = {"input_ids": -1, "other": default_pad(table["other"].type.value_type)}
    assert packed.to_pydict() == reference.render(packs, columns, pad_values, o)


def packs_in(packed, items):
    """The pieces of each pack, found by their tokens. Each item must be there once, unbroken."""
    unused = {100 * item[0][0] + item[0][1][0]: item for item in items}
    packs = []
    for tokens in packed["input_ids"].to_pylist():
        packs.append([])
        left = [token for token in tokens if token != -1]
        while left:
            item = unused.pop(left[0])
            packs[-1] += item
            left = left[sum(len(places) for _, places in item) :]
    assert not unused
    return packs


def default_pad(kind):
    if pa.types.is_fixed_size_list(kind):
        return [0] * kind.list_size
    return 0 if pa.types.is_integer(kind) or kind in (pa.float32(), pa.bool_()) else None


@given(tables(), options())
def test_a_seed_changes_no_count_and_always_gives_the_same(table, chosen):
    table = with_whole_groups(table, chosen)
    chosen = {**chosen, "carry": ["note"], "row_index": None}
    plain, once, again = (ap.pack(table, **{**chosen, "seed": seed}) for seed in (None, 5, 5))
    assert once.to_pylist() == again.to_pylist()
    assert len(once) == len(plain)


@given(tables(), options())
def test_the_schema_follows_from_the_input_schema_and_options(table, chosen):
    table = with_whole_groups(table, chosen)
    packed = ap.pack(table, carry=["note"], **chosen)
    nothing = ap.pack(pa.Table.from_batches([], table.schema), carry=["note"], **chosen)
    assert packed.schema.equals(nothing.schema, check_metadata=True)
    assert packed["other"].type.value_field == table["other"].type.value_field
    assert packed["note"].type.value_type == table["note"].type


@given(tables(), options())
def test_the_report_counts_what_happened(table, chosen):
    table = with_whole_groups(table, chosen)
    reports = []
    packed = ap.pack(table, carry=["note"], on_report=reports.append, **chosen).to_pydict()
    lengths = [len(row or []) for row in table["input_ids"].to_pylist()]
    kept = [[] for _ in lengths]
    for ids, sizes in zip(packed["id"], packed["seq_lengths"], strict=True):
        for row, size in zip(ids, sizes, strict=True):
            kept[row].append(size)
    pairs = list(zip(lengths, kept, strict=True))

    [report] = reports
    assert report == ap.Report(
        seq_length=chosen["seq_length"],
        sequences=len(table),
        packs=len(packed["id"]),
        tokens_in=sum(lengths),
        tokens_out=sum(map(sum, kept)),
        lower_bound=min(report.lower_bound, report.packs),
        sequences_empty=lengths.count(0),
        sequences_truncated=sum(0 < sum(sizes) < length for length, sizes in pairs),
        sequences_split=sum(len(sizes) > 1 for sizes in kept),
        sequences_dropped=sum(length > 0 and not sizes for length, sizes in pairs),
    )
    present = {token for pack in packed["input_ids"] for token in pack}
    given_tokens = [token for row in table["input_ids"].to_pylist() for token in row or []]
    assert report.tokens_dropped == sum(token not in present for token in given_tokens)


@thorough
@given(tables(), options())
def test_unpack_gives_back_each_kept_token_in_order(table, chosen):
    table = with_whole_groups(table, chosen)
    packed = ap.pack(table, carry=["note"], **{**chosen, "row_index": "row"})
    rows = ap.unpack(packed, row_index="row")
    rows.validate(full=True)

    splits = chosen.get("overflow", "split") == "split"
    kept = sorted({token for pack in packed["input_ids"].to_pylist() for token in pack})
    expected = []
    for row in table.to_pylist():
        places = [at for at, token in enumerate(row["input_ids"] or []) if splits or token in kept]
        if places:
            expected.append({**row, **{name: [row[name][at] for at in places] for name in TOKENS}})
    assert rows.to_pylist() == expected
