"""What a release wrote opens in every later one. The files in `format-1/` are never made again."""

import json
import shutil
from pathlib import Path

import pytest

import arrowpack as ap
from tests.helpers import read_packs

STORED = Path(__file__).parent / "format-1"
ROWS = [
    json.loads(line)
    for path in sorted((STORED / "rows").iterdir())
    for line in path.read_text(encoding="utf-8").splitlines()
]
KEPT = [row for row in ROWS if row["input_ids"]]


@pytest.mark.parametrize("name", ["folder", "file.parquet"])
def test_format_1_unpacks_and_verifies(cli, tmp_path, name):
    assert ap.unpack(read_packs(STORED / name), row_index="row").to_pylist() == KEPT
    assert cli("unpack", STORED / name, tmp_path / "rows", "--row-index", "row").code == 0
    assert read_packs(tmp_path / "rows").to_pylist() == KEPT
    assert cli("verify", STORED / "rows", STORED / name).code == 0


def test_a_job_in_format_1_is_resumed(tmp_path):
    folder = shutil.copytree(STORED / "folder", tmp_path / "folder")
    manifest = json.loads((folder / "_arrowpack.json").read_text(encoding="utf-8"))
    for item, path in zip(manifest["inputs"], sorted((STORED / "rows").iterdir()), strict=True):
        item.update(path=path.as_posix(), modified_ns=path.stat().st_mtime_ns)
    (folder / "_arrowpack.json").write_text(json.dumps({**manifest, "finished": False}))
    (folder / "part-00001.parquet").unlink()
    kept = (folder / "part-00000.parquet").stat().st_mtime_ns

    del manifest["options"]["transform"]
    report = ap.pack_files(STORED / "rows", folder, **manifest["options"])
    assert vars(report) == manifest["report"]
    assert (folder / "part-00000.parquet").stat().st_mtime_ns == kept
    assert read_packs(folder).equals(read_packs(STORED / "folder"))
