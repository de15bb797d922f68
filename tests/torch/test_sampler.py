import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.helpers import need, python

need("torch")
from arrowpack.torch import BalancedSampler  # noqa: E402

LENGTHS = [[int(n), 100 - int(n)] for n in np.random.default_rng(0).integers(1, 100, 1000)]


def batches(lengths, ranks, epoch=0, **options):
    samplers = [
        BalancedSampler(lengths, num_replicas=ranks, rank=r, **options) for r in range(ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    assert all(len(list(sampler)) == len(sampler) for sampler in samplers)
    return list(zip(*samplers, strict=True))


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_equal_steps_and_no_pack_lost_unasked(count, ranks, batch_size, drop_last):
    steps = batches(LENGTHS[:count], ranks, batch_size=batch_size, drop_last=drop_last)
    assert all(0 < len(batch) <= batch_size for step in steps for batch in step)
    used = [pack for step in steps for batch in step for pack in batch]
    if drop_last:
        assert len(set(used)) == len(used) == count - count % (ranks * batch_size)
    else:
        assert set(used) == set(range(count))
        assert len(used) < count + ranks


@pytest.mark.parametrize("batch_size", [1, 3])
def test_steps_are_balanced_and_differ_by_epoch(batch_size):
    costs = np.square(LENGTHS).sum(axis=1)
    first, second = (batches(LENGTHS, 4, epoch, batch_size=batch_size) for epoch in (0, 1))
    spent = np.array([[costs[batch].sum() for batch in step] for step in first])
    assert spent.mean(axis=1).sum() / spent.max(axis=1).sum() > 0.98
    assert abs(np.corrcoef(np.arange(len(spent)), spent.mean(axis=1))[0, 1]) < 0.3
    together = [{frozenset(np.concatenate(step)) for step in steps} for steps in (first, second)]
    assert len(together[0] & together[1]) < len(first) / 20


@pytest.mark.parametrize(
    "view",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.shuffle(0).select(range(150)),
        lambda dataset: dataset.with_format("torch"),
        lambda dataset: dataset.with_transform(
            lambda rows: {"seq_lengths": [[9000 - row[0]] for row in rows["seq_lengths"]]}
        ),
    ],
)
def test_a_column_of_a_dataset_counts_as_the_rows_that_it_shows(view):
    dataset = view(Dataset.from_dict({"seq_lengths": LENGTHS[:200]}))
    shown = [list(map(int, row["seq_lengths"])) for row in dataset]
    assert batches(dataset["seq_lengths"], 2) == batches(shown, 2)


def test_a_state_resumes_in_mid_epoch():
    def new(ranks=2):
        column = Dataset.from_dict({"seq_lengths": LENGTHS[:21]})["seq_lengths"]
        return BalancedSampler(column, num_replicas=ranks, rank=1, seed=3)

    sampler, resumed = new(), new()
    sampler.set_epoch(4)
    whole, seen = list(sampler), list(islice(sampler, 5))
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(4)
    assert seen + list(resumed) == whole == list(resumed)
    with pytest.raises(ap.ArrowpackError, match="num_replicas 2"):
        new(3).load_state_dict(sampler.state_dict())


RANK = """
import sys, torch, torch.distributed as dist
from arrowpack.torch import BalancedSampler, Collator
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
rows = [{"input_ids": [n] * (n + 1), "seq_lengths": [n + 1]} for n in range(5)]
sampler = BalancedSampler([row["seq_lengths"] for row in rows], num_replicas=2, rank=rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(5, 2))
collator = Collator(flatten=True)
for batch in torch.utils.data.DataLoader(rows, batch_sampler=sampler, collate_fn=collator):
    model(batch["input_ids"]).sum().backward()  # waits for the other rank
    print(batch["input_ids"][0, 0].item())
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_finish_an_odd_number_of_packs(tmp_path):
    env = {
        "GLOO_SOCKET_IFNAME": next(
            name for _, name in socket.if_nameindex() if name.startswith("lo")
        )
    }
    with ThreadPoolExecutor() as pool:
        ranks = list(
            pool.map(
                lambda r: python("-c", RANK, r, (tmp_path / "store").as_uri(), env=env), (0, 1)
            )
        )
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr
    first, second = (rank.stdout.split() for rank in ranks)
    assert len(first) == len(second) == 3
    assert {*first, *second} == set("01234")
