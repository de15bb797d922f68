"""What `scripts/check-gpu` does when a part fails. CI runs its parts on the simulated device."""

import os
import subprocess

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("failing", "message"),
    [("pytest", "Failed: the tests.\n"), ("benchmarks", "Failed: the benchmark.\n"), ("none", "")],
)
def test_both_parts_run_and_a_failure_of_either_is_the_result(failing, message, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$2"\ncase "$2" in {failing}*) exit 1;; esac\n')
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run(
        [ROOT / "scripts" / "check-gpu"], env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[1:] == ["pytest", "benchmarks.gpu"]
    assert done.stderr == message
    assert (done.returncode != 0) == bool(message)
