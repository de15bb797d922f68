"""TRL's unchanged trainers on a hybrid and on a vision model, with LoRA and checkpointing."""

import numpy as np
import pytest

from tests.helpers import ONLY_OURS, examples, need

torch, transformers, trl, datasets = map(need, ("torch", "transformers", "trl", "datasets"))
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from tests.torch.families import VISION, tiny_model  # noqa: E402
from tests.torch.trainers.test_whole_trainer import PROMPTS, SETTINGS, history, model_for, tokenizer  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<E>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def hybrid():
    words = tokenizer()
    columns = {"prompt": PROMPTS, "chosen": ["on"] * 16, "rejected": ["off and on"] * 16}
    return model_for(words, "qwen3_5_text"), words, columns


def vision():
    words = tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(pixels, words, 4, "full", TEMPLATE)
    model = tiny_model("llava", VISION, image_token_index=processor.image_token_id)
    model.resize_token_embeddings(len(words), mean_resizing=False)
    model.generation_config.suppress_tokens = [processor.image_token_id]
    random = np.random.default_rng(0)
    arrays = random.integers(0, 255, (16, 8, 8, 3), np.uint8)
    columns = {
        "images": [[need("PIL.Image").fromarray(array)] for array in arrays],
        "prompt": [[{"role": "user", "content": text}] for text in PROMPTS],
        "chosen": [[{"role": "assistant", "content": "on"}]] * 16,
        "rejected": [[{"role": "assistant", "content": "off and on"}]] * 16,
    }
    return model, processor, columns


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("parts", [hybrid, vision])
def test_the_recipe_has_the_losses_of_a_run_without_it(parts, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [code] = (
        text
        for text in examples("docs/reference/training.md", "`enable_packing`")
        if f"= {kind}Trainer(" in text
    )

    def trainer(line):
        model, processor, columns = parts()
        if kind != "DPO":
            columns["completion"] = columns.pop("chosen")
            del columns["rejected"]
        peft, settings = need("peft"), SETTINGS | {"activation_checkpointing": True}
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        if kind == "GRPO":
            settings |= {"num_generations": 4, "max_completion_length": 6}
            settings |= {"gradient_accumulation_steps": 2}
        scope = {
            "model": peft.get_peft_model(model, lora),
            "tokenizer": processor,
            "dataset": datasets.Dataset.from_dict(columns),
            "reward": lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids],
        }
        scope |= {"settings": settings, "enable_packing": line, "reference": None}
        exec(code, scope)
        return scope["trainer"]

    expected = history(trainer(lambda unchanged: unchanged))
    ours = trainer(enable_packing)
    assert history(ours) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    report = packing_report(ours)
    assert (report.skipped, report.notes) == ({}, ())
    assert report.computed <= report.tokens * (1 if kind == "SFT" else 0.7)
