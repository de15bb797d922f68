"""The device, the models that fit on it, and how a step is measured and compared."""

import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from accelerate.utils import send_to_device

from arrowpack.torch import disable_packing, enable_packing, packing_report
from benchmarks.measure import row, target

Batch = dict[str, Any]
GIB = 2**30
IDS = 512
"""Random ids are below this, so that they fit every model."""
NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"Qwen3-0.6B": (1024, 3072, 28, 16), "Qwen3-8B": (4096, 12288, 36, 32)}
_BYTES_PER_CELL = 4.5 * 2**20
"""What Qwen3-0.6B needs for one cell of a batch, logits included, with room to spare."""

failures: list[str] = []


class Step(NamedTuple):
    seconds: float
    memory: int
    loss: float


@dataclass(frozen=True)
class Card:
    device: torch.device
    memory: float
    is_tiny: bool
    """Whether models and batches are only large enough to run this code."""

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        lacks_bfloat16 = self.is_cuda and not torch.cuda.is_bf16_supported(False)
        return torch.float16 if lacks_bfloat16 else torch.bfloat16

    @property
    def tokens(self) -> int:
        """Of one batch: the largest power of two that fits."""
        if self.is_tiny:
            return 256
        return min(2 ** int(np.log2(self.memory / _BYTES_PER_CELL)), 16384)

    def qwen(self, shape: str = "Qwen3-0.6B", **changes: Any) -> Any:
        sizes = dict(zip(NAMES, SHAPES[shape], strict=True))
        sizes |= {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8} | changes
        if self.is_tiny:
            sizes |= dict(zip(NAMES, (32, 32, 1, 8), strict=True))
            sizes |= {"vocab_size": IDS, "head_dim": 8}
        is_tied = shape == "Qwen3-0.6B"
        config = transformers.Qwen3Config(use_cache=False, tie_word_embeddings=is_tied, **sizes)
        return self.built(transformers.AutoModelForCausalLM, config)

    def built(self, kind: Any, config: Any) -> Any:
        torch.manual_seed(0)
        with self.device if self.is_cuda else torch.device("cpu"):
            model = kind.from_config(config, dtype=self.dtype)
        return model.to(self.device).train()

    def clock(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def start_peak(self) -> None:
        gc.collect()
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() if self.is_cuda else 0

    def measured(self, model: Any, batches: Sequence[Batch], passes: int = 3) -> Step:
        """The best pass, after one that warms up. The loss is the mean of all targets."""
        counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
        batches = send_to_device(batches, self.device)
        times = []
        for number in range(1 if self.is_tiny else 1 + passes):
            if number <= 1:
                self.start_peak()
            started = self.clock()
            total = 0
            for batch, count in zip(batches, counts, strict=True):
                loss = model(**batch).loss
                loss.backward()
                model.zero_grad()
                total = total + loss.detach().float() * count
            times.append(self.clock() - started)
        return Step(min(times[1:] or times), self.peak(), float(total) / sum(counts))

    def packed(
        self, model: Any, make: Callable[[], Sequence[Batch]], passes: int = 3, **options: Any
    ) -> Step:
        """`measured` under `enable_packing`. `make` runs after that call, as a collator must."""
        enable_packing(model, **options)
        try:
            return self.measured(model, make(), passes)
        finally:
            print(f"<!-- {packing_report(model)} -->".replace("\n", " "), file=sys.stderr)
            disable_packing(model)


def compare(
    name: str, ours: Step, theirs: Step, must: float = 0, saves_memory: bool = True
) -> None:
    """Print a row. `must` is the least ratio of the times."""
    if not abs(ours.loss / theirs.loss - 1) < 0.01:
        raise ArithmeticError(f"the losses are {theirs.loss} and {ours.loss}")
    ratio = theirs.seconds / ours.seconds
    target(name, ratio >= must)
    target(f"{name}: memory", not saves_memory or ours.memory <= 1.01 * theirs.memory)
    memory = f"{theirs.memory / GIB:.1f}; {ours.memory / GIB:.1f} GiB"
    row(name, f"{theirs.seconds:.3f} s", f"{ours.seconds:.3f} s", f"{ratio:.2f}×", memory)


@contextmanager
def as_row(name: str) -> Iterator[None]:
    """An error becomes a row of the table, so that the other rows still run."""
    try:
        yield
    except torch.OutOfMemoryError:
        row(name, "out of memory", "", "", "")
    except Exception as error:
        traceback.print_exc()
        failures.append(name)
        row(name, f"failed: {type(error).__name__}", "", "", "")
