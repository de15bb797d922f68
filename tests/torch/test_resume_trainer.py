"""Which packs transformers' `Trainer` gives its model, in whole and in resumed runs."""

import json
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import need, on_ranks

torch = need("torch")
accelerate = need("accelerate")
transformers = need("transformers")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork"),
]
SHUFFLED = {"train_sampling_strategy": "random"}


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained, self.evaluated = [], []

    def forward(self, labels):
        (self.trained if self.training else self.evaluated).extend(labels.tolist())
        return {"loss": self.weight.sum()}


def collate(rows):
    return {"labels": torch.tensor([int(row["input_ids"][0]) for row in rows])}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """22 packs, each of which starts with its number."""
    folder = tmp_path_factory.mktemp("packed")
    pq.write_table(pa.table({"input_ids": [[n, 1] for n in range(22)]}), folder / "in.parquet")
    ap.pack_files(folder / "in.parquet", folder / "out", 2, seed=None)
    return folder / "out"


@pytest.fixture(params=["PackedDataset", "Mix"])
def new(request, packed):
    if request.param == "Mix":
        return lambda **options: mix_of(packed, 22, **options)
    return lambda **options: ap.PackedDataset(packed, **options)


def mix_of(packed, packs, **options):
    return ap.Mix({"a": packed}, [(packs, {"a": 1})], **options)


def run(folder, dataset, step=None, evaluated=None, **settings):
    """Runs a trainer with 4 packs in a batch, and gives its model."""
    settings = {
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "save_steps": 1,
        **settings,
    }
    arguments = transformers.TrainingArguments(folder, **settings)
    trainer = transformers.Trainer(Recorder(), arguments, collate, dataset, evaluated)
    trainer.train(step and str(folder / f"checkpoint-{step}"))
    return trainer.model


@pytest.fixture
def train(tmp_path):
    yield partial(run, tmp_path)
    accelerate.state.GradientState._reset_state()  # a refused run leaves its loader active


def in_epochs(dataset, count):
    found = []
    for epoch in range(count):
        dataset.set_epoch(epoch)
        found += collate(dataset)["labels"].tolist()
    return found


def test_it_resumes_within_and_between_epochs(new, train):
    whole = train(new()).trained
    assert whole == in_epochs(new(), 2)
    for step, packs in [(2, 8), (6, 22), (7, 26), (12, 44)]:
        assert train(new(), step).trained == whole[packs:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_packed_dataset_resumes_under_the_default_shuffling(packed, train, workers):
    settings = {**SHUFFLED, "dataloader_num_workers": workers, "num_train_epochs": 3}
    whole = train(ap.PackedDataset(packed), **settings).trained
    assert [sorted(whole[at : at + 22]) for at in (0, 22, 44)] == [list(range(22))] * 3
    for step, packs in [(2, 8), (6, 22), (8, 30)]:
        assert train(ap.PackedDataset(packed), step, **settings).trained == whole[packs:]


@pytest.mark.parametrize("step", [2, 6, 8])
def test_it_resumes_only_with_as_many_packs_in_a_step(new, train, step):
    whole = train(new()).trained
    with pytest.raises(ap.ArrowpackError, match=r"gradient_accumulation_steps . ranks at 4"):
        train(new(), step, gradient_accumulation_steps=2)
    halved = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    assert train(new(), step, **halved).trained == whole[{2: 8, 6: 22, 8: 30}[step] :]


def test_another_order_is_refused_unless_the_data_starts_again(new, train):
    train(new())
    with pytest.raises(ap.ArrowpackError, match="lost and repeated"):
        train(new(seed=1), 2)
    with pytest.raises(ap.ArrowpackError, match="saved with train_sampling_strategy='sequential'"):
        train(new(), 2, **SHUFFLED)
    assert train(new(seed=1), 2, ignore_data_skip=True).trained[:22] == in_epochs(new(seed=1), 1)


def test_a_finished_mix_goes_on_with_more_packs(packed, train):
    first = train(mix_of(packed, 12), num_train_epochs=1).trained
    rest = train(mix_of(packed, 20), 3, num_train_epochs=1).trained
    assert first + rest == in_epochs(mix_of(packed, 20), 1)


def test_the_stages_of_a_mix_run_three_times_only_on_request(packed, train):
    default = transformers.TrainingArguments.num_train_epochs
    with pytest.raises(ap.ArrowpackError, match=r"num_train_epochs=1.*max_steps=6"):
        train(mix_of(packed, 8), num_train_epochs=default)
    found = train(mix_of(packed, 8), num_train_epochs=default, max_steps=6).trained
    assert found == in_epochs(mix_of(packed, 8), 3)


def test_a_checkpoint_without_the_order_needs_an_explicit_seed(packed, train, tmp_path):
    for seed in (None, 0):
        whole = train(ap.PackedDataset(packed, seed=seed)).trained
        path = tmp_path / "checkpoint-2" / "trainer_state.json"
        state = json.loads(path.read_text())
        del state["stateful_callbacks"]["arrowpack"]  # as release 0.3 saved it
        path.write_text(json.dumps(state))
        with pytest.raises(ap.ArrowpackError, match="seed=None"):
            train(ap.PackedDataset(packed), 2)
        assert train(ap.PackedDataset(packed, seed=seed), 2).trained == whole[8:]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_every_evaluation_reads_the_same_packs(new, train, is_persistent):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": is_persistent}
    model = train(new(), evaluated=new(), eval_strategy="steps", eval_steps=4, **workers)
    assert model.evaluated == in_epochs(new(), 1) * 3


def test_evaluating_on_the_training_set_keeps_its_epoch(new, train):
    dataset = new()
    model = train(dataset, evaluated=dataset, eval_strategy="steps", eval_steps=2)
    assert model.trained == in_epochs(new(), 2)


def test_it_resumes_on_two_ranks(packed, tmp_path):
    for rank in on_ranks(2, "-m", __name__, packed, tmp_path):
        assert rank.returncode == 0, rank.stderr
        for whole, rest in json.loads(rank.stdout.splitlines()[-1]):
            assert len(whole) == 24
            assert rest == whole[16:]


def one_rank(packed, folder):
    found = []
    for strategy in ("sequential", "random"):
        train = partial(run, Path(folder) / strategy, train_sampling_strategy=strategy)
        whole = train(ap.PackedDataset(packed)).trained
        torch.distributed.barrier()
        found.append([whole, train(ap.PackedDataset(packed), 4, save_steps=99).trained])
    torch.distributed.destroy_process_group()
    print(json.dumps(found))


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
