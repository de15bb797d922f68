"""Resuming under `DataLoader`, accelerate, torchdata and `torch.distributed.checkpoint`."""

import copy
import multiprocessing
import random
from itertools import islice

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import need
from tests.storage.test_release_3 import MIXES, STORED, rest_of
from tests.torch.test_mix_loader import FIRST, LATER, numbers, sources  # noqa: F401

torch = need("torch")
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

from arrowpack.torch import BalancedSampler, PackedLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create",
    "ignore:.*fork",
    "ignore:torch.distributed is",
    "ignore:'set_vital' is deprecated",
)
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
with_workers = pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])


@pytest.fixture(params=["PackedDataset", "Mix"])
def new(request, sources):  # noqa: F811
    """Opens a dataset of 300 packs."""
    if request.param == "Mix":
        return lambda **options: ap.Mix(sources, [(100, FIRST), (200, LATER)], **options)
    return lambda **options: ap.PackedDataset(sources["web"], **options)


@pytest.fixture
def prepare():
    accelerate = need("accelerate")

    def run(loader, **options):
        return accelerate.data_loader.prepare_data_loader(loader, **options)

    yield run
    accelerate.state.GradientState._reset_state()


def in_epoch(dataset, epoch):
    dataset.set_epoch(epoch)
    return numbers(dataset)


def joined(batches):
    return [row for batch in batches for row in batch]


def stateful(*args, **options):
    return need("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


def through_dcp(saved, loader, folder):
    dcp.save({"loader": saved}, checkpoint_id=folder)
    dcp.load({"loader": loader}, checkpoint_id=folder)
    return loader


@with_workers
@pytest.mark.parametrize("taken", [1, 10])
def test_a_running_iterator_goes_on_from_a_loaded_state(new, workers, taken):
    saved = PackedLoader(new(), 30)
    saved.set_epoch(1)
    list(islice(saved, 5))
    loader = PackedLoader(new(), 30, collate_fn=numbers, **workers)
    running = iter(loader)
    list(islice(running, taken))
    loader.load_state_dict(saved.state_dict())
    assert joined(running) == in_epoch(new(), 1)[150:]


@with_workers
def test_a_second_iterator_does_not_move_the_first(new, workers):
    loader = PackedLoader(new(), 30, collate_fn=numbers, **workers)
    running = iter(loader)
    seen = joined(islice(running, 3))
    next(iter(loader))
    assert seen + joined(running) == numbers(new())
    assert loader.state_dict()["packs"] == 300


def test_an_epoch_that_would_lose_the_place_is_refused(new):
    loader = PackedLoader(new(), 30)
    running = iter(loader)
    next(running)
    loader.set_epoch(1)
    with pytest.raises(ap.ArrowpackError, match="middle of a pass"):
        next(running)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ap.ArrowpackError, match=r"set_epoch\(1\)"):
        loader.set_epoch(0)


def draws(_):
    return random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()  # noqa: NPY002


@pytest.mark.parametrize("workers", WORKERS[1:])
def test_workers_draw_differently_for_each_rank_seed_and_epoch(new, workers):
    found = []
    for rank, seed, torch_seed in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]:
        torch.manual_seed(torch_seed)
        options = {"rank": rank, "world_size": 2, "collate_fn": draws, **workers}
        loader = PackedLoader(new(seed=seed), 100, **options)
        for epoch in range(2):
            loader.set_epoch(epoch)
            found += joined(loader)
    assert len(set(found)) == len(found) == 4 * 2 * 3 * 3


def test_resumed_workers_make_the_same_draws(new):
    def loader_with(workers):
        generator = torch.Generator().manual_seed(5)
        return PackedLoader(new(), 50, collate_fn=draws, num_workers=workers, generator=generator)

    first, resumed = loader_with(2), loader_with(1)
    seen = list(islice(first, 3))
    resumed.load_state_dict(first.state_dict())
    torch.manual_seed(99)
    assert seen + list(resumed) == list(loader_with(1))


@pytest.mark.parametrize(("epoch", "steps"), [(0, 0), (0, 2), (0, 10), (1, 0), (1, 7)])
def test_a_state_loads_through_distributed_checkpoint(new, tmp_path, epoch, steps):
    saved = PackedLoader(new(), 30)
    saved.set_epoch(epoch)
    list(islice(saved, steps))
    loader = through_dcp(saved, PackedLoader(new(), 30, collate_fn=numbers), tmp_path)
    assert joined(loader) == in_epoch(new(), epoch)[30 * steps :]


