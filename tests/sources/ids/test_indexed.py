import json
import os
import shutil

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import ROOT, SMALL, need, python, read_packs
from tests.remedies.advice import message_of, paths_in, pieces, write
from tests.sources.ids.documents import DOCUMENTS, MARKER, rows_of
from tests.sources.ids.writers import READERS

ROWS = {"input_ids": DOCUMENTS}


def written_by(library, factory):
    need("torch")
    if not READERS.exists() and not os.environ.get("ARROWPACK_ALL_TESTS"):
        pytest.skip("the writers come with ./scripts/test --all")
    folder = factory.mktemp(library)
    (folder / "documents.json").write_text(json.dumps(DOCUMENTS))
    result = python(ROOT / "tests" / "sources" / "ids" / "writers.py", library, folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    return written_by("megatron", tmp_path_factory)


@pytest.fixture(scope="module")
def datatrove(tmp_path_factory):
    return written_by("datatrove", tmp_path_factory)


@pytest.fixture
def exported(tmp_path):
    """A folder with arrowpack's own export of the documents."""
    source = write(tmp_path / "rows.parquet", DOCUMENTS)
    ap.pack_files(source, tmp_path / "packed", 8192, "sequential")
    (tmp_path / "in").mkdir()
    ap.export(tmp_path / "packed", tmp_path / "in" / "web", "megatron", eod=MARKER, seed=None)
    return tmp_path / "in"


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr("arrowpack.sources.ids.indexed.IDS_PER_BATCH", 100)
    monkeypatch.setattr("arrowpack.sources.ids.indexed._DOCUMENTS_PER_READ", 7)


@pytest.mark.slow
def test_files_that_megatron_wrote(megatron, tmp_path):
    for name in "whole", "sentences", "items":
        assert rows_of(megatron / f"{name}.bin", tmp_path / "out") == ROWS
    message_of("is multimodal", rows_of, megatron / "multimodal.bin", tmp_path / "out")


@pytest.mark.slow
def test_files_that_datatrove_wrote(datatrove, tmp_path):
    out = tmp_path / "out"
    assert len(list((datatrove / "merged").glob("*.ds"))) > 1
    for name in "narrow", "wide", "merged":
        assert rows_of(datatrove / name, out) == ROWS
    masks = [[token % 2 for token in ids] for ids in DOCUMENTS]
    assert rows_of(datatrove / "loss", out, window="all") == {**ROWS, "loss_mask": masks}
    assert rows_of(datatrove / "loss", out, columns=["input_ids"]) == ROWS
    assert rows_of(datatrove / "flat", out, eos=MARKER, dtype="uint16") == ROWS


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["wide/0.ds", "narrow/0.ds", "narrow/0.ds.index", "loss/0.ds.loss"]
)
def test_a_file_of_datatrove_that_lost_its_second_half(datatrove, tmp_path, name):
    path = shutil.copytree(datatrove, tmp_path / "in") / name
    os.truncate(path, path.stat().st_size // 2)
    message_of("is damaged", rows_of, path.parent, tmp_path / "out")


@pytest.mark.parametrize("name", ["", "web", "web.bin", "*.bin", "web*"])
def test_the_ways_to_name_our_own_export(exported, tmp_path, name):
    assert rows_of(exported / name, tmp_path / "out") == ROWS
    assert len(list((tmp_path / "out").glob("part-*"))) > 2


def test_a_changed_index_is_a_changed_input(exported, tmp_path):
    ap.pack_files(exported, tmp_path / "out", 8192, **SMALL)
    assert pieces(tmp_path / "out") == sorted(DOCUMENTS)
    assert read_packs(tmp_path / "out")["input_ids"].type.value_type == "int32"
    os.utime(exported / "web.idx", ns=(0, 0))
    message_of("has changed", ap.pack_files, exported, tmp_path / "out", 8192, **SMALL)


@pytest.mark.parametrize("name", ["web.bin", "web.idx"])
@pytest.mark.parametrize("change", [-8, 8, -4000])
def test_a_file_of_the_wrong_size(exported, tmp_path, name, change):
    os.truncate(exported / name, (exported / name).stat().st_size + change)
    message_of("is damaged", rows_of, exported, tmp_path / "out")


@pytest.mark.parametrize("value", [-2, 3, 1 << 30])
@pytest.mark.parametrize("entry", [0, 50, -1])
@pytest.mark.parametrize(("dtype", "before"), [("<i4", 0), ("<i8", 4), ("<i8", 12)])
def test_a_wrong_entry_of_the_index(exported, tmp_path, dtype, before, entry, value):
    count = len(DOCUMENTS)
    array = np.memmap(exported / "web.idx", dtype, offset=34 + before * count, shape=count)
    array[entry] = value
    array.flush()
    message_of("is damaged", rows_of, exported, tmp_path / "out")


def test_options_that_contradict_the_index(exported, tmp_path):
    message_of("the source has none", rows_of, exported, tmp_path / "out", eos=MARKER)
    message_of("holds uint16", rows_of, exported, tmp_path / "out", dtype="int32")


def test_half_of_a_pair_is_not_passed_over(exported, tmp_path):
    shutil.copy(exported / "web.idx", exported / "books.idx")
    message_of("can't read: books.idx", rows_of, exported, tmp_path / "out")
    message_of("don't name it", rows_of, exported / "web.idx", tmp_path / "out")
    (exported / "books.idx").rename(exported / "books.bin")
    message = message_of("several kinds", rows_of, exported, tmp_path / "out")
    indexed, _ = paths_in(message)
    assert rows_of(indexed, tmp_path / "out") == ROWS
