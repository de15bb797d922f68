import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

import arrowpack as ap
from tests.helpers import CORPUS, read_packs, shared, table_of

EXPECTED = ap.pack(CORPUS, 64).to_pylist()
LINES = [json.dumps(row) for row in CORPUS.to_pylist()]


@pytest.fixture
def packed(tmp_path):
    def pack(source, seq_length=64, **options):
        ap.pack_files(source, tmp_path / "out.parquet", seq_length, overwrite=True, **options)
        return read_packs(tmp_path / "out.parquet")

    return pack


def test_files_folders_globs_and_uris(packed, corpus):
    for litter in ("_SUCCESS", ".0.parquet.crc", "1.parquet.crc", "README.md"):
        (corpus / litter).write_text("not data")
    for source in (
        corpus,
        sorted(corpus.glob("*.parquet")),
        f"{corpus}/*.parquet",
        f"{corpus.parent}/i*/**/[0-2].parquet",
        corpus.as_uri(),
        f"{corpus.as_uri()}/*",
    ):
        assert packed(source).to_pylist() == EXPECTED


def test_a_file_that_is_skipped_is_named(packed, corpus):
    (corpus / "more.csv").touch()
    with pytest.warns(ap.ArrowpackWarning, match="more.csv"):
        packed(corpus)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_ipc(packed, tmp_path, new):
    with new(str(tmp_path / "in.arrow"), CORPUS.schema) as writer:
        writer.write_table(CORPUS, 70)
    assert packed(tmp_path / "in.arrow").to_pylist() == EXPECTED


def test_a_saved_dataset_is_read_without_its_cache_files(packed, tmp_path):
    DatasetDict(train=Dataset(CORPUS)).save_to_disk(tmp_path / "in", num_shards={"train": 3})
    assert Dataset.load_from_disk(tmp_path / "in/train").map(dict).cache_files
    assert packed(tmp_path / "in/train").to_pylist() == EXPECTED
    with pytest.raises(ap.ArrowpackError, match="holds the splits train"):
        packed(tmp_path / "in")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.jsonl", "\n".join(LINES).encode()),
        ("in.jsonl", "\r\n\r\n".join(["", *LINES, " "]).encode("utf-8-sig")),
        ("in.json.gz", gzip.compress("\n".join(LINES).encode())),
    ],
    ids=["clean", "from windows", "gzip"],
)
def test_json_lines(packed, tmp_path, monkeypatch, name, data):
    monkeypatch.setattr("arrowpack.formats.json._BYTES_PER_BATCH", 5000)
    (tmp_path / name).write_bytes(data)
    (tmp_path / "empty.jsonl").touch()
    assert packed([tmp_path / "empty.jsonl", tmp_path / name]).to_pylist() == EXPECTED


@pytest.mark.parametrize("ids", ["[1.0, 2]", '["1", "2"]'])
def test_json_ids_are_integers_however_they_are_spelt(packed, tmp_path, ids):
    (tmp_path / "in.jsonl").write_text(f'{{"input_ids": {ids}}}')
    assert str(packed(tmp_path / "in.jsonl")["input_ids"].to_pylist()) == "[[1, 2]]"
    (tmp_path / "in.jsonl").write_text(f'{{"input_ids": {ids.replace("2", "2.5")}}}')
    with pytest.raises(ap.ArrowpackError, match=r"in\.jsonl: Column 'input_ids'.*2\.5"):
        packed(tmp_path / "in.jsonl")


def test_json_dates_stay_text(packed, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"input_ids": [1], "day": "2020-01-01"}')
    assert packed(tmp_path / "in.jsonl")["day"].to_pylist() == [["2020-01-01"]]


@pytest.mark.parametrize(
    "line", ['{"input_ids": "1 2"}', '{"input_ids": [1],}', '{"input_ids": [1', "# note"]
)
@pytest.mark.parametrize("row", [3, 400])
def test_a_bad_json_line_is_named(packed, tmp_path, monkeypatch, line, row):
    monkeypatch.setattr("arrowpack.formats.json._BYTES_PER_BATCH", 5000)
    (tmp_path / "in.jsonl").write_text("\n".join(["", *LINES[:row], line, *LINES[row:]]))
    with pytest.raises(ap.ArrowpackError, match=rf"in\.jsonl: row {row} can't be read"):
        packed(tmp_path / "in.jsonl")


def test_columns_may_differ_in_order_and_integer_width(packed, corpus):
    kinds = {
        "labels": pa.large_list(pa.int32()),
        "id": pa.uint8(),
        "input_ids": pa.list_(pa.uint16()),
    }
    pq.write_table(CORPUS[:200].select(list(kinds)).cast(pa.schema(kinds)), corpus / "0.parquet")
    (corpus / "2.parquet").unlink()
    (corpus / "2.jsonl").write_text("\n".join(LINES[400:]))
    assert packed(corpus).to_pylist() == EXPECTED


@pytest.mark.parametrize(
    "rows",
    [CORPUS[400:].drop_columns("id"), CORPUS[400:].set_column(0, "id", [[0.5] * 200])],
    ids=["missing", "float"],
)
def test_other_differences_name_both_files(packed, corpus, rows):
    pq.write_table(rows, corpus / "2.parquet")
    with pytest.raises(ap.ArrowpackError, match=r"(?=.*'id')(?=.*0\.parquet)(?=.*2\.parquet)"):
        packed(corpus)
    assert packed(corpus, columns=["input_ids"]).equals(ap.pack(CORPUS.select(["input_ids"]), 64))


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (["nothing"], FileNotFoundError, "no file or folder"),
        (["*.arrow"], FileNotFoundError, "no data file"),
        (["", "1.parquet"], ValueError, "twice"),
        (["../notes.txt"], ValueError, "format of .* is unknown"),
    ],
)
def test_bad_sources(packed, corpus, source, kind, message):
    (corpus.parent / "notes.txt").touch()
    with pytest.raises(kind, match=message):
        packed([corpus / name for name in source])


def test_a_file_of_no_rows(packed, tmp_path):
    pq.write_table(table_of([]), tmp_path / "in.parquet")
    assert packed(tmp_path / "in.parquet").equals(ap.pack(table_of([]), 64))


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
def test_lists_as_other_writers_store_them(packed, cli, tmp_path, name):
    path = shared(f"parquet/{name}.parquet")
    table = pq.read_table(path)
    column, *carry = [field.name for field in table.schema if type(field.type) is pa.ListType]
    options = {"carry": carry, "overflow": "split", "row_index": "row"}
    rows = ap.unpack(packed(path, 2, **options), row_index="row")
    assert rows.to_pylist() == [row for row in table.to_pylist() if row[column]]
    assert cli("verify", path, tmp_path / "out.parquet").code == 0


def test_a_footer_that_miscounts_its_rows():
    from arrowpack.jobs.corpus import Corpus
    from arrowpack.jobs.reader import Reader
    from arrowpack.storage.sources import find_files, parse_sources

    # Its only list lies inside a struct, so it can be read, but not packed.
    path = shared("parquet/repeated_no_annotation.parquet")
    [shard] = Corpus.open(find_files(parse_sources(path))).shards(100)
    assert sum(map(len, Reader(shard, None, lambda *_: None))) == 6