def test_distributed_checkpoint_keeps_the_stages_of_a_state(sources, tmp_path):  # noqa: F811
    saved = PackedLoader(ap.Mix(sources, [(90, FIRST)]), 30)
    next(iter(saved))
    with pytest.raises(ap.ArrowpackError, match="differ from pack 0 on"):
        through_dcp(saved, PackedLoader(ap.Mix(sources, [(90, LATER)]), 30), tmp_path)


@pytest.mark.parametrize("name", MIXES)
def test_a_state_of_release_3_loads_through_distributed_checkpoint(name, tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    for number, saved in enumerate(MIXES[name]["states"]):
        loader = PackedLoader(ap.Mix(**MIXES[name]["arguments"]), 4)
        through_dcp(saved["state"], loader, tmp_path / str(number))
        assert rest_of(loader) == saved["rest"]


def stateful_state(dataset, steps, **options):
    """After that many steps of epoch 1. With more than 10, the loop has ended."""
    dataset.set_epoch(1)
    loader = stateful(dataset, 30, collate_fn=numbers, **options)
    list(islice(loader, steps))
    return copy.deepcopy(loader.state_dict())


@with_workers
@pytest.mark.parametrize("steps", [0, 4, 10])
def test_a_stateful_loader_resumes_in_the_same_epoch(new, tmp_path, workers, steps):
    dataset = new()
    loader = stateful(dataset, 30, collate_fn=numbers, **workers)
    through_dcp(stateful_state(new(), steps, **workers), loader, tmp_path)
    assert joined(loader) == in_epoch(new(), 1)[30 * steps :]
    assert dataset.state_dict()["epoch"] == 1
    dataset.set_epoch(2)
    assert joined(loader) == in_epoch(new(), 2)


@with_workers
def test_a_stateful_loader_goes_on_after_a_finished_epoch(new, workers):
    dataset = new()
    loader = stateful(dataset, 30, collate_fn=numbers, **workers)
    loader.load_state_dict(stateful_state(new(), 11, **workers))
    dataset.set_epoch(2)
    assert joined(loader) == in_epoch(new(), 2)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("seed", "epoch", "message"),
    [(0, 0, r"set_epoch\(1\)"), (0, 2, r"set_epoch\(1\)"), (1, 1, "lost and repeated")],
)
def test_a_stateful_loader_with_other_packs_is_refused(new, workers, seed, epoch, message):
    dataset = new(seed=seed)
    loader = stateful(dataset, 30, collate_fn=numbers, num_workers=workers)
    loader.load_state_dict(stateful_state(new(), 4, num_workers=workers))
    dataset.set_epoch(epoch)
    with pytest.raises(ap.ArrowpackError, match=message):
        next(iter(loader))


def test_a_prepared_stateful_loader_resumes_once_it_has_the_epoch(new, prepare):
    def prepared():
        return prepare(DataLoader(new(), 30, collate_fn=numbers), use_stateful_dataloader=True)

    saved, loader = prepared(), prepared()
    saved.set_epoch(1)
    seen = joined(islice(saved, 4))
    loader.load_state_dict(saved.state_dict())
    with pytest.raises(ap.ArrowpackError, match=r"set_epoch\(1\)"):
        next(iter(loader))
    loader.set_epoch(1)
    assert seen + joined(loader) == in_epoch(new(), 1)
    assert joined(loader) == in_epoch(new(), 2)


def test_a_prepared_loader_does_not_undo_the_epoch_of_its_dataset(new, prepare):
    dataset = new()
    loader = prepare(DataLoader(dataset, 30, collate_fn=numbers))
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert joined(loader) == in_epoch(new(), epoch)
    dataset.set_epoch(5)
    with pytest.raises(ap.ArrowpackError, match=r"Call set_epoch\(5\) on that loader"):
        next(iter(loader))


