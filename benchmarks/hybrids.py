"""Steps on a hybrid model, and with images: random weights, CPU time, one thread, float32.

The widths are those of the real models. They have fewer layers and ids, to fit a CPU.
"""

from typing import Any

import numpy as np
import torch
import transformers

from arrowpack.torch import enable_packing
from benchmarks.measure import heading, row, target
from benchmarks.steps import VOCABULARY, Batch, compare, epoch, in_turns, padded, shuffled
from benchmarks.tight import lengths_of


def run(scale: float) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    hybrid()
    heading("Images", "Work", "Without `enable_packing`", "With it", "Faster by")
    model = qwen3_vl_2b(layers=4, tower_layers=4)
    compare("8 rollouts of 64 tokens after one image", model, rollouts(model.config), 3, 5, turns=1)
    torch.set_num_threads(threads)


def qwen3_5(layers: int) -> Any:
    """Qwen3.5-0.8B. Three of each four layers are gated DeltaNet."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": layers}
    attention = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    config = transformers.Qwen3_5TextConfig(vocab_size=VOCABULARY, **sizes, **attention, **linear)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def hybrid() -> None:
    """16 sequences at 8 quantiles of GSM8K's lengths, in two padded batches."""
    random = np.random.default_rng(0)
    lengths = np.quantile(lengths_of("GSM8K"), (np.arange(8) + 0.5) / 8).astype(int)
    equal = [random.integers(1, VOCABULARY, (2, length)) for length in lengths]
    sequences = shuffled(equal)
    batches = [padded(sequences[:8]), padded(sequences[8:])]
    plain, packing = qwen3_5(4), enable_packing(qwen3_5(4))
    works = {
        "padded": lambda: epoch(plain, batches),
        "equal": lambda: epoch(plain, [padded(list(batch)) for batch in equal]),
        "ours": lambda: epoch(packing, batches),
    }
    times = in_turns(works, 2)
    gain, of_ideal = times["padded"] / times["ours"], times["equal"] / times["ours"]
    target("hybrids: padded batches", gain >= 1.4, of_ideal >= 1)
    columns = "Padded", "Equal lengths", "With `enable_packing`", "Faster by", "Times equal lengths"
    heading("Qwen3.5 on GSM8K's lengths", *columns)
    row(*(f"{seconds:.1f} s" for seconds in times.values()), f"{gain:.2f}×", f"{of_ideal:.2f}×")


def qwen3_vl_2b(layers: int, tower_layers: int) -> Any:
    text = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": layers}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": VOCABULARY}
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
    vision |= {"depth": tower_layers, "out_hidden_size": 2048, "deepstack_visual_indexes": [1]}
    ids = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).train()


def rollouts(config: Any) -> Batch:
    """An image of 512 by 512 pixels gives 256 tokens, and the question has 32."""
    random = np.random.default_rng(0)
    prompt = np.r_[3, [config.image_token_id] * 256, random.integers(5, VOCABULARY, 32)]
    batch = padded([np.r_[prompt, random.integers(5, VOCABULARY, 64)] for _ in range(8)])
    batch["labels"][:, : len(prompt)] = -100
    pixels = torch.tensor(random.standard_normal((32 * 32, 3 * 2 * 16 * 16), np.float32))
    return batch | {
        "pixel_values": pixels.repeat(8, 1),
        "image_grid_thw": torch.tensor([[1, 32, 32]] * 8),
        "mm_token_type_ids": (batch["input_ids"] == config.image_token_id).long(),
    }
