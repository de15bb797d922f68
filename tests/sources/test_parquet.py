import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import CORPUS, shared

EXPECTED = ap.pack(CORPUS, 64).to_pylist()


@pytest.mark.parametrize(
    "name",
    [
        "datapage_v2.snappy",
        "list_columns",
        "map_no_value",
        "nested_lists.snappy",
        "nonnullable.impala",
        "null_list",
        "nullable.impala",
        "old_list_structure",
        "repeated_primitive_no_list",
    ],
)
def test_lists_as_other_writers_store_them(pack_source, cli, tmp_path, name):
    path = shared(f"parquet/{name}.parquet")
    table = pq.read_table(path)
    column, *carry = [field.name for field in table.schema if type(field.type) is pa.ListType]
    options = {"column": column, "carry": carry, "overflow": "split", "row_index": "row"}
    rows = ap.unpack(pack_source(path, 2, **options), row_index="row")
    assert rows.to_pylist() == [row for row in table.to_pylist() if row[column]]
    assert cli("verify", path, tmp_path / "out.parquet").code == 0


def test_a_footer_that_miscounts_its_rows():
    from arrowpack.jobs.reading.corpus import Corpus
    from arrowpack.jobs.reading.shard_reader import ShardReader
    from arrowpack.sources.listing import find_files, parse_sources

    # Its only list lies inside a struct, so it can be read, but not packed.
    path = shared("parquet/repeated_no_annotation.parquet")
    [shard] = Corpus.open(find_files(parse_sources(path))).shards(100)
    assert sum(map(len, ShardReader(shard, None, lambda *_: None))) == 6


def test_lists_of_int64_get_a_dictionary_only_if_they_repeat(tmp_path):
    numbers = [list(range(start, start + 10)) for start in range(0, 1000, 10)]
    rows = pa.table({"kinds": [[7, None] * 5] * 100, "input_ids": numbers})
    pq.write_table(rows, tmp_path / "in.parquet")
    ap.pack_files(tmp_path / "in.parquet", tmp_path / "out.parquet", 20)
    group = pq.read_metadata(tmp_path / "out.parquet").row_group(0)
    assert group.column(0).has_dictionary_page
    assert "DELTA_BINARY_PACKED" in group.column(1).encodings
    assert pq.read_table(tmp_path / "out.parquet").equals(ap.pack(rows, 20, seed=0))
