"""What each of two processes runs in `test_trainers.py`. It prints its result as JSON."""

import json
import sys

import accelerate
import datasets
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, Subset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import arrowpack as ap
from arrowpack.torch import BalancedSampler, Collator, enable_packing
from tests.torch.families import SEQUENCES, alone, tiny_model
from tests.torch.trainers.settings import QUIET_ON_CPU

PACKS = ap.pack({"input_ids": SEQUENCES, "id": list(range(7))}, 44, "sequential")


def first_loss(folder, dispatch, workers=0):
    model = tiny_model("llama")
    expected = alone(model)[1].item()
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=1,
        per_device_train_batch_size=1,
        dataloader_num_workers=workers,
        remove_unused_columns=False,
        accelerator_config={} if dispatch else {"dispatch_batches": False},
        report_to="none",
        save_strategy="no",
    )
    stream = datasets.Dataset.from_dict(PACKS).to_iterable_dataset()
    trainer = transformers.Trainer(model, arguments, Collator.for_model(model), stream)
    return trainer.train().training_loss, expected


def sampled(prepare):
    accelerator = accelerate.Accelerator(cpu=True)
    ranks = {"num_replicas": accelerator.num_processes, "rank": accelerator.process_index}
    loader = DataLoader(range(100), batch_sampler=BalancedSampler([[3]] * 100, **ranks))
    return [int(index) for index in (accelerator.prepare(loader) if prepare else loader)]


def streamed(is_split, shards):
    """The ids that this rank gets from a prepared loader."""
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    packs = ap.pack({"input_ids": [[number, number] for number in range(8)]}, 2)
    stream = datasets.Dataset.from_dict(packs).to_iterable_dataset(shards)
    if is_split:
        stream = split_dataset_by_node(stream, accelerator.process_index, 2)
    loader = accelerator.prepare(DataLoader(stream, collate_fn=Collator(flatten=True)))
    try:
        return [int(batch["input_ids"][0, 0]) for batch in loader]
    finally:
        accelerate.state.GradientState._reset_state()


def trained_on_share(folder, split, line):
    """The calls of the model, if each rank gives `Trainer` that part of the packs."""
    packs = ap.pack({"input_ids": [[number, 1, 2] for number in range(16)]}, 6)
    dataset = split(datasets.Dataset.from_dict(packs), torch.distributed.get_rank())
    model = tiny_model("llama")
    if line == "for_model":
        collator = Collator.for_model(model)
    else:
        enable_packing(model)
        collator = DataCollatorForLanguageModeling(0, padding_free=True)
    settings = QUIET_ON_CPU | {"per_device_train_batch_size": 1, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(folder, **settings)
    trainer = transformers.Trainer(model, arguments, collator, dataset)
    try:
        # No backward pass, in which the first rank would wait for one that has stopped.
        return len([model(**batch) for batch in trainer.get_train_dataloader()])
    finally:
        accelerate.state.GradientState._reset_state()


SPLITS = {
    "whole": lambda dataset, _: dataset,
    "by node": lambda dataset, rank: split_dataset_by_node(dataset, rank, 2),
    "subset": lambda dataset, rank: Subset(dataset, range(rank, len(dataset), 2)),
}


def parallel(setting):
    accelerator = accelerate.Accelerator(cpu=True)
    # accelerate starts this only on GPUs, so its real config is put in place here.
    accelerator.state.parallelism_config = accelerate.ParallelismConfig(**{setting: 2})
    try:
        Collator(packed=False)(PACKS)
        Collator(flatten=True)(PACKS)
    finally:
        accelerator.state.parallelism_config = None


def outcome(work, *args):
    try:
        return work(*args)
    except ap.ArrowpackError as error:
        return str(error)


if __name__ == "__main__":
    folder, case = sys.argv[1:]
    torch.set_num_threads(1)
    if case == "dispatch":
        first_loss(folder, True, workers=1)
    results = {
        "losses": first_loss(folder, False),
        "sampled": outcome(sampled, False),
        "prepared": outcome(sampled, True),
        "streamed": [outcome(streamed, False, shards) for shards in (1, 4)],
        "split twice": [outcome(streamed, True, shards) for shards in (1, 4)],
        **{
            name: [outcome(trained_on_share, folder, split, line) for line in ("for_model", "trl")]
            for name, split in SPLITS.items()
        },
        **{setting: outcome(parallel, setting) for setting in ("cp_size", "sp_size")},
    }
    torch.distributed.barrier()  # the first rank holds the store, which a slower one still needs
    torch.distributed.destroy_process_group()
    print(json.dumps(results))
