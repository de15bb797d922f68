"""What a release wrote opens in every later one. The files in `format-*/` are never made again."""

import json
import shutil
import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.options import Options
from arrowpack.storage.settings import Settings
from tests.helpers import ROOT, SMALL, contents, read_packs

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


@pytest.fixture
def stopped(tmp_path):
    """The frozen folder, as if its job had stopped after the last part. Also its manifest."""
    folder = shutil.copytree(STORED / "folder", tmp_path / "folder")
    manifest = json.loads((folder / "_arrowpack.json").read_text(encoding="utf-8"))
    for item, path in zip(manifest["inputs"], sorted((STORED / "rows").iterdir()), strict=True):
        item.update(path=path.as_posix(), modified_ns=path.stat().st_mtime_ns)
    (folder / "_arrowpack.json").write_text(json.dumps({**manifest, "finished": False}))
    return folder, manifest


def resume(folder, manifest, **more):
    options = {name: value for name, value in manifest["options"].items() if name != "transform"}
    return ap.pack_files(STORED / "rows", folder, **options, **more)


def identities(folder):
    return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("part-*")}


def test_an_unfinished_job_in_format_1_is_refused_untouched(stopped):
    before = contents(stopped[0])
    with pytest.raises(FileExistsError, match=r"only that release can finish.*overwrite"):
        resume(*stopped)
    assert contents(stopped[0]) == before


def test_a_later_option_is_stored_only_where_it_is_used():
    later = make_dataclass("Later", [("colour", str, "red")], bases=(Options,), frozen=True)
    before = Settings(Options(8), 100, 10).to_json()
    assert json.dumps(Settings(later(8), 100, 10).to_json()) == json.dumps(before)
    assert Settings(later(8, colour="blue"), 100, 10).to_json() == {**before, "colour": "blue"}


@pytest.mark.parametrize("later", [{"colour": "blue"}, {"strategy": "psychic"}])
def test_an_option_of_a_later_release_asks_for_an_upgrade(stopped, cli, tmp_path, later):
    folder, manifest = stopped
    options = manifest["options"] | later
    (folder / "_arrowpack.json").write_text(json.dumps({**manifest, "options": options}))
    with pytest.raises(ap.ArrowpackError, match="upgrade arrowpack"):
        resume(folder, manifest, overwrite=True)

    table, path = pq.read_table(STORED / "file.parquet"), tmp_path / "later.parquet"
    job = json.dumps({"format_version": 1, "options": options})
    pq.write_table(table.replace_schema_metadata({"arrowpack.job": job}), path)
    for packed in (folder, path):
        assert "upgrade arrowpack" in cli("verify", STORED / "rows", packed).err


def test_the_job_of_a_later_release_is_not_resumed(stopped):
    folder, manifest = stopped
    (folder / "_arrowpack.json").write_text(json.dumps({**manifest, "rules": 99}))
    with pytest.raises(ap.ArrowpackError, match="A later release"):
        resume(folder, manifest)


@pytest.mark.parametrize("name", ["folder", "file.parquet"])
def test_format_2_unpacks_loads_and_verifies(cli, tmp_path, name):
    stored = STORED.with_name("format-2")
    lines = (stored / "rows.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [row for row in map(json.loads, lines) if row["input_ids"] or row["labels"]]
    assert ap.unpack(read_packs(stored / name), row_index="row").to_pylist() == rows
    assert cli("unpack", stored / name, tmp_path / "rows", "--row-index", "row").code == 0
    assert read_packs(tmp_path / "rows").to_pylist() == rows
    assert sum(len(pack["labels_lengths"]) for pack in ap.PackedDataset(stored / name)) == len(rows)
    assert cli("verify", stored / "rows.jsonl", stored / name).code == 0


@pytest.mark.slow
def test_the_first_release_reads_new_output_unless_it_has_budgets(corpus, tmp_path):
    archive = tmp_path / "release.tar"
    if subprocess.run(["git", "archive", "-o", archive, "21a2537"], cwd=ROOT).returncode:
        pytest.skip("this clone has no history")
    subprocess.run(["tar", "xf", archive], cwd=tmp_path, check=True)

    def verified_by_release(name, **options):
        ap.pack_files(corpus, tmp_path / name, 64, **SMALL, **options)
        command = [sys.executable, "-m", "arrowpack", "verify", corpus, name]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for name in ("folder", "file.parquet"):
        assert verified_by_release(name).stdout.startswith("Verified")
        assert "Upgrade" in verified_by_release(f"2-{name}", budgets={"labels": 64}).stderr
