"""One training step on the same rows, in each form of batch."""

from contextlib import nullcontext
from functools import cache

import torch

import arrowpack as ap
from arrowpack.torch import Collator, enable_packing, packing_report
from arrowpack.torch.internals import noise_settings
from tests.torch.device.chosen import DEVICE, HALF, moved
from tests.torch.families import VISION, tiny_model
from tests.torch.padded import padded
from tests.torch.trees import ROWS, labels_of, tree_packs

GROUPS = {"bert": "Encoders", "modernbert": "Encoders"}
GROUPS |= dict.fromkeys(["qwen2_vl", "qwen3_vl", "gemma3"], VISION)
ALL_EXPERTS = ("gpt_oss", "qwen3_moe", "deepseek_v3", "qwen3_next")
"""In these, each token goes to all experts. Otherwise rounding would decide near ties."""


def load(family, dtype=HALF, **changes):
    """A model on the CPU, in training mode but without dropout."""
    if family in ALL_EXPERTS:
        changes["num_experts_per_tok"] = 4
    if family == "qwen3_next":
        changes["num_experts"] = 4
    model = tiny_model(family, GROUPS.get(family, "Causal"), dtype=dtype, **changes)
    for settings, name in list(noise_settings(model)):
        settings[name] = 0.0
    return model.train()


def padded_batch(model, side="right", rows=ROWS):
    labels = [labels_of(row)[0] for row in rows]
    batch = padded(model, side, [row["input_ids"] for row in rows])
    return batch | {"labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100, side)}


def batch_of(model, form, rows=ROWS):
    """The rows as a batch on the CPU. The form is "right", "left", "packs" or "trees"."""
    if form in ("right", "left"):
        return padded_batch(model, form, rows)
    if form == "trees":
        return Collator.for_model(model)(tree_packs(rows))
    labelled = [
        {"input_ids": row["input_ids"], "labels": labels_of(row)[0].tolist()} for row in rows
    ]
    return Collator.for_model(model)(ap.pack(labelled, 64, "sequential"))


def step(model, batch, autocasts=False):
    """The logits that the loss reads, in the order of the rows, and all gradients."""
    model.zero_grad()
    with torch.autocast(DEVICE.type, HALF) if autocasts else nullcontext():
        output = model(**batch)
    output.loss.backward()
    is_target = batch["labels"].cpu() != -100
    is_causal = GROUPS.get(model.config.model_type) != "Encoders"
    is_read = is_target.roll(-1, 1) if is_causal else is_target
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return {
        "logits": output.logits.detach().cpu()[is_read],
        "gradients": torch.cat([gradient.cpu().flatten() for gradient in gradients]),
    }


@cache
def enabled(family, dtype=HALF):
    """The tests share it, because its proof takes most of their time."""
    return enable_packing(load(family, dtype).to(DEVICE))


def references(model, side="right", autocasts=False):
    """The step of an unchanged model on padded rows: on the device, and in float32 on the CPU."""
    batch = padded_batch(model, side)
    unchanged = step(model.to(DEVICE), moved(batch), autocasts)
    return unchanged, step(model.cpu().float(), batch)


@cache
def references_of(family, side="right"):
    return references(load(family), side)


def packed_step(model, form, autocasts=False):
    batch = moved(batch_of(enable_packing(model), form))  # this starts a new report
    found = step(model, batch, autocasts)
    report = packing_report(model)
    assert (report.calls, report.skipped) == (1, {})
    return found
