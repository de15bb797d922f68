"""TRL's command trains alike under `arrowpack run`."""

import pytest

from tests.helpers import need
from tests.hosts.compare import compare

need("trl")
pytestmark = pytest.mark.slow
DPO = """
import os, runpy, transformers
# Freeing DDP right after a collective can deadlock in torch's gloo back end, so nothing is freed.
transformers.Trainer.end = lambda self: (self.accelerator.wait_for_everyone(), os._exit(0))
runpy.run_module("trl.scripts.dpo", run_name="__main__")
"""


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_one_process(kind, tmp_path):
    compare(f"trl {kind}", tmp_path)


def test_dpo_on_two_ranks(tmp_path):
    torchrun = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29641"
    (tmp_path / "dpo.py").write_text(DPO)
    compare("trl dpo", tmp_path, f"{torchrun} dpo.py --config config.yaml")
