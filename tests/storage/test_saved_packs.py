"""Packs that were saved from `pack` or `pack_dataset`, by writers that keep or drop metadata."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.storage.footer import footer_bytes
from arrowpack.storage.pack_reader import PackReader
from tests.helpers import CORPUS, lists, need, table_of
from tests.remedies.advice import message_of, succeeds, write

LENGTHS = np.array(CORPUS["input_ids"].combine_chunks().value_lengths())
MASK = lists(LENGTHS, np.concatenate([np.arange(size) >= size // 2 for size in LENGTHS]))
ROWS = CORPUS.drop_columns("labels").append_column(
    "completion_mask", MASK.cast(pa.list_(pa.int8()))
)
REPEATING = ROWS.set_column(
    1, "input_ids", lists(LENGTHS, np.concatenate([*map(np.arange, LENGTHS)]))
)
WITH_TARGETS = ROWS.select(["id", "input_ids"]).append_column("labels", ROWS["input_ids"][::-1])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("saved").mkdir()


def by_pyarrow(packs):
    pq.write_table(packs, "saved/0.parquet")


def by_polars(packs):
    need("polars").from_arrow(packs).write_parquet("saved/0.parquet", row_group_size=50)


def by_datasets(packs):
    need("datasets").Dataset(packs).to_parquet("saved/0.parquet", batch_size=50)


def as_spark_does(packs):
    """Several files without any metadata of Arrow, of which one has no rows."""
    for number, rows in enumerate([packs[:0], packs[:30], packs[30:]]):
        pq.write_table(rows, f"saved/part-{number:05}-c000.snappy.parquet", store_schema=False)
    write("saved/_SUCCESS", "")


def as_lists(packs):
    return [{name: values.tolist() for name, values in pack.items()} for pack in packs]


def mix_of(source, packs):
    return ap.Mix({"a": source}, [(packs, {"a": 1})])


WRITERS = pytest.mark.parametrize("save", [by_pyarrow, by_polars, by_datasets, as_spark_does])


@WRITERS
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {"position_start": 2}),
        (ROWS, {"pad": True, "pad_values": {"input_ids": 0}}),
        (REPEATING, {"share_prefixes": True}),
        (WITH_TARGETS, {"budgets": {"labels": 48}}),
    ],
)
def test_saved_packs_are_read_as_they_are_and_beside_those_of_a_job(cli, save, rows, options):
    packs = ap.pack(rows[:400], 64, **options)
    save(packs)
    expected = packs.to_pylist()
    assert as_lists(ap.PackedDataset("saved", seed=None)) == expected
    assert sorted(as_lists(mix_of("saved", len(packs))), key=str) == sorted(expected, key=str)
    succeeds(cli, "unpack", "saved", "rows.parquet")
    assert pq.read_table("rows.parquet").to_pylist() == ap.unpack(packs).to_pylist()
    reports = [
        json.loads(job)["report"] for job in cli("inspect", "saved", "--json").out.splitlines()
    ]
    assert sum(report["tokens_out"] for report in reports) == LENGTHS[:400].sum()
    assert "Saved packs" in succeeds(cli, "inspect", "saved")

    pq.write_table(rows[400:], "in.parquet")
    ap.pack_files("in.parquet", "saved/job", 64, **options)
    assert sorted(row for pack in ap.PackedDataset("saved") for row in pack["id"]) == [*range(600)]


@WRITERS
def test_an_export_keeps_the_loss_mask(save):
    save(ap.pack(ROWS, 64))
    pq.write_table(ROWS, "in.parquet")
    ap.pack_files("in.parquet", "job", 64, seed=None)
    for name in ("saved", "job"):
        ap.export(name, f"{name}.parquet", "bridge", seed=None)
    assert pq.read_table("saved.parquet").equals(pq.read_table("job.parquet"))
    message_of("loss mask that excludes tokens", ap.export, "saved", "out", "megatron", eod=0)


def test_a_file_whose_pieces_are_all_one_token_long(cli):
    packs = ap.pack(table_of([3] * 60 + [1] * 60), 6)
    as_spark_does(packs)
    assert as_lists(ap.PackedDataset("saved", seed=None)) == packs.to_pylist()
    succeeds(cli, "unpack", "saved", "rows.parquet")
    assert pq.read_table("rows.parquet").equals(ap.unpack(packs))


def test_a_dataset_that_pack_dataset_made():
    packed = ap.pack_dataset(need("datasets").Dataset(ROWS), 64)
    packed.to_parquet("packs.parquet")
    assert as_lists(ap.PackedDataset("packs.parquet", seed=None)) == packed.to_list()


def test_packs_of_a_job_that_were_filtered_and_saved_again():
    pq.write_table(ROWS, "in.parquet")
    ap.pack_files("in.parquet", "job.parquet", 64)
    by_pyarrow(kept := pq.read_table("job.parquet")[::2])
    assert as_lists(ap.PackedDataset("saved", seed=None)) == kept.to_pylist()


def test_positions_that_the_user_changed_are_kept():
    packs = ap.pack(ROWS, 64)
    packs = packs.drop_columns("position_ids").append_column("position_ids", packs["input_ids"])
    by_pyarrow(packs)
    assert as_lists(ap.PackedDataset("saved", seed=None)) == packs.to_pylist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("seq_length", {"seq_length": 48}),
        ("seq_length", {"seq_length": 128}),
        ("position_start", {"seq_length": 64, "position_start": 2}),
        ("padding", {"seq_length": 64, "align": 4, "pad_values": {"input_ids": 0}}),
    ],
)
def test_options_are_found_without_metadata(name, options):
    as_spark_does(ap.pack(ROWS, 64))
    pq.write_table(ap.pack(ROWS, **options), "other.parquet", store_schema=False)
    pq.write_table(ROWS, "in.parquet")
    ap.pack_files("in.parquet", "job", **options)
    message_of(f"differ in {name}", ap.PackedDataset, ["saved", "job"])
    if options != {"seq_length": 48}:  # packs that aren't full may be that short
        message_of(f"differ in {name}", ap.PackedDataset, ["saved", "other.parquet"])


def test_a_row_whose_tokens_do_not_match_its_boundaries_is_an_error():
    packs = ap.pack(ROWS, 64).to_pydict()
    packs["input_ids"][150].pop()
    pq.write_table(pa.table(packs), "saved/0.parquet", row_group_size=70)
    for dataset in (ap.PackedDataset("saved"), mix_of("saved", len(packs["id"]))):
        assert "0.parquet" in str(message_of("row 150", list, dataset))


def test_a_state_of_other_saved_packs_is_refused():
    packs = ap.pack(ROWS, 64)
    by_pyarrow(packs)
    state = ap.PackedDataset("saved").state_dict()
    ap.PackedDataset(Path("saved").rename("moved")).load_state_dict(state)
    pq.write_table(packs[::-1], "moved/0.parquet")
    message_of("other packs", ap.PackedDataset("moved").load_state_dict, state)


def test_a_damaged_file_of_a_job_is_not_taken_for_saved_packs(cli):
    pq.write_table(ROWS, "in.parquet")
    ap.pack_files("in.parquet", path := Path("saved/job.parquet"), 64)
    whole = path.read_bytes()
    with path.open("rb") as file:
        footer = footer_bytes(file)
    hit = [b"arrowpack.job", b"arrowpack.report", b'"tokens_dropped"', b'"strategy"', b"PAR1"]
    versions = [whole[:-20], whole[: random.Random(0).randrange(len(whole))], b""]
    versions += [whole.replace(footer, footer.replace(text, b"x" + text[1:])) for text in hit]
    for damaged in versions:
        path.write_bytes(damaged)
        for source in (path, "saved"):
            message_of("is damaged", ap.PackedDataset, source)
            assert "is damaged" in cli("unpack", source, "rows").err


@pytest.mark.parametrize(
    ("marker", "says"), [("_delta_log/0.json", "Delta table"), ("_temporary/0", "isn't finished")]
)
def test_a_folder_whose_files_are_not_its_rows_is_refused(marker, says):
    as_spark_does(ap.pack(ROWS, 64))
    write(f"saved/{marker}", "{}")
    message_of(says, ap.PackedDataset, "saved")


def test_a_mix_decodes_a_large_row_group_once_or_warns(monkeypatch):
    monkeypatch.setattr("arrowpack.loading.mix.mix_reader._MAX_SLAB_TOKENS", 1000)
    monkeypatch.setattr("arrowpack.loading.mix.mix_reader._SLAB_TOKENS", 500)
    packs = ap.pack(ROWS, 64)
    as_spark_does(packs)
    reads = []
    read = PackReader.row_group
    monkeypatch.setattr(PackReader, "row_group", lambda *args: reads.append(1) or read(*args))
    expected = sorted(packs.to_pylist(), key=str)
    assert sorted(as_lists(mix_of("saved", len(packs))), key=str) == expected
    assert len(reads) == 2

    monkeypatch.setattr("arrowpack.loading.mix.mix_reader._HELD_TOKENS", 2000)
    message_of("with 7 rows in a row group", mix_of, "saved", len(packs))
    pq.write_table(packs, "small.parquet", row_group_size=7)
    assert sorted(as_lists(mix_of("small.parquet", len(packs))), key=str) == expected
