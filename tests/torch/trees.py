"""Random trees of sequences, their tree packs, and what a model gives on each sequence alone."""

import numpy as np
import torch

from arrowpack.torch import Collator, sequence_logprobs, split_sequences
from tests.torch.families import assert_same, gradients


def random_rows(seed, count=9):
    """Each row starts like an earlier one. Some are copies, or prefixes of others."""
    random = np.random.default_rng(seed)
    sequences = [random.integers(5, 90, 14).tolist()]
    while len(sequences) < count:
        earlier = sequences[random.integers(len(sequences))]
        kept = random.choice([len(earlier), *random.integers(0, len(earlier), 2)])
        added = random.choice([0, 1, 3, 7, 12])
        if 2 <= kept + added <= 40:
            sequences.append(earlier[:kept] + random.integers(5, 90, added).tolist())
    rows = []
    for ids in sequences:
        targets = random.integers(1, min(len(ids), 6))
        mask = [0] * (len(ids) - targets) + [1] * targets
        rows.append({"input_ids": ids, "completion_mask": mask})
    return sorted(rows, key=lambda row: row["input_ids"])


def tree_pack(rows):
    """One tree pack of these rows, in their order."""
    names = "tree_input_ids", "completion_mask", "position_ids", "seq_lengths", "prefix_lengths"
    pack = {name: [] for name in names}
    before = []
    for row in rows:
        ids, mask = row["input_ids"], row["completion_mask"]
        prefix = mask.index(1) - 1
        while ids[:prefix] != before[:prefix]:
            prefix -= 1
        pack["tree_input_ids"] += ids[prefix:]
        pack["completion_mask"] += mask[prefix:]
        pack["position_ids"] += range(prefix, len(ids))
        pack["seq_lengths"].append(len(ids) - prefix)
        pack["prefix_lengths"].append(prefix)
        before = ids
    return pack


def tree_packs(rows, size=5):
    return [tree_pack(rows[start : start + size]) for start in range(0, len(rows), size)]


ROWS = random_rows(0)
PACKS = tree_packs(ROWS)


def labels_of(row):
    return torch.tensor([row["input_ids"]]).where(torch.tensor(row["completion_mask"]) == 1, -100)


def separately(model, rows):
    """The logits of each row, its summed log-probability, and the mean loss of all targets."""
    logits = []
    sums = []
    for row in rows:
        logits.append(model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0])
        loss = torch.nn.functional.cross_entropy(
            logits[-1][:-1].float(), labels_of(row)[0, 1:], reduction="sum"
        )
        sums.append(-loss)
    sums = torch.stack(sums)
    return logits, sums, -sums.sum() / sum(sum(row["completion_mask"]) for row in rows)


def without_ids(batch):
    return {name: value for name, value in batch.items() if name != "sequence_ids"}


def assert_right_on_trees(model, plain, rows=ROWS, collator=None, packs=None, **options):
    """`model` on tree packs has the results and gradients that `plain` has on separate rows."""
    collator = collator or Collator.for_model(model, sequence_ids=True)
    batch = collator(packs or tree_packs(rows))
    assert batch["is_tree"]
    output = model(**without_ids(batch), **options)
    assert output.logits.shape[:2] == batch["input_ids"].shape

    logits, sums, loss = separately(plain, rows)
    for found, whole in zip(split_sequences(output.logits, batch), logits, strict=True):
        assert_same(found, whole[-len(found) :])
    assert_same(sequence_logprobs(output.logits, batch), sums)
    assert_same(output.loss, loss)
    model.zero_grad()
    output.loss.backward()  # a reentrant checkpoint has no `autograd.grad`
    for name, expected in gradients(plain, loss).items():
        found = model.get_parameter(name).grad
        assert_same(torch.zeros_like(expected) if found is None else found, expected)
