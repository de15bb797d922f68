"""What each of two processes runs under DeepSpeed's Ulysses. It prints the outcomes as JSON."""

import json
import sys

import accelerate
import pytest
import torch
from accelerate.utils import DeepSpeedSequenceParallelConfig
from torch.utils.data import DataLoader

import arrowpack as ap
from arrowpack.torch import Collator, enable_packing
from tests.exports.readers import READERS
from tests.torch import stand_ins
from tests.torch.families import tiny_model
from tests.torch.ranks import outcome

sys.path.append(str(READERS / "deepspeed"))
import deepspeed
from deepspeed.runtime.sequence_parallel import ulysses_sp as ulysses

SEQUENCES = [list(range(3, 3 + length)) for length in (7, 8, 5)]
PACKS = [ap.pack({"input_ids": SEQUENCES}, 20, "sequential")]


def gap(model, collator, groups, expected):
    """Between this rank's logits and those of the sequences alone."""
    rank = groups.get_sequence_parallel_rank()
    loader = DataLoader(PACKS, batch_size=None, collate_fn=collator)
    place = rank, groups.get_sequence_parallel_group(), 2, "cpu"
    batch = next(iter(ulysses.UlyssesSPDataLoaderAdapter(loader, *place)))
    del batch["shift_labels"]
    own = expected.chunk(2)[rank]
    return ((model(**batch).logits[0] - own).norm() / own.norm()).item()


@torch.no_grad()
def outcomes(backend):
    model = tiny_model("llama", num_key_value_heads=2)
    expected = torch.cat([model(torch.tensor([one])).logits[0] for one in SEQUENCES])
    if backend != "sdpa":
        stand_ins.use_flash(model.half(), pytest.MonkeyPatch())
    batch = Collator(flatten=True)(PACKS[0])
    collators = {
        "proved": Collator.for_model(model),
        "with the line": Collator.for_model(enable_packing(model)),
        "flat": Collator(flatten=True),
        "wrapped": lambda _: batch,
    }
    # accelerate starts this only on GPUs, so its steps are taken here.
    handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation=backend)
    config = accelerate.ParallelismConfig(sp_size=2, sp_handler=handler)
    accelerate.Accelerator(cpu=True).state.parallelism_config = config
    groups = ulysses.UlyssesSPAttentionHF.register_with_transformers(model, backend, 2, 1)
    return {name: outcome(gap, model, one, groups, expected) for name, one in collators.items()}


if __name__ == "__main__":
    accelerate.Accelerator(cpu=True)
    deepspeed.ops.__compatible_ops__.clear()  # compile none of them
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    found = outcomes(sys.argv[1])
    torch.distributed.destroy_process_group()
    print(json.dumps(found))
