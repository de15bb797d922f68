import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import CORPUS, contents, need, read_packs

EXPECTED = ap.pack(CORPUS, 64).to_pylist()


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_ipc(pack_source, tmp_path, new):
    with new(str(tmp_path / "in.arrow"), CORPUS.schema) as writer:
        writer.write_table(CORPUS, 70)
    assert pack_source(tmp_path / "in.arrow").to_pylist() == EXPECTED


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("form", ["plain", "dictionary", "compressed"])
def test_a_large_file_is_split_where_its_batches_can_be_read_alone(cli, tmp_path, new, form):
    table = CORPUS.append_column("tag", pa.array(["a", "b"] * 300).dictionary_encode())
    table = table if form == "dictionary" else CORPUS
    options = pa.ipc.IpcWriteOptions(compression="zstd" if form == "compressed" else None)
    with new(str(tmp_path / "in.arrow"), table.schema, options=options) as writer:
        writer.write_table(table, 20)
    ap.pack_files(tmp_path / "in.arrow", tmp_path / "out", 64, shard_size=3000, row_index="row")
    is_split = form == "plain" or (form, new) == ("dictionary", pa.ipc.new_file)
    assert (len(contents(tmp_path / "out")) > 4) == is_split
    assert ap.unpack(read_packs(tmp_path / "out"), row_index="row").to_pylist() == table.to_pylist()
    assert cli("verify", tmp_path / "in.arrow", tmp_path / "out").code == 0


def test_categorical_columns_of_polars(pack_source, cli, tmp_path):
    polars = need("polars")
    rows = {
        "input_ids": [[1, 2], [3]],
        "tag": ["a", "b"],
        "tags": [["c"], ["d", "c"]],
        "note": ["x", "y"],
    }
    types = {"tag": polars.Categorical, "tags": polars.List(polars.Categorical)}
    polars.DataFrame(rows, schema_overrides=types).write_ipc(tmp_path / "in.arrow")
    assert ap.unpack(pack_source(tmp_path / "in.arrow", carry=["tags"])).to_pydict() == rows
    assert cli("verify", tmp_path / "in.arrow", tmp_path / "out.parquet").code == 0
