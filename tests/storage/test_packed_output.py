import arrowpack as ap
from arrowpack.storage.packed_output import PackedOutput
from tests.helpers import SMALL, contents


def test_the_view_describes_a_folder_or_a_file_and_changes_nothing(corpus, tmp_path):
    for name in ("out", "out.parquet"):
        report = ap.pack_files(corpus, tmp_path / name, 64, **SMALL)
        packed = PackedOutput.open((tmp_path / name).as_uri())
        assert (packed.report, packed.settings.window) == (report, SMALL["window"])

    before, packed = contents(tmp_path / "out"), PackedOutput.open(tmp_path / "out")
    assert [file.size for file in packed.files()] == [part.size for part in packed.parts]
    assert not list(packed.damage())
    assert contents(tmp_path / "out") == before

    (tmp_path / "out" / "part-00001.parquet").write_bytes(before["part-00002.parquet"])
    [error] = packed.damage()
    assert "part-00001.parquet has changed" in str(error)