@pytest.mark.parametrize("size", [1, 30])
def test_a_loader_that_shuffles_a_mix_is_refused(sources, size):  # noqa: F811
    mix = ap.Mix(sources, [(100, FIRST), (200, LATER)])
    with pytest.raises(ap.ArrowpackError, match="shuffle=False"):
        list(DataLoader(mix, size, sampler=DistributedSampler(mix, 2, 1), collate_fn=numbers))
    sampler = DistributedSampler(mix, 2, 1, shuffle=False)
    for _ in range(5):
        loader = DataLoader(mix, size, sampler=sampler, collate_fn=numbers)
        assert joined(loader) == numbers(mix)[1::2]


def sampler_in(epoch=None):
    """It has 10 steps."""
    sampler = BalancedSampler([[n + 1] for n in range(20)], num_replicas=1, rank=0, batch_size=2)
    if epoch is not None:
        sampler.set_epoch(epoch)
    return sampler


def sampled(sampler, make=DataLoader, **options):
    return make(range(20), batch_sampler=sampler, collate_fn=list, **options)


@with_workers
@pytest.mark.parametrize("kind", ["plain", "prepared", "stateful"])
def test_a_samplers_state_counts_what_the_loop_has_received(workers, kind, prepare):
    sampler = sampler_in(0)
    loader = sampled(sampler, stateful if kind == "stateful" else DataLoader, **workers)
    loader = prepare(loader) if kind == "prepared" else loader
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert [sampler.state_dict()["step"] for _ in loader] == list(range(1, 11))
        assert sampler.state_dict()["step"] == 10


@pytest.mark.parametrize("steps", [1, 8])
def test_a_sampler_skips_no_pack_after_its_loop_was_left(tmp_path, steps):
    sampler, before = sampler_in(1), set(multiprocessing.active_children())
    seen = list(islice(sampled(sampler, num_workers=2), steps))
    assert set(multiprocessing.active_children()) <= before
    resumed = through_dcp(copy.deepcopy(sampler), sampler_in(), tmp_path)
    seen += islice(sampled(resumed, num_workers=2), 1)
    last = sampler_in()
    last.load_state_dict(resumed.state_dict())
    assert seen + list(last) == list(sampler_in(1))


def test_a_sampler_that_accelerate_shards_counts_the_batches_of_all_ranks(prepare):
    sampler = sampler_in()
    loader = prepare(sampled(sampler, num_workers=1), num_processes=2, process_index=1)
    assert [sampler.state_dict()["step"] for _ in loader] == [2, 4, 6, 8, 10]


def test_a_sampler_resumes_in_a_prepared_loader_once_that_has_the_epoch(prepare):
    saved, sampler = sampler_in(1), sampler_in()
    seen = list(islice(saved, 3))
    loader = prepare(sampled(sampler))
    sampler.load_state_dict(saved.state_dict())
    with pytest.raises(ap.ArrowpackError, match=r"Call set_epoch\(1\) on that loader"):
        next(iter(loader))
    loader.set_epoch(1)
    assert seen + list(loader) == list(sampler_in(1))
    assert list(loader) == list(sampler_in(2))


@with_workers
@pytest.mark.parametrize(("steps", "epoch"), [(0, None), (3, None), (8, 1), (10, 2), (11, 2)])
def test_a_sampler_resumes_in_a_stateful_loader(workers, steps, epoch):
    saved = sampled(sampler_in(1), stateful, **workers)
    list(islice(saved, steps))
    loader = sampled(sampler_in(epoch), stateful, **workers)
    loader.load_state_dict(saved.state_dict())
    expected = list(sampler_in(2)) if epoch == 2 else list(sampler_in(1))[steps:]
    assert list(loader) == expected


@pytest.mark.parametrize("epoch", [0, 2])
def test_a_sampler_in_another_epoch_than_its_stateful_loader_is_refused(epoch):
    saved, loader = sampled(sampler_in(1), stateful), sampled(sampler_in(epoch), stateful)
    next(iter(saved))
    loader.load_state_dict(saved.state_dict())
    with pytest.raises(ap.ArrowpackError, match=r"set_epoch\(1\)"):
        next(iter(loader))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_for_a_running_sampler_is_refused(workers):
    sampler = sampler_in()
    running = iter(sampled(sampler, num_workers=workers))
    next(running)
    sampler.load_state_dict({**sampler.state_dict(), "step": 5})
    with pytest.raises(ap.ArrowpackError, match="middle of a pass"):
        next(running)
    assert list(sampler) == list(sampler_in())[5:]
