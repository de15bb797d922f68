"""One rank of `test_loader.py`. It runs the loop of the docs, and prints the losses."""

import json
import os
import signal
import sys

import torch

import arrowpack as ap
from arrowpack.torch import Collator
from tests.helpers import examples
from tests.torch.families import tiny_model


def main(packed, folder, killed_after):
    os.chdir(folder)
    torch.manual_seed(0)
    model = tiny_model("llama")
    scope = {"model": model, "collator": Collator.for_model(model), "global_batch_size": 7}
    scope["dataset"] = ap.PackedDataset(packed, seed=0)
    losses = []

    def log(loss):
        print(json.dumps(loss), flush=True)
        losses.append(loss)
        if len(losses) == int(killed_after):
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    exec(examples("docs/reference/loading.md")[1], {**scope, "log": log, "save_every": 3})


if __name__ == "__main__":
    main(*sys.argv[1:])
