"""Padded batches, and what a model gives on their real tokens."""

from contextlib import contextmanager

import numpy as np
import torch

from arrowpack.torch.engine.patch import patch_of
from arrowpack.torch.internals import backbone_of

_random = np.random.default_rng(0)
_SYSTEM, _FIRST, _SECOND, _OTHER = (_random.integers(5, 90, n).tolist() for n in (9, 8, 3, 21))
ROWS = [
    [*_SYSTEM, *_FIRST, 90, 91],
    _OTHER,
    [*_SYSTEM, *_SECOND],
    [*_SYSTEM, *_FIRST, 92, 93, 94, 95],
    _SYSTEM[:4],
    [*_OTHER[:2], 96, *_FIRST],
    [*_SYSTEM, *_SECOND],
    [97],
]
"""A tree three deep, with a row that is a prefix of others and one that is a copy."""
REAL = sum(map(len, ROWS))


def distinct(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def padded(model, side="right", rows=ROWS):
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    tensors = [torch.tensor(row) for row in rows]
    pad_rows = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad_rows(tensors, True, pad, side),
        "attention_mask": pad_rows([torch.ones_like(row) for row in tensors], True, 0, side),
    }


def with_labels(batch):
    """Only a real token predicts one."""
    mask = batch["attention_mask"]
    return batch | {"labels": batch["input_ids"].where((mask == 1) & (mask.cumsum(1) > 1), -100)}


def results(model, batch, **options):
    """Each output on the real tokens, and the gradients of the loss."""
    model.zero_grad()
    output, is_real = model(**batch, **options), batch["attention_mask"] == 1
    found = {}
    for name, value in output.items():
        for number, one in enumerate(value if isinstance(value, tuple) else [value]):
            if isinstance(one, torch.Tensor):
                found[f"shape of {name}", number] = torch.tensor(one.shape)
                if one.shape[:1] == (is_real.numel(),):
                    one = one.unflatten(0, is_real.shape)
                found[name, number] = one[is_real] if one.shape[:2] == is_real.shape else one
    if "loss" in output:
        output.loss.backward()
        found |= {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    return {name: one.detach().clone() for name, one in found.items()}


@contextmanager
def counting(model):
    """The number of tokens that each call of the model computes."""
    counts, embedding = [], backbone_of(model).get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel())):
        yield counts


def is_packing(model):
    return patch_of(model).rules is not None
