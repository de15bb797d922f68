"""What each of two processes runs. It prints how each run ended, and its verdicts, as JSON."""

import contextlib
import io
import json
import re
import sys

import accelerate
import pytest
import torch
from transformers.distributed import DistributedConfig

from arrowpack.errors import ArrowpackError
from tests.torch.trainers.check import runs

ON_CPU = {"use_cpu": True, "max_steps": 2, "gradient_accumulation_steps": 2}
ON_CPU |= {"per_device_train_batch_size": 2}


def plain():
    return runs.model_of(attention_dropout=0.1)


def sharded():
    loading = {"distributed_config": DistributedConfig(fsdp_size=2)}
    return runs.model_of(attention_dropout=0.1, loading=loading)


def is_second():
    return torch.distributed.get_rank() == 1


def packed_on_one_rank(folder):
    full = [{"input_ids": [token] * 9, "labels": [token] * 9} for token in (5, 6)]
    rows = [*runs.padded_rows()[:2], *full] * 4
    return runs.padded(folder, plain(), rows, train_sampling_strategy="sequential", **ON_CPU)


def small_second_rank(folder):
    """The loss of `SFTTrainer` waits for all ranks."""
    model = runs.without_room(plain()) if is_second() else plain()
    return runs.sft(folder, model, **ON_CPU | {"per_device_train_batch_size": 4})


def end_of(make, fault=None):
    printed = io.StringIO()
    trainer = make()
    with contextlib.redirect_stderr(printed), pytest.MonkeyPatch.context() as monkeypatch:
        if fault and is_second():
            runs.plant(monkeypatch, trainer, fault)
        try:
            torch.manual_seed(0)
            found = runs.outcome(trainer, check=True)
        except ArrowpackError as error:
            accelerate.state.GradientState._reset_state()
            end = "stopped" if "The check failed" in str(error) else str(error)
        else:
            trainer = make()
            torch.manual_seed(0)
            end = "same run" if found == runs.outcome(trainer, check=False) else "another run"
    return [end, *set(re.findall("arrowpack check: ([A-Z ]+):", printed.getvalue()))]


def main(folder):
    accelerate.PartialState(cpu=True)
    runs.pack_small_batches(pytest.MonkeyPatch())
    ends = {
        "DDP": end_of(lambda: runs.dpo(folder, plain(), **ON_CPU)),
        "only one rank packs": end_of(lambda: packed_on_one_rank(folder)),
        "one rank is out of memory": end_of(lambda: small_second_rank(folder)),
        "DDP, one rank is wrong": end_of(
            lambda: runs.padded(folder, plain(), **ON_CPU), runs.shifted_values
        ),
        "FSDP2": end_of(lambda: runs.padded(folder, sharded(), **ON_CPU)),
        "FSDP2 on trees": end_of(lambda: runs.trees(folder, sharded(), **ON_CPU)),
        "FSDP2, one rank is wrong": end_of(
            lambda: runs.padded(folder, sharded(), **ON_CPU), runs.shifted_values
        ),
    }
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    print(json.dumps(ends))


if __name__ == "__main__":
    main(sys.argv[1])
