from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import need
from tests.remedies.advice import A, B, message_of, pieces, write

TABLE = pa.table({"input_ids": A + B})
QUERY = "select input_ids from 'in.parquet'"


def streamed(batches):
    return pa.Table.from_batches(ap.pack_stream(batches, 4))


@pytest.fixture(autouse=True)
def _source():
    write("in.parquet", A + B)


STREAMS = {
    "a DuckDB relation": lambda: need("duckdb").connect().sql(QUERY),
    "a Polars frame": lambda: need("polars").from_arrow(TABLE),
    "Polars frames": lambda: need("polars").from_arrow(TABLE).iter_slices(3),
    "a pandas frame with an index": lambda: TABLE.to_pandas().iloc[[3, 0, 2, 1]],
    "a reader": TABLE.to_reader,
    "a record batch": lambda: TABLE.to_batches()[0],
}


@pytest.mark.parametrize("name", STREAMS)
def test_whatever_has_the_stream_protocol_is_packed(name):
    packs = streamed(STREAMS[name]())
    assert packs.column_names == ["input_ids", "seq_lengths", "position_ids"]
    assert pieces(packs) == A + B


def test_a_relation_is_read_only_as_far_as_needed():
    endless = need("duckdb").connect().sql("select [1, 2] as input_ids from range(1000000000000)")
    first = next(ap.pack_stream(endless, 4, window=100))
    assert first["input_ids"][0].as_py() == [1, 2, 1, 2]


def test_the_error_of_a_readers_source_keeps_its_type():
    def batches():
        yield from TABLE.to_batches()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        streamed(pa.RecordBatchReader.from_batches(TABLE.schema, batches()))


HAVE_BATCHES = {
    "a pyarrow dataset": lambda: pa.dataset.dataset("in.parquet"),
    "a Parquet file": lambda: pq.ParquetFile(pa.BufferReader(Path("in.parquet").read_bytes())),
    "a lazy Polars frame": lambda: need("polars").scan_parquet("in.parquet"),
    "a DuckDB connection": lambda: need("duckdb").connect().execute(QUERY),
}


@pytest.mark.filterwarnings("ignore:Arrow output on a DB-API result makes an extra copy")
@pytest.mark.parametrize("name", HAVE_BATCHES)
def test_the_method_that_gives_batches_is_named(name):
    given = HAVE_BATCHES[name]()
    message = message_of("Pass the result of its ", streamed, given)
    method = str(message).split()[-1].removesuffix("().")
    assert pieces(streamed(getattr(given, method)())) == A + B


def packed_files(source):
    ap.pack_files(source, "out", 4)
    return "out"


def cast_to_one(batches):
    return streamed(batch.cast(batches[0].schema) for batch in batches)


NARROW = pa.table({"input_ids": pa.array(B, pa.list_(pa.int8()))})


@pytest.mark.parametrize(
    ("given", "says", "remedy"),
    [
        ("in.parquet", "use arrowpack.pack_files", packed_files),
        (Path("in.parquet"), "use arrowpack.pack_files", packed_files),
        (TABLE.to_pydict(), "with pyarrow.table", lambda given: streamed(pa.table(given))),
        (TABLE.to_pylist(), "from_pylist", lambda given: streamed(pa.Table.from_pylist(given))),
        (
            datasets.Dataset(TABLE),
            "Use arrowpack.pack_dataset",
            lambda given: ap.pack_dataset(given, 4).with_format("arrow")[:],
        ),
        (
            TABLE["input_ids"],
            "pyarrow.table({'input_ids': column})",
            lambda given: streamed(pa.table({"input_ids": given})),
        ),
        ([TABLE[:2], NARROW], "Cast all batches to one schema", cast_to_one),
    ],
)
def test_other_input_is_sent_the_right_way(given, says, remedy):
    message_of(says, streamed, given)
    assert pieces(remedy(given)) == A + B


@pytest.mark.parametrize("given", [None, 7, b"abc", streamed])
def test_what_holds_no_batches_is_refused_at_the_call(given):
    message_of(f"not {type(given).__name__}.", ap.pack_stream, given, 4)
