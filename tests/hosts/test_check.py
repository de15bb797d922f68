"""`arrowpack run --check` on a user's own script."""

import sys

import pytest

from tests.cli.test_run import run
from tests.helpers import need

need("torch")
need("transformers")
need("trl")
from arrowpack.torch import disable_packing  # noqa: E402
from tests.torch.trainers.check import runs  # noqa: E402

pytestmark = pytest.mark.slow


def script(folder):
    monkeypatch = pytest.MonkeyPatch()
    runs.pack_small_batches(monkeypatch)
    runs.padded(folder, runs.model_of(), max_steps=1).train()
    runs.trees(folder, runs.model_of(), max_steps=1).train()  # it calls enable_packing itself
    disable_packing(runs.padded(folder, runs.model_of(), max_steps=1)).train()
    wrong = runs.padded(folder, runs.model_of(), max_steps=1)
    runs.plant(monkeypatch, wrong, runs.shifted_values)
    wrong.train()


def test_each_trainer_is_checked_and_a_fault_ends_the_command(tmp_path):
    done = run("--check", sys.executable, "-m", __name__, tmp_path)
    verdicts = [text.split(":")[0] for text in done.stderr.split("arrowpack check: ")[1:]]
    assert verdicts == ["PASSED", "PASSED", "NOT CHECKED", "FAILED"], done.stderr
    assert done.returncode == 1
    assert "outside a transformers Trainer" not in done.stderr


def test_a_command_that_only_evaluates_is_not_checked(tmp_path):
    code = "from tests.torch.trainers.check.runs import *\n"
    code += f"padded({str(tmp_path)!r}, model_of()).evaluate(padded_rows())"
    done = run("--check", sys.executable, "-c", code)
    assert "NOT CHECKED: no Trainer has trained" in done.stderr


if __name__ == "__main__":
    script(sys.argv[1])
