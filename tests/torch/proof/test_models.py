"""Real models can't tell packed sequences from ones that they get one by one."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, examples, need, shared

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator  # noqa: E402
from tests.torch.families import reloaded  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(*ONLY_OURS),
]

SEQUENCES = [np.random.default_rng(n).integers(3, 60, n).tolist() for n in (7, 2, 11, 1, 5, 9)]
PADDINGS = {
    "plain": {},
    "pad": {"pad": True},
    "align": {"align": 4},
    "both": {"pad": True, "align": 4},
}
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}


def model_of(family, attention="sdpa", vocab_size=64, **more):
    """With weights large enough that attending to another sequence shows."""
    torch.manual_seed(0)
    sizes = {
        "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
        "bert": {"intermediate_size": 48},
        "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.1},
    }.get(family, GROUPED)
    tokens = {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **SMALL, **sizes, **tokens, **more)
    kind = (
        transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    )
    return reloaded(kind.from_config(config), attn_implementation=attention)


def results(model, logits, loss):
    model.zero_grad()
    loss.backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return {"logits": logits.detach(), "loss": loss.detach(), "gradients": torch.cat(gradients)}


def one_by_one(model, sequences, masks=None):
    logits, losses, targets = [], [], 0
    for number, sequence in enumerate(sequences):
        ids = torch.tensor([sequence])
        labels = ids.where(torch.tensor([masks[number]]) != 0, -100) if masks else ids.clone()
        labels[0, 0] = -100
        output, count = model(input_ids=ids, labels=labels), (labels != -100).sum()
        logits.append(output.logits[0])
        losses += [output.loss * count] if count else []
        targets += count
    return results(model, torch.cat(logits), sum(losses) / targets)


def differences(model, collator, naive=False, **padding):
    table = pa.table({"input_ids": SEQUENCES})
    rows = ap.pack(table, 20, "sequential", pad_values={"input_ids": 0}, **padding).to_pylist()
    batch, real = collator(rows), []
    for row in rows:
        real += row.get("segment_ids", [1] * len(row["input_ids"]))
        real += [0] * (
            0 if collator.flatten else batch["input_ids"].shape[1] - len(row["input_ids"])
        )
    output = model(**({name: batch[name] for name in ("input_ids", "labels")} if naive else batch))
    packed = results(model, output.logits.flatten(0, 1)[torch.tensor(real) > 0], output.loss)
    return [
        (packed[name] - alone).abs().max() for name, alone in one_by_one(model, SEQUENCES).items()
    ]


def assert_isolated(model, collator, **padding):
    assert all(gap < 1e-5 for gap in differences(model, collator, **padding))
    assert all(gap > 1e-4 for gap in differences(model, collator, naive=True, **padding))


@pytest.mark.parametrize("flatten", [True, False], ids=["flat", "masked"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "bert"])
def test_logits_loss_and_gradients_agree(family, attention, padding, flatten):
    collator = Collator(flatten=flatten, causal=family != "bert")
    assert_isolated(model_of(family, attention), collator, **PADDINGS[padding])


@pytest.mark.parametrize(
    "family", ["mistral", "qwen3", "gemma2", "phi3", "olmo2", "gpt_neox", "opt"]
)
def test_more_families(family):
    assert_isolated(model_of(family, "eager"), Collator(flash_attention=True))


@pytest.fixture(
    params=[[], ["--pad", "--align", 8, "--pad-values", "input_ids=0"]], ids=["plain", "padded"]
)
def gsm8k(cli, tmp_path, monkeypatch, request):
    """Packs one batch into `packed/`. Gives a model, and its loss with and without the masks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = pq.read_table(shared("tokens/gsm8k_gpt2.parquet"))[:12]
    pq.write_table(rows, "rows.parquet")
    assert cli("pack", "rows.parquet", "packed", "--seq-length", 512, *request.param).code == 0
    model = model_of("llama", vocab_size=50257)
    ids, masks = rows["input_ids"].to_pylist(), rows["completion_mask"].to_pylist()
    return model, *(one_by_one(model, ids, given)["loss"].item() for given in (masks, None))


@pytest.mark.parametrize("recipe", ["Trainer(", "SFTTrainer(", "DataLoader("])
def test_the_guides_first_loss_is_the_unpacked_one(gsm8k, recipe):
    model, expected, _ = gsm8k
    losses = []
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    settings = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 3,
        "logging_steps": 1,
        "report_to": "none",
    }
    scope = {
        "model": model,
        "tokenizer": tokenizer,
        "settings": settings,
        "rank": 0,
        "world_size": 1,
        "log": losses.append,
    }
    setup, *recipes = examples("docs/reference/collator.md", "Recipes")
    exec(setup + next(code for code in recipes if f" {recipe}" in code), scope)
    if "trainer" in scope:
        losses = [entry["loss"] for entry in scope["trainer"].state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(expected, abs=1e-5)
    assert losses[2] < losses[0]


def test_the_trainers_default_arguments_train_only_the_answers(gsm8k):
    model, expected, with_prompts = gsm8k
    assert abs(expected - with_prompts) > 1e-4
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=1, report_to="none")
    dataset = need("datasets").load_dataset("./packed", split="train")
    trainer = transformers.Trainer(model, arguments, Collator.for_model(model), dataset)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_a_trl_script_trains_alike_with_only_its_import_changed(strategy, tmp_path):
    warnings.filterwarnings("ignore", "Truncating 3 of 18")
    trl = need("trl")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    dataset = need("datasets").Dataset.from_dict({"input_ids": SEQUENCES * 3})

    def loss(pack_dataset):
        settings = {"use_cpu": True, "bf16": False, "max_steps": 2, "report_to": "none"}
        return (
            trl.SFTTrainer(
                model_of("llama", vocab_size=len(tokenizer)),
                trl.SFTConfig(tmp_path, per_device_train_batch_size=2, **settings),
                train_dataset=pack_dataset(dataset, seq_length=10, strategy=strategy),
                processing_class=tokenizer,
            )
            .train()
            .training_loss
        )

    assert loss(ap.pack_dataset) == loss(trl.pack_dataset)
