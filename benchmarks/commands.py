"""`enable_packing` on whole trainers, and `arrowpack run`."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import trl

from arrowpack.cli.startup import sitecustomize
from arrowpack.torch import enable_packing, packing_report
from benchmarks.measure import best_in_turns, heading, ms, require, row, target
from benchmarks.steps import small_model
from benchmarks.tight import DATA
from benchmarks.trainers import small_tokenizer

SETTINGS = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
SETTINGS |= {"per_device_train_batch_size": 8, "logging_steps": 1, "disable_tqdm": True}
TIMED = """
import sys, time
if any(word.endswith("dpo.py") for word in sys.orig_argv):
    import transformers

    def timed(self, *args, step=transformers.Trainer.training_step, **kwargs):
        started = time.process_time()
        loss = step(self, *args, **kwargs)
        print("STEP", time.process_time() - started, loss.item(), flush=True)
        return loss

    transformers.Trainer.training_step = timed
"""
"""A `sitecustomize` that prints the CPU time and the loss of each step."""


def run(scale: float) -> None:
    lines = (DATA / "text/gsm8k_preference.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    examples = "".join(f"{pair['prompt']}\n{pair['chosen']}\n\n" for pair in rows[-3:])
    pairs = [{**pair, "prompt": f"{examples}{pair['prompt']}\n"} for pair in rows[:24]]
    tokenizer = small_tokenizer([text for pair in rows for text in pair.values()])
    with tempfile.TemporaryDirectory() as folder:
        grpo(folder, tokenizer, pairs)
        dpo(Path(folder), tokenizer, pairs)
    start_up()


def grpo(folder: str, tokenizer: Any, pairs: list[Any]) -> None:
    def report(of_trainer: bool) -> Any:
        rollouts = {"num_generations": 8, "max_completion_length": 8, "save_strategy": "no"}
        trainer = trl.GRPOTrainer(
            small_model(hidden_size=72, intermediate_size=192),
            lambda completions, **_: [len(text) / 10 for text in completions],
            trl.GRPOConfig(
                folder, max_steps=1, gradient_accumulation_steps=8, **rollouts | SETTINGS
            ),
            datasets.Dataset.from_list(pairs),
            processing_class=tokenizer,
        )
        enable_packing(trainer if of_trainer else trainer.model)
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
        return packing_report(trainer)

    model = report(of_trainer=False)
    trainer = report(of_trainer=True)
    share = trainer.computed / trainer.cells
    target("commands: GRPO's computed tokens", share < 0.2)
    columns = "Cells", "Computed, with `enable_packing(model)`", "With `(trainer)`", "Share"
    heading("GRPO's update: 8 rollouts of 8 tokens, accumulation 8", *columns)
    row(*(f"{n:,}" for n in (trainer.cells, model.computed, trainer.computed)), f"{share:.1%}")


def dpo(folder: Path, tokenizer: Any, pairs: list[Any]) -> None:
    small_model().save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "pairs").mkdir()
    (folder / "pairs" / "train.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    inputs = {"model_name_or_path": "model", "dataset_name": "pairs", "dtype": "float32"}
    config = SETTINGS | inputs | {"output_dir": "out", "num_train_epochs": 1}
    (folder / "dpo.yaml").write_text(json.dumps(config))
    (folder / "sitecustomize.py").write_text(TIMED)
    paths = {"PYTHONPATH": str(folder), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    def steps(*prefix: str) -> tuple[list[float], float]:
        command = [*prefix, "trl", "dpo", "--config", "dpo.yaml"]
        env = os.environ | paths | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        require(done.returncode == 0, done.stderr)
        found = [line.split() for line in done.stdout.splitlines() if line.startswith("STEP")]
        return [float(step[1]) for step in found], sum(float(step[2]) for step in found)

    slow, expected = steps()
    fast, loss = steps("arrowpack", "run")
    require(abs(loss - expected) < 1e-3, f"the losses {loss} and {expected}")
    target("commands: trl dpo", sum(slow) >= 2 * sum(fast), sum(slow) >= 3 * sum(fast))
    heading("CPU time", "Steps", "`trl dpo`", "`arrowpack run trl dpo`", "Faster by")
    # The first step has the trial of whether the loss reads padding.
    for name, first in (("All 3 steps", 0), ("After the first step", 1)):
        before = sum(slow[first:])
        after = sum(fast[first:])
        row(name, f"{before:.1f} s", f"{after:.1f} s", f"{before / after:.2f}×")


def start_up() -> None:
    def python(**variables: str) -> Any:
        return lambda: subprocess.run([sys.executable, "-c", ""], env=os.environ | variables)

    folder = str(Path(sitecustomize.__file__).parent)
    alone, under_run = best_in_turns(python(), python(PYTHONPATH=folder))
    target("commands: start-up", under_run - alone <= 0.02, under_run - alone <= 0.005)
    heading("The start of a Python process", "Alone", "Under `arrowpack run`")
    row(ms(alone), ms(under_run))
