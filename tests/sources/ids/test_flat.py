import json
import re

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import SMALL, SMALL_FLAGS, contents, read_packs
from tests.remedies.advice import advised, error_of, message_of, paths_in, succeeds, write
from tests.sources.ids.documents import DOCUMENTS, MARKER, rows_of

IDS = np.concatenate(DOCUMENTS)
RAW = {"eos": MARKER, "dtype": "uint16"}


@pytest.fixture
def raw(tmp_path):
    return write(tmp_path / "in" / "a.bin", IDS.astype("<u2").tobytes())


def llm_c_file(magic, version, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(IDS)
    return header.tobytes() + IDS.astype(dtype).tobytes()


def naive_documents(ids, name):
    found = [[]]
    for token in ids:
        if name == "bos" and token == MARKER:
            found.append([])
        found[-1].append(token)
        if name == "eos" and token == MARKER:
            found.append([])
    return [document for document in found if document]


@pytest.mark.parametrize("name", ["eos", "bos"])
@pytest.mark.parametrize("seed", range(6))
def test_each_token_is_in_one_document_wherever_units_and_batches_end(
    tmp_path, monkeypatch, name, seed
):
    monkeypatch.setattr("arrowpack.sources.ids.flat.IDS_PER_BATCH", 5)
    monkeypatch.setattr("arrowpack.sources.ids.flat._FIRST_SEARCH", 2)
    random = np.random.default_rng(seed)
    ids = np.where(random.random(120) < 0.1 * (seed + 1), MARKER, np.arange(10, 130))
    np.save(tmp_path / "a.npy", ids)
    options = {name: MARKER, "shard_size": 4 * (seed + 3)}
    found = rows_of(tmp_path / "a.npy", tmp_path / "out", **options)
    assert found == {"input_ids": naive_documents(ids.tolist(), name)}


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("nanogpt.bin", IDS.astype("<u2").tobytes(), np.uint16),
        ("olmo.npy", IDS.astype("<u4").tobytes(), np.dtype("uint32")),
        ("gpt2.bin", llm_c_file(20240520, 1, "<u2"), None),
        ("llama.bin", llm_c_file(20240801, 7, "<u4"), "uint32"),
    ],
    ids=["nanogpt", "olmo", "gpt2", "llama"],
)
def test_the_content_says_whether_there_is_a_header(tmp_path, name, content, dtype):
    found = rows_of(write(tmp_path / name, content), tmp_path / "out", eos=MARKER, dtype=dtype)
    assert found == {"input_ids": DOCUMENTS}


