"""What is read in sequence comes shuffled, unless the user chose an order."""

import json
import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import CORPUS, SMALL, contents, random_table, read_packs
from tests.storage.test_release_2 import STORED, stop

ROWS = random_table(4000, 60).drop_columns("labels")


def trend(values):
    return abs(np.corrcoef(values, np.arange(len(values)))[0, 1])


def longest_pieces(packs):
    return [max(pack["seq_lengths"]) for pack in packs]


@pytest.fixture
def source(tmp_path):
    pq.write_table(ROWS, tmp_path / "in.parquet", row_group_size=100)
    return tmp_path / "in.parquet"


def from_files(source, **options):
    ap.pack_files(source, source.with_name("out"), 64, overwrite=True, **options)
    return read_packs(source.with_name("out")).to_pylist()


def from_stream(_, **options):
    return pa.Table.from_batches(ap.pack_stream([ROWS], 64, **options)).to_pylist()


def from_iterable(_, **options):
    return list(ap.pack_dataset(Dataset(ROWS).to_iterable_dataset(), 64, **options))


@pytest.mark.parametrize("packs", [from_files, from_stream, from_iterable])
def test_the_lengths_have_no_trend_and_the_order_repeats(packs, source):
    shuffled = packs(source)
    assert trend(longest_pieces(shuffled)) < 0.1
    assert shuffled == packs(source) == packs(source, seed=0) != packs(source, seed=1)
    assert packs(source, seed=None) == ap.pack(ROWS, 64).to_pylist()


@pytest.mark.parametrize("packs", [from_files, from_stream, from_iterable])
@pytest.mark.parametrize("strategy", ["sequential", "wrapped"])
def test_a_strategy_that_keeps_the_order_is_not_shuffled(packs, source, strategy):
    expected = ap.pack(ROWS, 64, strategy, row_index="row").to_pylist()
    assert packs(source, strategy=strategy, row_index="row") == expected


def test_a_table_and_a_dataset_stay_longest_first():
    for packs in (ap.pack(ROWS, 64).to_pylist(), ap.pack_dataset(Dataset(ROWS), 64)):
        lengths = longest_pieces(packs)
        assert lengths == sorted(lengths, reverse=True)


def test_the_flags(cli, source, tmp_path):
    command = "pack", source, tmp_path / "out", "--seq-length", 64
    assert "can't be used with --no-shuffle" in cli(*command, "--no-shuffle", "--seed", 1).err
    assert cli(*command, "--no-shuffle").code == 0
    assert read_packs(tmp_path / "out").equals(ap.pack(ROWS, 64))
    assert "Pass --no-shuffle to keep that order" in cli(*command).err


def test_the_state_of_a_stream_is_refused_under_another_seed():
    def packed(**options):
        return ap.pack_dataset(Dataset(CORPUS).to_iterable_dataset(), 64, **options)

    first = packed(seed=None)
    list(islice(first, 3))
    second = packed()
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="Pass seed=None"):
        next(iter(second))


def test_an_unshuffled_job_of_release_3_is_refused_with_the_argument(tmp_path):
    stored = STORED.with_name("release-0.3")
    folder = shutil.copytree(stored / "tokens", tmp_path / "job")
    before = contents(folder)
    with pytest.raises(FileExistsError, match="Pass seed=None"):
        ap.pack_files(stored / "tokens.jsonl", folder, 16, shard_size=150)
    assert contents(folder) == before


@pytest.mark.parametrize("failed", [False, True])
def test_an_unfinished_job_of_release_3_is_refused_in_either_order(tmp_path, failed):
    stored = STORED.with_name("release-0.3")
    folder = shutil.copytree(stored / "tokens", tmp_path / "job")
    source = stored / "tokens.jsonl"
    stop(folder, source)
    manifest = json.loads((folder / "_arrowpack.json").read_text())
    (folder / "_arrowpack.json").write_text(json.dumps(manifest | {"failed": failed}))
    before = contents(folder)
    for order in ({}, {"seed": None}):
        with pytest.raises(FileExistsError, match=r"release 0\.3 began it.*overwrite=True"):
            ap.pack_files(source, folder, 16, shard_size=150, **order)
        assert contents(folder) == before


def exported_ids(folder, **options):
    """The first token of each pack of an export."""
    destination = folder.with_name("export.parquet")
    destination.unlink(missing_ok=True)
    ap.export(folder, destination, "bridge", **options)
    return [ids[0] for ids in pq.read_table(destination)["input_ids"].to_pylist()]


def stored_ids(folder):
    return [ids[0] for ids in read_packs(folder)["input_ids"].to_pylist()]


@pytest.mark.filterwarnings("ignore:Planning a window")
@pytest.mark.parametrize("run", [1 << 21, 10_000])
def test_the_readers_of_a_job_mix_its_sources(tmp_path, monkeypatch, run):
    monkeypatch.setattr("arrowpack.jobs.export._TOKENS_PER_RUN", run)
    sources = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for path, rows in zip(sources, (ROWS[:2000], ROWS[2000:]), strict=True):
        pq.write_table(rows, path, row_group_size=50)
    out = tmp_path / "out"
    ap.pack_files(sources, out, 64, **SMALL)
    assert trend(stored_ids(out)) > 0.9
    assert exported_ids(out, seed=None) == stored_ids(out)
    for ids in (exported_ids(out), [pack["input_ids"][0] for pack in ap.PackedDataset(out)]):
        assert sorted(ids) == sorted(stored_ids(out))
        assert trend(ids) < 0.25
    assert exported_ids(out) == exported_ids(out) != exported_ids(out, seed=1)


def test_an_export_keeps_an_order_that_was_chosen(source, tmp_path):
    ap.pack_files(source, tmp_path / "out", 64, seed=None)
    assert exported_ids(tmp_path / "out") == stored_ids(tmp_path / "out")


def test_an_export_shuffles_the_default_order_of_an_earlier_release(tmp_path):
    folder = shutil.copytree(STORED / "loading" / "code", tmp_path / "code")
    places = {first: place for place, first in enumerate(stored_ids(folder))}
    assert trend([places[first] for first in exported_ids(folder)]) < 0.2


@pytest.mark.filterwarnings("ignore:Planning a window")
def test_an_error_in_a_shuffled_export_names_the_stored_row(tmp_path):
    ids = [[-1] if row == 333 else [row] * 64 for row in range(600)]
    pq.write_table(pa.table({"input_ids": ids}), tmp_path / "in.parquet", row_group_size=20)
    ap.pack_files(tmp_path / "in.parquet", tmp_path / "out", 64, **SMALL)
    [(part, row)] = [
        (part.name, stored_ids(part).index(-1))
        for part in (tmp_path / "out").glob("part-*")
        if -1 in stored_ids(part)
    ]
    with pytest.raises(ValueError, match=rf"{part}: .* in row {row},"):
        exported_ids(tmp_path / "out")
