"""The contract that every strategy and option is held to, on tables of every shape."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arrowpack as ap
from tests import reference
from tests.generators import TOKENS, options, tables
from tests.helpers import shrink_blocks

thorough = settings(max_examples=4 * settings().max_examples)


@thorough
@given(tables(), options(), st.booleans())
def test_packs_equal_the_naive_packers(table, chosen, in_small_blocks):
    with pytest.MonkeyPatch.context() as patch:
        if in_small_blocks:
            shrink_blocks(patch)
        packed = ap.pack(table, carry=["note"], **chosen)
    packed.validate(full=True)
    assert packed.to_pydict() == reference.pack(table.to_pydict(), TOKENS, **chosen)


@given(tables(), options())
def test_the_schema_follows_from_the_input_schema_and_options(table, chosen):
    packed = ap.pack(table, carry=["note"], **chosen)
    nothing = ap.pack(pa.Table.from_batches([], table.schema), carry=["note"], **chosen)
    assert packed.schema.equals(nothing.schema, check_metadata=True)
    assert packed["other"].type.value_field == table["other"].type.value_field
    assert packed["note"].type.value_type == table["note"].type


@given(tables(), options())
def test_the_report_counts_what_happened(table, chosen):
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
        sequences_empty=lengths.count(0),
        sequences_truncated=sum(0 < sum(sizes) < length for length, sizes in pairs),
        sequences_split=sum(len(sizes) > 1 for sizes in kept),
        sequences_dropped=sum(length > 0 and not sizes for length, sizes in pairs),
    )
    assert report.tokens_in == report.tokens_out + report.tokens_dropped


@thorough
@given(tables(), options())
def test_unpack_gives_back_each_kept_token_in_order(table, chosen):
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
