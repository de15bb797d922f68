"""`enable_packing(trainer)` covers all its models, and keeps each step's gradient."""

import copy
import math

import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, ROOT, need

torch, transformers, trl, datasets = map(need, ("torch", "transformers", "trl", "datasets"))
from arrowpack.torch import disable_packing, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.trainers.trainer import enable_unless_done  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402
from tests.torch.trainers.settings import QUIET_ON_CPU  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
SETTINGS = QUIET_ON_CPU | {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-3}
SETTINGS |= {"per_device_train_batch_size": 4}
PROMPTS = [f"{number} " + "the lamp is on and off " * (1 + number % 2) for number in range(16)]


def tokenizer():
    folder = ROOT / "tests" / "storage" / "release-0.2" / "text" / "tokenizer"
    return transformers.AutoTokenizer.from_pretrained(folder, pad_token="<E>")


def model_for(tokenizer, family="llama"):
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny_model(family, vocab_size=len(tokenizer), max_position_embeddings=256, **ids)
    with torch.no_grad():  # so that completions differ in length
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
        model.lm_head.bias[tokenizer.eos_token_id] = 4
    return model


def losses(trainer):
    """Each step's loss and gradient norm."""
    steps = [step for step in trainer.state.log_history if "grad_norm" in step]
    return [step[name] for step in steps for name in ("loss", "grad_norm")]


def history(trainer):
    trainer.train()
    assert min(losses(trainer)[1::2]) > 0
    return losses(trainer)


def online_trainer(folder, kind="GRPO", family="llama", base=None, reward=None, **settings):
    words = tokenizer()
    settings = {"gradient_accumulation_steps": 4, "num_generations": 4} | settings
    settings = {"max_completion_length": 6} | settings
    trainer = (base or getattr(trl, f"{kind}Trainer"))(
        model := model_for(words, family),
        reward or (lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids]),
        getattr(trl, f"{kind}Config")(folder, **SETTINGS | settings),
        datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=words,
        reward_processing_classes=None if reward is None else words,
    )
    assert trainer.model is model
    return trainer


def report_of_same(make):
    expected, trainer = history(make()), enable_packing(make())
    assert history(trainer) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    return packing_report(trainer)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "num_iterations": 2},
        {"loss_type": "dr_grpo", "steps_per_generation": 2},
        {"kind": "RLOO", "beta": 0.0},
    ],
    ids=str,
)
def test_the_rollouts_of_a_prompt_share_a_micro_batch(tmp_path, settings):
    report = report_of_same(lambda: online_trainer(tmp_path, **settings))
    assert report.notes == ()
    assert report.computed < 0.45 * report.tokens


class OwnLoss(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) / inputs["completion_mask"].sum()


class CountsAdvantages(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) / (inputs["advantages"] > 0).sum().clamp(min=1)


class OwnInputs(trl.GRPOTrainer):
    def _prepare_inputs(self, batch):
        return dict(super()._prepare_inputs(batch))


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"loss_type": "bnpo"}, "the loss would change"),
        ({"top_entropy_quantile": 0.5}, "the loss would change"),
        ({"base": OwnLoss}, "the loss would change"),
        ({"base": CountsAdvantages}, "the loss would change"),
        ({"base": OwnInputs}, "an unknown way"),
        ({"gradient_accumulation_steps": 1, "steps_per_generation": 4}, "another optimiser step"),
    ],
    ids=str,
)
def test_elsewhere_the_order_stays_and_the_report_says_why(tmp_path, settings, why):
    report = report_of_same(lambda: online_trainer(tmp_path, **settings))
    [note] = report.notes
    assert why in note
    assert report.computed < report.cells


@pytest.mark.parametrize("quantile", [0.2, 0.99])
def test_a_quantile_of_entropies_never_passes_by_chance(tmp_path, quantile):
    """With two tokens in a micro-batch, both orders often select the same ones."""
    settings = {"top_entropy_quantile": quantile, "max_completion_length": 1, "max_steps": 12}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"num_generations": 2}
    expected = online_trainer(tmp_path, **settings)
    expected.train()
    trainer = enable_packing(online_trainer(tmp_path, **settings))
    trainer.train()
    assert losses(trainer) == pytest.approx(losses(expected), rel=1e-3, abs=1e-5)
    [note] = packing_report(trainer).notes
    assert "compares the rollouts" in note


