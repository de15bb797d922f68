"""Reads an export with the trainer's own code, and prints the samples as JSON.

Each reader needs its own packages on the path, so this runs as a process of its own.
"""

import importlib
import json
import sys
import types
import typing
from pathlib import Path
from unittest.mock import MagicMock

READERS = Path(__file__).resolve().parents[2] / ".venv" / "readers"


def gpt_samples(path, seq_length, eod, flags, split):
    import numpy as np
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    tokenizer = types.SimpleNamespace(eod=eod, vocab_size=1 << 20, unique_identifiers={"eod": eod})
    flags = dict.fromkeys(
        ["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False
    ) | dict.fromkeys(flags, True)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_length,
        tokenizer=tokenizer,
        blend=([path], None),
        split=split,
        **flags,
    )
    items = IndexedDataset(path)
    start, stop = (round(share * len(items)) for share in config.split_matrix[Split.train.value])
    dataset = GPTDataset(
        items, path, np.arange(start, stop, dtype=np.int32), None, Split.train, config
    )
    return [
        {name: value.tolist() for name, value in dataset[i].items()} for i in range(len(dataset))
    ]


def megatron_sequences(path, seq_length, eod, flags=("inter_document_masking",), split="1"):
    """With megatron-core 0.21, which is beside Bridge."""
    sys.path[0] = str(READERS / "bridge")
    leave_out_the_trainer()
    # Its compiled helper is for another Python, so use that of the earlier release.
    package = importlib.import_module("megatron.core.datasets")
    package.__path__.append(str(READERS / "megatron/megatron/core/datasets"))
    return gpt_samples(path, seq_length, eod, flags, split)


def megatron_flags(file, seq_length, eod):
    """With the flags in that file."""
    _, path, _, split, _, _, *flags = Path(file).read_text().split()
    names = [flag[2:].removeprefix("dataloader-").replace("-", "_") for flag in flags]
    return megatron_sequences(path, seq_length, eod, names, split)


def leave_out_the_trainer():
    """These packages import the whole trainer, which needs a GPU. The readers' code is all real."""
    typing.override = lambda method: method
    for name in ("bridge", "bridge.data", "bridge.utils", "bridge.training"):
        package = sys.modules[f"megatron.{name}"] = types.ModuleType(name)
        package.__path__ = [str(READERS / "bridge" / "megatron" / name.replace(".", "/"))]
    for name in (
        "core.transformer.moe.ops.paged_stash",
        "bridge.training.tokenizers",
        "bridge.training.tokenizers.tokenizer",
        "bridge.utils.common_utils",
    ):
        sys.modules[f"megatron.{name}"] = MagicMock()


def bridge(path, seq_length, eod):
    leave_out_the_trainer()
    module = importlib.import_module("megatron.bridge.data.packing.parquet")
    dataset = module.GPTSFTPackedParquetDataset(
        path,
        types.SimpleNamespace(eos_id=eod),
        max_seq_length=seq_length,
        prompt_template="{input}{output}",
        label_key="output",
        truncation_field="input",
    )
    batches = (dataset.collate_fn([dataset[i]]) for i in range(len(dataset)))
    names = "tokens", "labels", "loss_mask", "position_ids"
    return [{name: batch[name][0].tolist() for name in names} for batch in batches]


def mds(path, seq_length, eod):
    import transformers.tokenization_utils_base  # noqa: F401

    # It imports torchvision only for its sample datasets.
    for name in ("", ".datasets", ".transforms", ".transforms.functional"):
        sys.modules[f"torchvision{name}"] = MagicMock(VisionDataset=object, CIFAR10=object)
    from streaming import LocalDataset

    dataset = LocalDataset(path)
    return [dataset[i] for i in range(len(dataset))]


if __name__ == "__main__":
    name, path, *numbers = sys.argv[1:]
    sys.path[0] = str(READERS / name)
    samples = globals()[name](path, *map(int, numbers))
    print("\n" + json.dumps(samples, default=lambda array: array.tolist()))
