"""A command loads no large library that it doesn't need."""

import pytest

from tests.helpers import python
from tests.remedies.advice import write

COMMAND = """
import atexit, sys
from arrowpack.cli import run
atexit.register(lambda: print("pandas" in sys.modules))
run()
"""


@pytest.mark.slow
def test_packing_parquet_with_a_column_of_text_needs_no_pandas(tmp_path):
    source = write(tmp_path / "rows.parquet", {"input_ids": [[1, 2], [3]], "id": ["a", "b"]})
    result = python("-c", COMMAND, "pack", source, tmp_path / "out", "--seq-length", 4)
    assert result.returncode == 0
    assert result.stdout.endswith("False\n")
