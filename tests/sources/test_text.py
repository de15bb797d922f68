import gzip

import pytest

import arrowpack as ap
from tests.helpers import read_packs
from tests.text.chats import GPT2, load

pytestmark = pytest.mark.slow


def test_each_text_file_is_one_document(cli, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.txt").write_text("é one\n\ntwo\n", "utf-8")
    (folder / "b.TXT").write_text("é one\n\ntwo\n", "utf-8-sig", newline="\r\n")
    (folder / "c.md.gz").write_bytes(gzip.compress("é one\n\ntwo\n".encode()))
    (folder / "empty.md").touch()
    report = ap.prepare(folder, tmp_path / "out", 64, tokenizer=GPT2)
    ids = ap.unpack(read_packs(tmp_path / "out"))["input_ids"].to_pylist()
    assert list(map(load(GPT2).decode, ids)) == ["é one\n\ntwo\n<|endoftext|>"] * 3
    assert report.sequences_empty == 1
    assert cli("verify", folder, tmp_path / "out").code == 0

    (folder / "d.txt").write_text("é", "cp1252")
    with pytest.raises(ap.ArrowpackError, match=r"d\.txt isn't UTF-8"):
        ap.prepare(folder, tmp_path / "other", 64, tokenizer=load(GPT2))


def test_a_readme_beside_other_data_is_not_a_document(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "README.md").write_text("About this data")
    (folder / "rows.json").write_text('[{"text": "a"}]')
    assert ap.prepare(folder, tmp_path / "out", 64, tokenizer=load(GPT2)).sequences == 1
