import copy
import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, examples, need, on_ranks

torch = need("torch")
from arrowpack.torch import Collator, PackedLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """38 packs of two sequences. A sequence starts with its number."""
    folder, random = tmp_path_factory.mktemp("packed"), np.random.default_rng(0)
    ids = [[n, *random.integers(3, 50, random.integers(10, 16))] for n in range(76)]
    pq.write_table(pa.table({"input_ids": ids}), folder / "in.parquet")
    ap.pack_files(folder / "in.parquet", folder / "out", 32)
    return folder / "out"


@pytest.fixture
def dataset(packed):
    return ap.PackedDataset(packed, seed=0)


def numbers(rows):
    return [int(row["input_ids"][0]) for row in rows]


def steps(dataset, size, ranks, state=None, **options):
    loaders = [
        PackedLoader(dataset, size, rank=r, world_size=ranks, **options) for r in range(ranks)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    found = []
    for batches in zip(*loaders, strict=True):
        assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
        assert np.ptp([len(batch) for batch in batches]) <= 1
        found.append(sorted(number for batch in batches for number in numbers(batch)))
    return found


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (2, 1), (3, 0), (8, 0)])
def test_a_step_is_the_same_for_any_ranks_and_workers(dataset, ranks, workers):
    order = numbers(dataset)
    expected = [sorted(order[first : first + 8]) for first in range(0, 32, 8)]
    assert steps(dataset, 8, ranks, num_workers=workers) == expected


def test_a_rank_keeps_its_lanes_when_the_ranks_dont_divide_the_batch(dataset):
    loader = PackedLoader(dataset, 8, rank=1, world_size=3)
    assert [number for batch in loader for number in numbers(batch)] == numbers(dataset)[1:32:3]


def test_the_last_step_is_counted_kept_or_refused(dataset):
    loader = PackedLoader(dataset, 8)
    assert (len(loader), loader.packs_dropped) == (4, 6)
    assert steps(dataset, 8, 3, drop_last=False)[4] == sorted(numbers(dataset)[32:])
    with pytest.raises(ValueError, match="6 packs, too few for 8 ranks"):
        steps(dataset, 8, 8, drop_last=False)
    with pytest.raises(ValueError, match="too few for one step"):
        PackedLoader(dataset, 39)


@pytest.mark.parametrize("taken", [0, 2, 4])
def test_the_state_counts_what_was_received(dataset, taken):
    loader = PackedLoader(dataset, 8, num_workers=2, prefetch_factor=4)
    loader.set_epoch(3)
    before = [number for batch in islice(loader, taken) for number in numbers(batch)]
    state = json.loads(json.dumps(loader.state_dict()))
    after = steps(dataset, 10, 2, state, drop_last=False)
    dataset.set_epoch(3)
    assert before == numbers(dataset)[: 8 * taken]
    assert sorted(sum(after, before)) == sorted(numbers(dataset))


def test_a_state_outlasts_set_epoch_and_a_look_at_the_first_batch(dataset):
    loader = PackedLoader(dataset, 8)
    loader.load_state_dict({**loader.state_dict(), "packs": 16})
    loader.set_epoch(0)
    next(iter(loader))
    assert [len(list(loader)) for _ in range(2)] == [2, 4]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers_follow_the_epoch(dataset, start):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader, generator = PackedLoader(dataset, 38, **options), torch.get_rng_state()
    for epoch in range(2):
        loader.set_epoch(epoch)
        [batch] = loader
        dataset.set_epoch(epoch)
        assert numbers(batch) == numbers(dataset)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("other", [{"seed": 1}, {"seed": None}, {"seed": 0, "tokens": 5000}])
def test_the_state_of_another_dataset_is_refused(dataset, packed, other):
    with pytest.raises(ValueError, match="lost and repeated"):
        PackedLoader(ap.PackedDataset(packed, **other), 8).load_state_dict(
            PackedLoader(dataset, 8).state_dict()
        )


@pytest.mark.parametrize(
    "options",
    [{"world_size": 2}, {"rank": 1}, {"rank": 0, "world_size": 9}, {"in_order": False}],
)
def test_settings_that_would_lose_packs_are_refused(dataset, options):
    with pytest.raises(ap.ArrowpackError):
        PackedLoader(dataset, 8, **options)


@pytest.mark.slow
def test_killed_on_two_ranks_and_resumed_on_three_it_has_the_same_losses(packed, tmp_path):
    def losses(ranks, name, killed_after=0):
        (tmp_path / name).mkdir(exist_ok=True)
        script = "tests.torch.loader_ranks"
        first, *_ = on_ranks(ranks, "-m", script, packed, tmp_path / name, killed_after)
        assert (first.returncode != 0) == bool(killed_after), first.stderr
        return [float(line) for line in first.stdout.splitlines() if line[:1].isdigit()]

    unbroken = losses(1, "unbroken")
    assert len(unbroken) == 10
    assert losses(2, "broken", 5) == pytest.approx(unbroken[:5], abs=1e-5)
    assert losses(3, "broken") == pytest.approx(unbroken[3:], abs=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings(*ONLY_OURS)
def test_trainer_reads_in_order_and_resumes(dataset, tmp_path, monkeypatch):
    need("transformers")
    from tests.torch.families import tiny_model

    monkeypatch.chdir(tmp_path)
    settings = {"use_cpu": True, "report_to": "none", "num_train_epochs": 2, "save_steps": 7}

    def train(checkpoint):
        model, seen = tiny_model("llama"), []

        def collator(rows):
            seen.extend(numbers(rows))
            return Collator(flatten=True)(rows)

        scope = {"model": model, "dataset": dataset, "collator": collator, "settings": settings}
        exec(examples("docs/reference/loading.md")[2], {**scope, "checkpoint": checkpoint})
        return seen

    expected = numbers(dataset)
    dataset.set_epoch(1)
    expected += numbers(dataset)
    assert train(None) == expected
    assert train("out/checkpoint-7") == expected[38 + 2 * 8 :]


def test_the_mix_of_the_docs(packed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("web-2025", "web-2026", "code"):
        (tmp_path / name).symlink_to(packed)
    scope = {}
    exec(examples("docs/reference/loading.md")[0], scope)
    passes = scope["dataset"].passes
    assert 2 * passes["web"] / passes["code"] == pytest.approx(8.35 / 1.65, 1e-4)


def test_the_dataset_owns_the_epoch(dataset):
    loader = PackedLoader(dataset, 38)
    [first] = map(numbers, loader)
    dataset.set_epoch(1)
    assert loader.state_dict()["epoch"] == 1 > loader.state_dict()["packs"]
    assert [*map(numbers, loader)] == [numbers(dataset)] != [first]
    copied = copy.deepcopy(dataset)
    loader.set_epoch(0)
    assert numbers(dataset) == first != numbers(copied)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_epoch_reaches_the_persistent_workers_of_any_loader(dataset, start):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader = torch.utils.data.DataLoader(dataset, 38, collate_fn=list, **options)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert [*map(numbers, loader)] == [numbers(dataset)]
