"""A folder can be published: it has no local path, and other files in it stop nothing."""

import json
import os
import shutil
from functools import partial

import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import ROOT, SMALL, all_contents, need
from tests.remedies.advice import TINY, A, error_of, pieces, succeeds, write, write_all

EXTRAS = ["README.md", ".gitattributes", ".git/objects/x", "slurm-123.out", "logs/0.txt", "r.json"]


def stored_text(path):
    """The bytes of all files, and the footers as pyarrow decodes them."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    footers = [pq.read_schema(file).metadata for file in files if file.suffix == ".parquet"]
    return str([file.read_bytes() for file in files] + footers)


@pytest.mark.parametrize("name", ["out", "out.parquet"])
@pytest.mark.parametrize("window", [700, "all"])
def test_only_the_caller_gets_the_path_of_a_bad_row(cli, tmp_path, name, window):
    sources = [write(tmp_path / "private" / part / "0.jsonl", A) for part in ("en", "de")]
    sources[1].write_text(sources[1].read_text() + "{\n")
    out = tmp_path / name
    for _ in range(2):
        report = ap.pack_files(sources, out, 8, window=window, row_index="row", max_bad_rows=1)
        assert [row.file for row in report.bad_rows] == [str(sources[1])]
    assert '"file": "de/0.jsonl"' in stored_text(out)
    assert "private" not in stored_text(out)
    succeeds(cli, "verify", *sources, out)


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_moved_input_is_the_same_but_its_twin_is_not(tmp_path, name):
    first = write(tmp_path / "en" / "0.jsonl", [[1, 2]])
    twin = write(tmp_path / "de" / "0.jsonl", [[3, 4]])
    for path in (first, twin):
        os.utime(path, (0, 0))
    report = ap.pack_files(first, tmp_path / name, 8)
    assert ap.pack_files(first.parent.rename(tmp_path / "moved"), tmp_path / name, 8) == report
    with pytest.raises(FileExistsError, match="changed"):
        ap.pack_files(twin, tmp_path / name, 8)
    assert pieces(tmp_path / name) == [[1, 2]]


@pytest.mark.slow
def test_a_local_tokenizer_is_found_again_without_its_path(cli, tmp_path, monkeypatch):
    need("transformers")
    tokenizer = shutil.copytree(TINY, tmp_path / "private" / "tiny")
    template = shutil.copy(TINY / "chat_template.jinja", tmp_path / "private")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    source = write(tmp_path / "private" / "chats.jsonl", {"messages": [chat, chat[:1]]})
    out = tmp_path / "out"
    flags = "--tokenizer", tokenizer, "--chat-template", template, "--row-index", "row"
    succeeds(cli, "prepare", source, out, "--seq-length", 64, "--max-bad-rows", 1, *flags)
    assert "private" not in stored_text(out)
    assert "chats.jsonl" in succeeds(cli, "show", out)
    succeeds(cli, "verify", source, out)

    monkeypatch.setenv("ARROWPACK_CACHE", str(tmp_path / "of another user"))
    error_of("pass --tokenizer", cli, "show", out)
    succeeds(cli, "verify", source, out, "--tokenizer", tokenizer)


def test_packing_old_packs_again_drops_the_path_of_their_tokenizer(tmp_path):
    old = shutil.copytree(ROOT / "tests" / "storage" / "release-0.4" / "chats", tmp_path / "old")
    manifest = json.loads((old / "_arrowpack.json").read_text())
    manifest["options"]["transform"]["tokenizer"] = "/private/tiny"
    (old / "_arrowpack.json").write_text(json.dumps(manifest))
    ap.pack_files(old, tmp_path / "out", 512, columns=["input_ids", "assistant_masks"])
    assert "./tiny" in stored_text(tmp_path / "out")
    assert "private" not in stored_text(tmp_path / "out")


@pytest.mark.filterwarnings("ignore:Planning a window at a time")
@pytest.mark.parametrize("holdout", [None, 0.2])
def test_other_files_stop_nothing_and_stay(cli, corpus, tmp_path, holdout):
    out = tmp_path / "out"
    packed = out / "train" if holdout else out
    extras = {folder / name: "{}" for name in EXTRAS for folder in (out, packed)}
    write_all(extras)
    pack = partial(ap.pack_files, corpus, out, 64, holdout=holdout, **SMALL)
    for how in ({"task": (0, 2)}, {}, {"task": (1, 2)}, {}, {"overwrite": True}):
        pack(**how)
    assert all(path.exists() for path in extras)
    succeeds(cli, "verify", corpus, out)
    succeeds(cli, "inspect", packed)
    succeeds(cli, "unpack", packed, tmp_path / "rows")
    succeeds(cli, "export", packed, tmp_path / "mds", "--format", "mds")
    assert len(ap.PackedDataset(packed)) == len(pq.read_table(sorted(packed.glob("part-*"))))


@pytest.mark.parametrize("task", [None, (0, 2)])
@pytest.mark.parametrize("name", ["rows.jsonl", "part-00000.parquet", "week1/0.parquet"])
def test_other_data_is_still_refused(corpus, tmp_path, task, name):
    write(tmp_path / "out" / name, A)
    before = all_contents(tmp_path / "out")
    with pytest.raises(FileExistsError, match=f"didn't write: {name.partition('/')[0]}"):
        ap.pack_files(corpus, tmp_path / "out", 64, task=task)
    assert all_contents(tmp_path / "out") == before