class LaterBonus(transformers.TrainerCallback):
    """The bonus is a mean within each micro-batch."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, *_, **__):
        self.trainer.entropy_coef = 1.0


def test_a_loss_that_changes_between_two_steps_of_one_generation(tmp_path):
    def make():
        settings = {"gradient_accumulation_steps": 2, "steps_per_generation": 4}
        trainer = online_trainer(tmp_path, entropy_coef=1.0, **settings)
        trainer.entropy_coef = 0.0
        trainer.add_callback(LaterBonus(trainer))
        return trainer

    [note] = report_of_same(make).notes
    assert "the loss would change" in note


def dpo_trainer(folder, prepare=lambda model: model, **settings):
    words = tokenizer()
    pairs = {"prompt": PROMPTS, "chosen": ["on"] * 16, "rejected": ["off and on"] * 16}
    return trl.DPOTrainer(
        model := prepare(model_for(words)),
        copy.deepcopy(model),
        trl.DPOConfig(folder, **SETTINGS | settings),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=words,
    )


def test_the_reference_packs_too_and_training_ends_with_the_report(tmp_path, capsys):
    report = report_of_same(lambda: dpo_trainer(tmp_path))
    assert (report.calls, report.skipped) == (4, {})
    assert capsys.readouterr().err.count(f"arrowpack: {report}") == 1


@pytest.mark.parametrize(
    ("prepare", "settings", "is_packed"),
    [
        (lambda model: model, {}, True),
        (lambda model: model, {"bf16": True}, False),
        (lambda model: model.bfloat16(), {}, False),
        (lambda model: enable_packing(model.bfloat16()), {}, True),
    ],
    ids=["float32", "autocast", "bf16", "bf16, enabled first"],
)
def test_dpo_with_a_precomputed_reference_starts_at_log_2(tmp_path, prepare, settings, is_packed):
    trainer = dpo_trainer(tmp_path, prepare, precompute_ref_log_probs=True, **settings)
    assert history(enable_packing(trainer))[0] == pytest.approx(math.log(2), abs=1e-4)
    report = packing_report(trainer)
    assert (report.computed < report.tokens) == is_packed
    assert ("precompute_ref_log_probs" in str(report)) != is_packed


class MeanOfRow(transformers.LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask, **_):
        states = self.model(input_ids, attention_mask, use_cache=False).last_hidden_state
        return transformers.modeling_outputs.SequenceClassifierOutput(
            logits=self.score(states.mean(1))
        )


@pytest.mark.parametrize("kind", [transformers.LlamaForSequenceClassification, MeanOfRow])
def test_a_reward_model_is_packed_unless_its_head_may_read_padding(tmp_path, kind):
    model_for(tokenizer()).save_pretrained(tmp_path / "reward")

    def make():
        torch.manual_seed(0)
        reward = kind.from_pretrained(tmp_path / "reward", num_labels=1)
        reward.config.use_cache = False
        rewards.append(reward)
        return online_trainer(tmp_path, reward=reward)

    rewards = []
    report_of_same(make)
    report = packing_report(rewards[-1])
    assert report.calls == 2
    assert (report.computed < report.tokens) == (kind is not MeanOfRow)


def test_a_compiled_reward_model_is_found(tmp_path):
    trainer = online_trainer(tmp_path)
    reward = transformers.LlamaForSequenceClassification(copy.deepcopy(trainer.model.config))
    trainer.reward_funcs = [*trainer.reward_funcs, torch.compile(reward)]
    enable_packing(trainer)
    assert packing_report(reward).calls == 0  # it has no report unless it is enabled


def test_the_reference_of_grpo_is_packed_when_it_scores_rollouts(tmp_path):
    report = report_of_same(lambda: online_trainer(tmp_path, beta=0.1))
    assert (report.calls, report.skipped) == (16, {})


def test_disable_packing_undoes_all_of_it(tmp_path, capsys):
    trainer = online_trainer(tmp_path)
    names = {*vars(trainer)}
    disable_packing(enable_packing(enable_packing(trainer)))
    assert {*vars(trainer)} == names
    trainer.train()
    assert "arrowpack" not in capsys.readouterr().err
    with pytest.raises(ap.ArrowpackError, match="no report"):
        packing_report(trainer)


def test_run_leaves_a_disabled_reference_alone_and_packs_the_policy(tmp_path):
    trainer = dpo_trainer(tmp_path)
    disable_packing(trainer.ref_model)
    enable_unless_done(trainer)
    trainer.train()
    report = packing_report(trainer)
    assert (report.calls, report.skipped) == (2, {})


def test_a_model_from_model_init_packs(tmp_path):
    rows = [{"input_ids": [5] * 20 + [n], "labels": [5] * 20 + [n]} for n in range(8)]
    arguments = transformers.TrainingArguments(tmp_path, **SETTINGS)
    trainer = transformers.Trainer(
        None, arguments, None, rows, model_init=lambda: tiny_model("llama")
    )
    enable_packing(trainer).train()
    assert packing_report(trainer).computed == 2 * 24


def test_a_model_that_takes_no_tokens_trains_as_before(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
    rows = [{"pixel_values": torch.ones(3, 16, 16), "labels": 1}] * 8
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, **SETTINGS), None, rows
    )
    with pytest.warns(ap.ArrowpackWarning, match="as it was"):
        enable_packing(trainer)
    assert trainer.train().training_loss > 0
