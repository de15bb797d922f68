import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, List, Value

import arrowpack as ap
from tests.helpers import ROOT, python, random_table, table_of

TABLE = random_table(2500, 30)


@pytest.fixture
def on_disk(tmp_path):
    Dataset(TABLE).save_to_disk(tmp_path / "rows", num_shards=2)
    return Dataset.load_from_disk(tmp_path / "rows")


@pytest.fixture(params=["in memory", "on disk"])
def dataset(request):
    return Dataset(TABLE) if request.param == "in memory" else request.getfixturevalue("on_disk")


def stamps(packed):
    return [(file, Path(file["filename"]).stat().st_ino) for file in packed.cache_files]


@pytest.mark.slow
@pytest.mark.parametrize(
    "view",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle(seed=1),
        lambda rows: rows.select(range(700, 1900)),
        lambda rows: rows.select([5, 5, 2400, 0]),
        lambda rows: rows.filter(lambda number: number % 3 == 0, input_columns="id"),
        lambda rows: rows.filter(lambda number: False, input_columns="id"),
    ],
    ids=["plain", "shuffle", "slice", "select", "filter", "nothing"],
)
def test_a_dataset_is_planned_as_a_whole(dataset, view, small_blocks):
    rows = view(dataset)
    packed = ap.pack_dataset(rows, 64, row_index="row")
    seen = TABLE.take(np.array(rows.with_format("arrow")[:]["id"], np.int64))
    assert packed.data.table.equals(ap.pack(seen, 64, row_index="row"))
    assert bool(packed.cache_files) == bool(rows.cache_files)


def test_a_bad_row_that_was_filtered_out_does_no_harm():
    rows = Dataset.from_dict({"input_ids": [[1], [2], [3]], "labels": [[1], [], [3]]})
    assert ap.pack_dataset(rows.select([2, 0]), 4)[0]["labels"] == [3, 1]


def test_writing_holds_only_a_few_blocks_in_memory(tmp_path, monkeypatch, threads):
    threads(2)
    monkeypatch.setattr("arrowpack.core.columns.copying.blocks.BLOCK_BYTES", 1 << 16)
    table = random_table(5000, 200)
    Dataset(table).save_to_disk(tmp_path)
    rows = Dataset.load_from_disk(tmp_path).shuffle(seed=0)
    allocate, before, held = pa.allocate_buffer, pa.total_allocated_bytes(), []

    def watched(size):
        held.append(pa.total_allocated_bytes() + size - before)
        return allocate(size)

    monkeypatch.setattr(pa, "allocate_buffer", watched)
    ap.pack_dataset(rows, 256)
    assert 0 < max(held) < table.nbytes / 8


@pytest.mark.parametrize("num_proc", [None, 2])
def test_batch_size_plans_each_batch_alone(dataset, num_proc):
    packed = ap.pack_dataset(dataset, 64, map_kwargs={"batch_size": 300, "num_proc": num_proc})
    batches = [ap.pack(TABLE.slice(first, 300), 64) for first in range(0, len(TABLE), 300)]
    assert packed.data.table.equals(pa.concat_tables(batches))


def test_errors_number_rows_as_the_dataset_does():
    with pytest.raises(ap.ArrowpackError, match="row 3 has 9 tokens"):
        ap.pack_dataset(
            Dataset(table_of([1, 1, 1, 9])), 4, map_kwargs={"batch_size": 2}, overflow="error"
        )


def test_the_format_is_kept(dataset):
    packed = ap.pack_dataset(dataset.with_format("numpy", ["input_ids"], dtype=np.float32), 64)
    assert list(packed[0]) == ["input_ids", "seq_lengths", "position_ids"]
    assert packed[0]["input_ids"].dtype == np.float32
    assert ap.pack_dataset(dataset, 64).format["type"] is None


def test_feature_types_are_kept(dataset):
    kind = ClassLabel(num_classes=len(TABLE))
    assert ap.pack_dataset(dataset.cast_column("id", kind), 64).features["id"] == List(kind)


