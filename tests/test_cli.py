import json

import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import python, random_table, shared


def arrowpack(*args):
    return python("-m", "arrowpack", *args)


@pytest.fixture
def source(tmp_path):
    table = random_table(100, 20).append_column("[b]tags", [[["a"]] * 100])
    pq.write_table(table, tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


def test_gsm8k_end_to_end(tmp_path):
    source, out = shared("tokens/gsm8k_gpt2.parquet"), tmp_path / "out.parquet"
    result = arrowpack("pack", source, out, "--seq-length", 512)
    assert "2,272" in result.stdout
    assert "1,139,709" in result.stdout
    packed = Dataset.from_parquet(str(out), cache_dir=tmp_path / "cache")
    assert len(packed) == 2272
    rows = ap.unpack(packed.with_format("arrow")[:])
    assert rows.sort_by("id").equals(pq.read_table(source).sort_by("id"))


def test_flags_are_the_options_and_json_is_alone_on_stdout(source, tmp_path):
    out, reports = tmp_path / "out.parquet", []
    flags = "--strategy ffd --keep-last 1 --position-start 2 --carry [b]tags --row-index row --json"
    result = arrowpack("pack", source, out, "--seq-length", 16, *flags.split())
    options = {"keep_last": 1, "position_start": 2, "carry": ["[b]tags"], "row_index": "row"}
    expected = ap.pack(
        pq.read_table(source), 16, "ffd", overflow="truncate", on_report=reports.append, **options
    )
    assert pq.read_table(out).equals(expected)
    assert json.loads(result.stdout) == vars(reports[0])
    assert "--overflow split" in result.stderr


def test_a_failure_names_the_file_and_leaves_no_output(source, tmp_path):
    result = arrowpack("pack", source, tmp_path / "out.parquet", "--seq-length", 16)
    assert result.returncode == 1
    assert f"{source}: Column '[b]tags' has 1 values in row 0" in result.stderr
    assert "--carry [b]tags" in result.stderr
    assert list(tmp_path.iterdir()) == [source]
