"""What each of two processes runs with a wrapped model. It prints each case's error as JSON."""

import json

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from arrowpack.torch import Collator, check_isolation, enable_packing, packing_report
from tests.torch import trees
from tests.torch.families import VISION, form_of, tiny_model
from tests.torch.padded import ROWS, counting, distinct, padded, with_labels

SHARES = [ROWS, [ROWS[1]]]
"""The rows of each rank. The second has nothing to save, so it takes the ordinary path."""


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def gap(prepare):
    """The largest error of a gradient."""
    plain, rows = tiny_model("llama"), SHARES[distributed.get_rank()]
    sum(plain(**with_labels(padded(plain, rows=one))).loss / 2 for one in SHARES).backward()
    model = tiny_model("llama", use_cache=False).train()
    model.activation_checkpointing_enable({"use_reentrant": False})
    model = prepare(model)
    weights = list(model.parameters())  # as an optimizer would hold them
    with counting(model) as counts:
        model(**with_labels(padded(plain, rows=rows))).loss.backward()
    assert counts == [distinct(rows)]
    found = [getattr(one.grad, "full_tensor", lambda one=one: one.grad)() for one in weights]
    pairs = zip(found, plain.parameters(), strict=True)
    return max((ours - right.grad).abs().max().item() for ours, right in pairs)


def prove(model):
    """After the wrapping, which the proofs must leave as it is."""
    before = [(id(one), type(one)) for one in model.parameters()]
    check_isolation(model, Collator.for_model(enable_packing(model)))
    assert [(id(one), type(one)) for one in model.parameters()] == before
    return model


def forms():
    """Where only the first rank has loaded the weights."""
    found = []
    for family in ("llama", "bloom"):
        model = tiny_model(family)
        for weight in model.parameters() if distributed.get_rank() else ():
            weight.data.zero_()
        found.append(form_of(Collator.for_model(model)))
    return found


def vision_gap():
    """The first rank packs its batch, and the second doesn't. Both have an image."""
    plain, model = (tiny_model("llava", VISION).train() for _ in range(2))
    image = [plain.config.image_token_id] * 4
    shares = [[image + ROWS[0], *ROWS], [image + ROWS[1]]]
    pixels = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    batches = [with_labels(padded(plain, rows=rows)) | {"pixel_values": pixels} for rows in shares]
    sum(plain(**batch).loss / 2 for batch in batches).backward()
    mesh, backbone = init_device_mesh("cpu", (2,)), enable_packing(model).model
    parts = (
        backbone.vision_tower.embeddings,
        backbone.multi_modal_projector,
        backbone.get_input_embeddings(),
    )
    for module in (*parts, *backbone.language_model.layers, model):
        fully_shard(module, mesh=mesh)
    model(**batches[distributed.get_rank()]).loss.backward()
    assert len(packing_report(model).skipped) == distributed.get_rank(), packing_report(model)
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    gaps = [ours.grad.full_tensor() - right.grad for ours, right in pairs if right.grad is not None]
    return max(gap.abs().max().item() for gap in gaps)


def tree_gap(wrap):
    """A hybrid. The first rank has tree packs, and the second has a pack that shares nothing."""
    plain = tiny_model("lfm2")
    shares = [trees.ROWS, trees.ROWS[:1]]
    sum(trees.separately(plain, rows)[2] / 2 for rows in shares).backward()
    model = enable_packing(tiny_model("lfm2").train())
    batch = Collator.for_model(model)(trees.tree_packs(shares[distributed.get_rank()]))
    wrapped = wrap(model)
    wrapped(**batch).loss.backward()
    found = [
        getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()
    ]
    pairs = zip(found, plain.parameters(), strict=True)
    return max((ours - right.grad).abs().max().item() for ours, right in pairs)


CASES = {
    "proved under DDP": lambda model: prove(torch.nn.parallel.DistributedDataParallel(model)),
    "proved under FSDP2": lambda model: prove(shard(model)),
    "DDP": lambda model: torch.nn.parallel.DistributedDataParallel(enable_packing(model)),
    "FSDP2": lambda model: shard(enable_packing(model)),
}

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    gaps = {name: gap(prepare) for name, prepare in CASES.items()}
    gaps["images under FSDP2"] = vision_gap()
    gaps["trees under DDP"] = tree_gap(torch.nn.parallel.DistributedDataParallel)
    gaps["trees under FSDP2"] = tree_gap(shard)
    assert forms() == ["Positions", "One padded row per sequence"]
    distributed.destroy_process_group()
    print(json.dumps(gaps))
