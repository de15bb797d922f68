"""Each guide runs from its start to its end, with nothing but the repository's examples."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, need, python

# tests/torch/test_scoring_recipes.py runs score.md, and also compares its scores.
GUIDES = sorted(page for page in (ROOT / "docs" / "guides").glob("*.md") if page.stem != "score")


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_runs(page, tmp_path):
    need("trl")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HF_DATASETS_CACHE": "cache",
    }
    result = python("-m", "tests.docs.reader", page, cwd=tmp_path, env=variables)
    assert result.returncode == 0, result.stdout + result.stderr
