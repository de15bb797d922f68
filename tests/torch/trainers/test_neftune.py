"""On packs, NEFTune gives each sequence the noise that it gets alone."""

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, need

torch, transformers, datasets = map(need, ("torch", "transformers", "datasets"))
from transformers.integrations.neftune import activate_neftune  # noqa: E402

from arrowpack.torch import Collator, enable_packing, packing_report, split_sequences  # noqa: E402
from tests.torch.families import SEQ2SEQ, tiny_model  # noqa: E402
from tests.torch.trainers.on_packs import llama, packed_loss, plain, sft  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
START = [5, 6, 7, 8, 9, 10, 11, 12]
IDS = [START + np.random.default_rng(n).integers(20, 90, n).tolist() for n in (1, 40, 4, 17, 2)]
PACKS = ap.pack({"input_ids": IDS}, 64, "sequential")
ALPHA = 5.0
ALONE = pytest.approx([ALPHA / (len(ids) * 64) ** 0.5 for ids in IDS], rel=0.03)
"""The largest noise in each sequence, as the paper defines it."""


def largest_noise(model, batch, call=None):
    inputs = {name: batch[name] for name in batch if name != "sequence_ids"}
    output = (model if call is None else call)(**inputs, output_hidden_states=True)
    embedded = output.hidden_states[0]
    noise = embedded - model.get_input_embeddings().weight[batch["input_ids"]]
    return [part.abs().max().item() for part in split_sequences(noise, batch)]


@pytest.mark.parametrize("options", [{}, {"seq_length": 64}, {"mask": True}], ids=str)
@pytest.mark.parametrize("is_enabled", [True, False])
def test_each_sequence_gets_its_own_noise_in_any_form(is_enabled, options):
    model = tiny_model("llama")
    model = enable_packing(model) if is_enabled else model
    batch = Collator.for_model(model, sequence_ids=True, **options)(PACKS)
    activate_neftune(model.train(), ALPHA)
    embedding = model.get_input_embeddings()
    before = {*vars(embedding)}, dict(embedding._forward_hooks)
    assert largest_noise(model, batch) == ALONE
    assert ({*vars(embedding)}, embedding._forward_hooks) == before
    if is_enabled and "mask" not in options:
        assert packing_report(model).kernels == {"attention in buckets": 1}
    assert largest_noise(model.eval(), batch) == [0] * len(IDS)


def test_a_compiled_model_gets_it_too():
    model = enable_packing(tiny_model("llama", num_hidden_layers=1))
    collator = Collator.for_model(model, sequence_ids=True)
    activate_neftune(model.train(), ALPHA)
    compiled = torch.compile(model, backend="eager")
    assert largest_noise(model, collator(PACKS), compiled) == ALONE
    backwards = collator(ap.pack({"input_ids": IDS[::-1]}, 64, "sequential"))
    assert largest_noise(model, backwards, compiled)[::-1] == ALONE
    assert packing_report(model).kernels == {"attention in buckets": 2}


def trainer_of(folder, model, collator, packs=PACKS):
    settings = {"neftune_noise_alpha": ALPHA, "train_sampling_strategy": "sequential"}
    return plain(folder, model, collator, datasets.Dataset.from_dict(packs), **settings)


@pytest.mark.parametrize("has_lora", [False, True])
def test_trainers_setting_needs_a_collator_from_for_model(tmp_path, has_lora):
    model = enable_packing(tiny_model("llama"))
    with pytest.raises(ap.ArrowpackError, match=r"neftune_noise_alpha.*for_model"):
        trainer_of(tmp_path, tiny_model("llama"), Collator(flatten=True)).train()

    clean, seen = model.get_input_embeddings().weight[sum(IDS, [])].detach(), []  # noqa: RUF017
    model.model.layers[0].register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    collator = Collator.for_model(model)
    if has_lora:
        peft = need("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    trainer_of(tmp_path, model, collator).train()
    noise = (seen[-1] - clean).abs().split([len(ids) for ids in IDS])
    assert [part.max().item() for part in noise] == ALONE
    assert packing_report(model).kernels == {"attention in buckets": 1}


def test_another_collator_on_packs_is_refused(tmp_path):
    collator = need("trl").trainer.sft_trainer.DataCollatorForLanguageModeling(0)
    trainer = enable_packing(trainer_of(tmp_path, tiny_model("llama"), collator))
    trainer.args.remove_unused_columns = False
    with pytest.raises(ap.ArrowpackError, match=r"neftune_noise_alpha.*for_model"):
        trainer.train()


def test_packs_that_trl_makes_itself_keep_the_noise_that_they_have_without_arrowpack(tmp_path):
    rows = datasets.Dataset.from_dict({"input_ids": IDS})
    settings = {"packing": True, "max_length": 128, "neftune_noise_alpha": ALPHA}
    trainer = sft(tmp_path, llama(), None, rows, pad_to_multiple_of=None, **settings)
    embedding, sizes = trainer.model.get_input_embeddings(), []
    clean = embedding.weight.detach().clone()
    enable_packing(trainer)

    def measure(_module, given):
        sizes.append(torch.cdist(given[0][0], clean, p=np.inf).min(1).values.max().item())

    trainer.model.model.layers[0].register_forward_pre_hook(measure)
    packed_loss(trainer)
    assert sizes[-1] == pytest.approx(ALPHA / (sum(map(len, IDS)) * 64) ** 0.5, rel=0.03)


def test_a_trainer_that_adds_its_noise_in_an_unknown_way_is_refused(tmp_path, monkeypatch):
    model = tiny_model("llama")
    monkeypatch.setattr("transformers.trainer.activate_neftune", lambda *_: None)
    with pytest.raises(ap.ArrowpackError, match=r"has no transformers\..*neftune"):
        trainer_of(tmp_path, model, Collator.for_model(model)).train()


def test_an_encoder_decoder_is_refused_until_its_rows_are_padded(tmp_path):
    packs = ap.pack({"input_ids": IDS, "labels": IDS}, 64, budgets={"labels": 64})
    model = tiny_model("t5", SEQ2SEQ)
    with pytest.raises(ap.ArrowpackError, match=r"neftune_noise_alpha.*packed=False"):
        trainer_of(tmp_path, model, Collator.for_model(model), packs).train()
    model = tiny_model("t5", SEQ2SEQ)
    collator = Collator.for_model(model, packed=False)
    loss = trainer_of(tmp_path, model, collator, packs).train().training_loss
    unguarded = trainer_of(tmp_path, tiny_model("t5", SEQ2SEQ), collator, packs)
    unguarded.args.remove_unused_columns = False
    assert loss == pytest.approx(unguarded.train().training_loss, abs=1e-5)