def test_files_of_numpy_may_differ_in_type(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number, dtype in enumerate(["<u2", ">i4", "<i8"]):
        np.save(folder / f"{number}.npy", IDS.astype(dtype))
    np.save(folder / "empty.npy", IDS[:0])
    found = rows_of(folder, tmp_path / "out", eos=MARKER, window="all")
    assert found == {"input_ids": DOCUMENTS * 3}


def test_any_workers_and_a_resumed_job_give_the_same_bytes(raw, tmp_path):
    options = {**RAW, **SMALL, "overflow": "split"}
    ap.pack_files(raw, tmp_path / "one", 64, workers=1, **options)
    ap.pack_files(raw, tmp_path / "three", 64, workers=3, **options)
    (tmp_path / "three" / "part-00001.parquet").unlink()
    ap.pack_files(raw, tmp_path / "three", 64, workers=3, **options)
    assert contents(tmp_path / "one") == contents(tmp_path / "three")
    options |= {"eos": None, "bos": MARKER}
    message_of("eos was 7", ap.pack_files, raw, tmp_path / "one", 64, **options)


def test_tasks_give_the_parts_of_one_job(raw, tmp_path):
    options = {**RAW, **SMALL, "overflow": "split", "row_index": "row"}
    ap.pack_files(raw, tmp_path / "one", 64, **options)
    for number in 2, 0, 1:
        ap.pack_files(raw, tmp_path / "tasks", 64, task=(number, 3), **options)
    assert contents(tmp_path / "one") == contents(tmp_path / "tasks")


def test_the_commands(cli, raw, tmp_path):
    flags = ["--seq-length", 8192, "--eos", MARKER, "--dtype", "uint16"]
    found = json.loads(succeeds(cli, "inspect", raw, *flags, "--json"))
    assert (found["sequences"], found["tokens"]) == (len(DOCUMENTS), len(IDS))
    succeeds(cli, "pack", raw, tmp_path / "out", *flags, *SMALL_FLAGS, "--holdout", 0.2)
    succeeds(cli, "verify", raw, tmp_path / "out")
    sides = [ap.unpack(read_packs(tmp_path / "out" / name)) for name in ("train", "validation")]
    rows = [row for side in sides for row in side["input_ids"].to_pylist()]
    assert sorted(rows) == sorted(DOCUMENTS)
    error_of("--separator needs --tokenizer", cli, "inspect", raw, "--separator", "x")


def test_an_error_has_the_number_of_the_document_in_its_file(raw, tmp_path):
    message = message_of("a.bin", ap.pack_files, raw, tmp_path / "out", 1024, **RAW, **SMALL)
    assert re.search(rf"row {len(DOCUMENTS) // 2}\b", str(message))


def test_the_errors_lead_to_the_options(tmp_path):
    path = write(tmp_path / "a.bin", IDS.astype("<u4").tobytes())
    options = {}
    for says, start in ("no index", "eos"), ("doesn't say the type", "dtype"), ("wider", "dtype"):
        message = message_of(says, rows_of, path, tmp_path / "out", **options)
        options |= advised(message, start, MARKER)
    assert rows_of(path, tmp_path / "out", **options) == {"input_ids": DOCUMENTS}


@pytest.mark.parametrize(
    ("says", "content", "options"),
    [
        ("never has the id of eos=8", IDS.astype("<u2").tobytes(), {"eos": 8}),
        ("never has the id of eos=70000", IDS.astype("<u2").tobytes(), {"eos": 70_000}),
        ("One id is enough", IDS.astype("<u2").tobytes(), {"bos": 1}),
        ("no whole number", IDS.astype("<u2").tobytes()[:-1], {}),
        ("no token id", IDS.astype("<u2").tobytes(), {"dtype": "int16"}),
        ("its header needs", llm_c_file(20240520, 1, "<u2")[:-2], {}),
        ("holds uint32", llm_c_file(20240801, 7, "<u4"), {}),
        ("damaged", b"\x93NUMPY\x01\x00\x04\x00oops", {}),
        ("no dtype 'float32'", b"", {"dtype": np.float32}),
    ],
    ids=range(9),
)
def test_what_is_refused(tmp_path, says, content, options):
    path = write(tmp_path / "a.bin", content)
    message_of(says, rows_of, path, tmp_path / "out", **RAW | options)


@pytest.mark.parametrize("array", [np.ones((4, 4), np.int32), np.ones(4)])
def test_only_a_flat_array_of_integers_is_read(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    message_of("not a flat array", rows_of, tmp_path / "a.npy", tmp_path / "out", eos=1)


def test_a_document_has_a_limit(raw, tmp_path, monkeypatch):
    monkeypatch.setattr("arrowpack.sources.ids.arrays.MAX_DOCUMENT", 1000)
    message_of("over 1,000 tokens", rows_of, raw, tmp_path / "out", **RAW)


def test_a_stray_file_beside_tables_is_neither_read_nor_skipped(raw, tmp_path):
    write(raw.parent / "rows.parquet", [[1, 2]])
    message = message_of("several kinds", rows_of, raw.parent, tmp_path / "out")
    tables, _ = paths_in(message)
    assert rows_of(tables, tmp_path / "out") == {"input_ids": [[1, 2]]}
    message_of("the source has none", rows_of, tables, tmp_path / "out", **RAW)
