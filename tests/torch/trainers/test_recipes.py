"""The recipes in the docs equal their unpacked versions, in loss and gradients."""

import copy
import warnings

import numpy as np
import pytest

from tests.helpers import ONLY_OURS, PADS_ROWS, examples, need, shared
from tests.text.chats import GPT2, load, read_rows

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import enable_packing  # noqa: E402
from tests.torch.families import SEQUENCES, tiny_model  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(*ONLY_OURS),
]


ON_TREES = {
    'group_by="pair")': 'group_by="pair", share_prefixes=True)',
    '"balanced", multiple_of=world_size)': "share_prefixes=True)",
}
"""The changes that the docs name for tree packs."""


def run(number, on_trees=False, **scope):
    setup, *recipes = examples("docs/reference/collator.md", "Per-sequence results")
    code = recipes[number]
    if on_trees:
        for old, new in ON_TREES.items():
            code = code.replace(old, new)
    exec(setup + code, scope)
    assert ("is_tree" in scope["batch"]) == on_trees
    return scope


def take_gradients(model):
    found = torch.cat(
        [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    )
    model.zero_grad()
    assert found.abs().max() > 1e-3
    return found


@pytest.mark.parametrize("on_trees", [False, True])
def test_dpo_has_the_loss_of_trl(tmp_path, on_trees):
    warnings.filterwarnings("ignore", "Attention on this batch costs")
    trl, tokenizer = need("trl"), copy.deepcopy(load(GPT2))
    tokenizer.pad_token = tokenizer.eos_token
    rows = read_rows(shared("text/gsm8k_preference.jsonl"))[:3]
    # TRL and arrowpack treat a token on the seam differently, so there must be none.
    rows = [
        {
            "prompt": row["prompt"].strip(),
            **{side: " " + row[side].strip() for side in ("chosen", "rejected")},
        }
        for row in rows
    ]
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
    reference = copy.deepcopy(model)
    reference.model.norm.weight.data *= 0.9
    pairs = need("datasets").Dataset.from_list(rows)
    reference_model = enable_packing(copy.deepcopy(reference)) if on_trees else reference
    models = {"model": model, "reference_model": reference_model}
    loss = run(0, on_trees, tokenizer=tokenizer, pairs=pairs[:], **models)["loss"]
    gradients = take_gradients(model)

    settings = {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
    }
    arguments = trl.DPOConfig(tmp_path, beta=0.1, max_length=None, **settings)
    trainer = trl.DPOTrainer(
        model, reference, arguments, train_dataset=pairs, processing_class=tokenizer
    )
    expected = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    assert abs(loss.item() - np.log(2)) > 0.01
    torch.testing.assert_close(gradients, take_gradients(model), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "mamba2"])
@pytest.mark.parametrize("on_trees", [False, True])
@PADS_ROWS
def test_a_grpo_step(family, on_trees):
    model, rng, rollouts, total = tiny_model(family), np.random.default_rng(0), [], 0
    for ids in map(torch.tensor, [ids for ids in SEQUENCES * 2 if len(ids) > 2]):
        logps = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
        old = logps.detach() + torch.tensor(rng.normal(0, 0.3, len(logps)), dtype=torch.float32)
        advantage, ratio = rng.normal(), (logps - old).exp()[2:]
        total -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
        mask = [0] * 3 + [1] * (len(ids) - 3)
        old = torch.cat([torch.zeros(3), old[2:]])
        rollouts.append(
            {"input_ids": ids, "completion_mask": mask, "old_logps": old, "advantage": advantage}
        )
    expected_loss = total / sum(sum(rollout["completion_mask"]) for rollout in rollouts)
    expected_loss.backward()
    expected = take_gradients(model)

    if on_trees:
        enable_packing(model)
    losses, backward = [], torch.Tensor.backward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.Tensor, "backward", lambda loss: losses.append(loss.item()) or backward(loss)
        )
        for rank in range(2):
            run(1, on_trees, model=model, rollouts=rollouts, rank=rank, world_size=2)
    assert len(losses) == (3 if on_trees else 4)
    assert sum(losses) == pytest.approx(expected_loss.item(), abs=1e-5)
    torch.testing.assert_close(take_gradients(model), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_embeddings_come_back_in_input_order(family):
    encoder, sequences = tiny_model(family, "Encoders").base_model, [[], *SEQUENCES]
    found = run(2, encoder=encoder, sequences=sequences)["embeddings"]
    weights = torch.randn(found.shape, generator=torch.manual_seed(0))
    (found * weights).sum().backward()
    gradients = take_gradients(encoder)

    alone = [encoder(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in SEQUENCES]
    expected = torch.stack([torch.zeros_like(alone[0]), *alone])
    (expected * weights).sum().backward()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients, take_gradients(encoder), atol=1e-4, rtol=1e-3)