def test_map_kwargs(on_disk, tmp_path):
    def packed(**how):
        return ap.pack_dataset(on_disk, 64, map_kwargs=how, position_ids=False)

    assert packed(remove_columns="id").column_names == ["input_ids", "labels", "seq_lengths"]
    assert packed(keep_in_memory=True).cache_files == []
    named = str(tmp_path / "new" / "packed.arrow")
    assert packed(cache_file_name=named).cache_files == [{"filename": named}]
    features = datasets.Features({**packed().features, "labels": List(Value("int32"))})
    assert packed(features=features).features == features
    with pytest.raises(ap.ArrowpackError, match="can't hold 'drop_last_batch'"):
        packed(drop_last_batch=True)


def test_a_second_run_is_a_cache_hit(on_disk, monkeypatch, caplog):
    monkeypatch.setattr(datasets.logging.get_logger(), "propagate", True)
    first = stamps(ap.pack_dataset(on_disk, 64))
    assert stamps(ap.pack_dataset(on_disk, 64, map_kwargs={"num_proc": 2})) == first
    assert not caplog.records
    assert stamps(ap.pack_dataset(on_disk, 64, keep_last=1)) != first
    assert stamps(ap.pack_dataset(on_disk.shuffle(seed=0), 64)) != first
    again = stamps(ap.pack_dataset(on_disk, 64, map_kwargs={"load_from_cache_file": False}))
    assert again != first
    monkeypatch.setattr(ap, "__version__", "99")
    assert ap.pack_dataset(on_disk, 64).cache_files != [file for file, _ in first]


def test_a_named_cache_file_is_not_served_for_other_options(on_disk, tmp_path):
    how = {"cache_file_name": str(tmp_path / "packed.arrow")}
    first = stamps(ap.pack_dataset(on_disk, 64, map_kwargs=how))
    assert stamps(ap.pack_dataset(on_disk, 64, map_kwargs=how)) == first
    assert ap.pack_dataset(on_disk, 99, map_kwargs=how)[:] == ap.pack_dataset(on_disk, 99)[:]


def test_a_cache_hit_still_tells_of_lost_tokens(on_disk):
    reports = []
    for _ in range(2):
        with pytest.warns(ap.ArrowpackWarning, match="dropped"):
            ap.pack_dataset(on_disk, 16, on_report=reports.append)
    assert reports[0] == reports[1]


def test_a_failed_write_leaves_no_file(on_disk, tmp_path, monkeypatch):
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(pa, "allocate_buffer", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ap.pack_dataset(on_disk, 64)
    assert set(tmp_path.rglob("*")) == before


def test_long_work_shows_a_progress_bar(dataset, monkeypatch, capsys):
    monkeypatch.setattr("arrowpack.hf.dataset._PROGRESS_DELAY_SECONDS", 0)
    ap.pack_dataset(dataset, 64, map_kwargs={"desc": "Stowing"})
    assert "Stowing: 100%" in capsys.readouterr().err


def test_each_split_is_packed_in_its_own_format():
    splits = DatasetDict(train=Dataset(TABLE).with_format("numpy"), test=Dataset(table_of([1, 2])))
    packed = ap.pack_dataset(splits, 64)
    assert isinstance(packed, DatasetDict)
    assert [split.format["type"] for split in packed.values()] == ["numpy", None]
    assert packed["test"][0]["seq_lengths"] == [2, 1]


@pytest.mark.slow
def test_two_processes_on_a_cold_cache_from_a_read_only_install(tmp_path):
    # Root may write anywhere, so files stand where numba would make its cache folders.
    package = tmp_path / "arrowpack"
    shutil.copytree(ROOT / "arrowpack", package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in package.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    blocked = str(package / "__pycache__")
    script = """
import arrowpack as ap, datasets
rows = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3], [4], [5, 6]]})
mapped = rows.map(ap.pack, batched=True, num_proc=2, fn_kwargs={"seq_length": 3})
whole = ap.pack_dataset(rows, 3, map_kwargs={"num_proc": 2})
print(ap.__file__, mapped[:]["input_ids"], whole[:]["input_ids"])
"""
    env = {"XDG_CACHE_HOME": blocked, "NUMBA_CACHE_DIR": blocked, "HF_HOME": str(tmp_path / "hf")}
    result = python("-c", script, env=env, cwd=tmp_path)
    packs = "[[1, 2, 3], [5, 6, 4]]"
    assert result.stdout == f"{package / '__init__.py'} {packs} {packs}\n", result.stderr
