"""Trains with a host's own command, with and without `arrowpack run`. See scripts/check-hosts."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = Path(__file__).parents[1] / "storage" / "release-0.2" / "text" / "tokenizer"
PROMPT = "Read the list, and name its first number. " * 2
ROWS = [
    {
        "prompt": f"{PROMPT}{list(range(number, 2 * number + 3))}",
        "chosen": f" It is {number}." + " Yes." * (number % 5),
        "rejected": " I don't know.",
    }
    for number in range(16)
]
OFFLINE = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HF": "1",
    "WANDB_MODE": "disabled",
}
COMMON = {
    "output_dir": "out",
    "max_steps": 3,
    "save_steps": 3,
    "logging_steps": 1,
    "learning_rate": 0.001,
    "bf16": False,
    "fp16": False,
}
TRAINER = COMMON | {"per_device_train_batch_size": 4, "report_to": "none", "use_cpu": True}


def write_inputs(folder, host):
    """A random model, and the rows in each host's form."""
    import torch
    import transformers

    load = transformers.AutoTokenizer.from_pretrained
    # On a CPU, TRL's loss is slow for a real vocabulary.
    tokenizer = load(TINY, pad_token="<E>") if host.startswith("trl") else load(SMOL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos")}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.1, **sizes, **tokens
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    alpaca = [{"instruction": row["prompt"], "input": "", "output": row["chosen"]} for row in ROWS]
    texts = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    for name, rows in {"pairs": ROWS, "alpaca": alpaca, "texts": texts}.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "dataset_info.json").write_text('{"alpaca": {"file_name": "alpaca/train.jsonl"}}')
    (folder / "rewards.py").write_text(
        "def length(completions, **_):\n    return [len(text) / 10 for text in completions]\n"
    )


TRL = TRAINER | {"model_name_or_path": "model", "dtype": "float32"}
GRPO = {"reward_funcs": ["rewards.length"], "num_generations": 4, "max_completion_length": 6}
HOSTS = {
    "trl sft": ("trl sft --config config.yaml", TRL | {"dataset_name": "texts"}),
    "trl dpo": ("trl dpo --config config.yaml", TRL | {"dataset_name": "pairs"}),
    "trl grpo": (
        "trl grpo --config config.yaml",
        TRL | GRPO | {"dataset_name": "pairs", "gradient_accumulation_steps": 2},
    ),
    "llamafactory": (
        "llamafactory-cli train config.yaml",
        TRAINER
        | {"model_name_or_path": "model", "stage": "sft", "do_train": True, "template": "smollm"}
        | {"finetuning_type": "lora", "dataset": "alpaca", "dataset_dir": "."},
    ),
    "swift": (
        "swift sft config.yaml",
        TRAINER
        | {"model": "model", "model_type": "llama", "template": "default", "lora_dropout": 0.0}
        | {"dataset": "alpaca/train.jsonl", "torch_dtype": "float32", "check_model": False},
    ),
    "axolotl": (
        "axolotl train config.yaml --launcher python",
        COMMON
        | {"base_model": "model", "micro_batch_size": 4, "gradient_accumulation_steps": 1}
        | {"datasets": [{"path": "alpaca/train.jsonl", "ds_type": "json", "type": "alpaca"}]}
        | {"sequence_len": 256, "optimizer": "adamw_torch", "seed": 0, "float32": True},
    ),
}


def train(host, folder, prefix=(), launcher=None):
    """Each step's loss and gradient norm, and what the command wrote to stderr."""
    command, config = HOSTS[host]
    output = f"out-{len(prefix)}"
    (folder / "config.yaml").write_text(json.dumps(config | {"output_dir": output}))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*prefix, *(launcher or command).split()],
        cwd=folder,
        env=os.environ | OFFLINE | {"PATH": path, "HF_DATASETS_CACHE": str(folder / "cache")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    state = next((folder / output).rglob("trainer_state.json"))
    steps = [step for step in json.loads(state.read_text())["log_history"] if "grad_norm" in step]
    return [step[name] for step in steps for name in ("loss", "grad_norm")], done.stderr


def compare(host, folder, launcher=None):
    """The report's line of totals."""
    write_inputs(folder, host)
    expected, _ = train(host, folder, launcher=launcher)
    found, told = train(host, folder, ["arrowpack", "run"], launcher)
    assert len(found) == 6
    assert min(found[1::2]) > 0
    for ours, right in zip(found, expected, strict=True):
        assert math.isclose(ours, right, rel_tol=1e-3, abs_tol=1e-4), (found, expected)
    [(line, computed, tokens)] = re.findall(r"(Computed (\S+) of .* held (\S+) real tokens)", told)
    assert int(computed.replace(",", "")) < int(tokens.replace(",", "")), told
    return line


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(f"{sys.argv[1]}: equal losses. {compare(sys.argv[1], Path(temporary))}.")
