import pickle

import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.cli.flags import spell
from tests.helpers import table_of


def test_a_path_that_looks_like_an_option_is_shown_as_typed(cli, tmp_path):
    (folder := tmp_path / "run-seed=0" / "a carry=['b']").mkdir(parents=True)
    pq.write_table(table_of([9]), folder / "in.parquet")
    result = cli("pack", folder, tmp_path / "out", "--seq-length", 4, "--overflow", "error")
    assert f"{folder / 'in.parquet'}: The sequence in row 0" in result.err
    assert "To keep every token, pass --overflow split." in result.err


def test_errors_from_other_processes_keep_their_options(corpus, tmp_path):
    ap.pack_files(corpus, tmp_path / "out", 64)
    for call, in_python, as_flag in [
        (lambda: ap.pack(table_of([9]), 4, overflow="error"), "overflow='drop'", "--overflow drop"),
        (lambda: ap.pack_files(corpus, tmp_path / "out", 99), "overwrite=True", "--overwrite to"),
    ]:
        with pytest.raises(ap.ArrowpackError, match=in_python) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
        assert as_flag in copy.spelled(spell)
