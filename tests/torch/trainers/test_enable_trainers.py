"""The recipes of docs/reference/training.md train as they do without the line."""

import copy
import json

import pytest

from tests.helpers import ONLY_OURS, examples, need, on_ranks, shared
from tests.text.chats import GPT2, load, read_rows

torch, transformers, datasets = need("torch"), need("transformers"), need("datasets")
from arrowpack.torch import enable_packing  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402
from tests.torch.padded import counting  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(*ONLY_OURS),
]
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "report_to": "none",
    "save_strategy": "no",
}


OTHER_RECIPES = [
    """
from trl import KTOConfig, KTOTrainer
arguments = KTOConfig("out", **settings)
trainer = KTOTrainer(model, reference, arguments, train_dataset=dataset, processing_class=tokenizer)
enable_packing(trainer)
""",
    """
from trl import RewardConfig, RewardTrainer
arguments = RewardConfig("out", **settings)
trainer = RewardTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
enable_packing(trainer)
""",
    """
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
arguments = SentenceTransformerTrainingArguments("out", **settings)
trainer = SentenceTransformerTrainer(model, arguments, dataset, loss=loss)
enable_packing(trainer)
""",
]


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = read_rows(shared("text/gsm8k_preference.jsonl"))[:12]
    sides = ("chosen", "rejected")
    return [
        {"prompt": row["prompt"][:90].strip(), **{side: " " + row[side][:40] for side in sides}}
        for row in rows
    ]


def assert_trains_alike(name, make_scope):
    recipes = [*examples("docs/reference/training.md", "`enable_packing`"), *OTHER_RECIPES]
    code = next(recipe for recipe in recipes if f"= {name}(" in recipe)

    def train(line):
        scope = {"settings": SETTINGS, "enable_packing": line} | make_scope()
        scope["reference"] = copy.deepcopy(scope["model"])
        exec(code, scope)
        with counting(scope["model"]) as counts:
            scope["trainer"].train()
        steps = [step for step in scope["trainer"].state.log_history if "loss" in step]
        return sum(counts), [step[key] for step in steps for key in ("loss", "grad_norm")]

    (cells, expected), (tokens, found) = train(lambda model: model), train(enable_packing)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert len(found) == 6
    assert min(found[1::2]) > 0
    assert tokens < cells


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward", "GRPO"])
def test_a_trainer_of_trl(pairs, name):
    need("trl")
    tokenizer = copy.deepcopy(load(GPT2))
    tokenizer.pad_token = tokenizer.eos_token
    unpaired = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in pairs
        for side in ("chosen", "rejected")
    ]

    def scope():
        model = tiny_model("llama", vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
        found = {
            "dataset": datasets.Dataset.from_list(unpaired if name in ("SFT", "KTO") else pairs)
        }
        if name == "Reward":
            model.config.num_labels = 1
            model = transformers.AutoModelForSequenceClassification.from_config(model.config)
        if name == "GRPO":
            found["settings"] = SETTINGS | {"num_generations": 2, "max_completion_length": 8}
            found["reward"] = lambda completions, **_: [len(text) / 10 for text in completions]
        return found | {"model": model, "tokenizer": tokenizer}

    assert_trains_alike(f"{name}Trainer", scope)


def test_the_trainer_of_sentence_transformers(pairs):
    sentence_transformers = need("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def scope():
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = sentence_transformers.SentenceTransformer(
            "sentence-transformers/all-MiniLM-L6-v2", device="cpu", config_kwargs=no_dropout
        )
        return {
            "model": model,
            "dataset": datasets.Dataset.from_list(pairs),
            "loss": MultipleNegativesRankingLoss(model),
            "settings": SETTINGS | {"learning_rate": 1e-5},
        }

    assert_trains_alike("SentenceTransformerTrainer", scope)


def test_ddp_and_fsdp2_give_the_gradients_of_the_plain_model():
    ranks = on_ranks(2, "-m", "tests.torch.sharded_ranks")
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr + ranks[1].stderr
    for rank in ranks:
        gaps = json.loads(rank.stdout.splitlines()[-1])
        assert max(gaps.values()) < 1e-5, gaps
