"""With the datasets and transformers of LLaMA-Factory, a feature works or names a version."""

import os

import pytest

from tests.exports.readers import READERS
from tests.helpers import ROOT, python

pytestmark = pytest.mark.slow
FLOORS = READERS / "floors"
REFUSALS = """
import datasets, pytest, transformers
import arrowpack as ap

assert (datasets.__version__, transformers.__version__) == ("4.0.0", "5.6.0")
rows = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4, 5], [6]]})
assert ap.pack_dataset(rows, 8)[0]["seq_lengths"] == [3, 2, 1]
assert rows.map(ap.pack, batched=True, fn_kwargs={"seq_length": 8})[0]["seq_lengths"] == [3, 2, 1]
with pytest.raises(ap.ArrowpackError, match="needs datasets>=4.8.5"):
    ap.pack_dataset(rows.to_iterable_dataset(), 8)
with pytest.raises(ap.ArrowpackError, match="needs transformers>=5.16"):
    ap.tokenize({"text": ["a"]}, "openai-community/gpt2")
"""


def at_the_floors(*args):
    if not FLOORS.exists() and not os.environ.get("ARROWPACK_ALL_TESTS"):
        pytest.skip("The oldest releases come with ./scripts/test --all")
    env = {"PYTHONPATH": f"{FLOORS}{os.pathsep}{ROOT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python(*args, env=env, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def test_what_needs_more_says_so():
    at_the_floors("-c", REFUSALS)


def test_enable_packing_is_exact():
    chosen = "(test_a_padded_batch and None and (llama or bert or gemma2)) or (shared and qwen3_5)"
    files = (f"tests/torch/engine/test_{name}.py" for name in ("enable", "hybrids"))
    at_the_floors("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen)
