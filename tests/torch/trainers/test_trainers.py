"""The settings of trainers that break packs, on real processes over loopback."""

import json
import os

import pytest

import arrowpack as ap
from tests.exports.readers import READERS
from tests.helpers import need, on_ranks

torch, accelerate = need("torch"), need("accelerate")
from arrowpack.torch import Collator  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    ranks = on_ranks(2, "-m", "tests.torch.ranks", tmp_path_factory.mktemp("out"), "all")
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr + ranks[1].stderr
    return [json.loads(rank.stdout.splitlines()[-1]) for rank in ranks]


def test_a_streamed_dataset_trains_without_dispatch_batches(results):
    (first, expected), (second, _) = (rank["losses"] for rank in results)
    assert (first + second) / 2 == pytest.approx(expected, abs=1e-5)


def test_with_dispatch_batches_the_error_names_it(tmp_path):
    first, second = on_ranks(2, "-m", "tests.torch.ranks", tmp_path, "dispatch")
    assert "accelerator_config={'dispatch_batches': False}" in first.stderr
    assert first.returncode != 0 != second.returncode


def test_a_sharded_loader_gives_every_pack_or_refuses_to_be_prepared(results):
    assert sorted(results[0]["sampled"] + results[1]["sampled"]) == list(range(100))
    assert all("accelerator.prepare would shard it again" in rank["prepared"] for rank in results)


def test_a_stream_is_split_once_or_refused(results):
    for first, second in zip(*(rank["streamed"] for rank in results), strict=True):
        assert sorted(first + second) == list(range(8))
    for rank in results:
        assert all("Remove split_dataset_by_node" in told for told in rank["split twice"])


@pytest.mark.parametrize("split", ["by node", "subset"])
def test_a_dataset_that_was_split_by_rank_is_refused(results, split):
    assert [rank["whole"] for rank in results] == [[4, 4], [4, 4]]
    for outcomes in zip(*(rank[split] for rank in results), strict=True):
        [told] = [outcome for outcome in outcomes if isinstance(outcome, str)]  # the later rank
        assert "don't split it by rank" in told


@pytest.mark.parametrize("setting", ["cp_size", "sp_size"])
def test_cutting_rows_among_ranks_is_refused(results, setting):
    assert all(f"Set {setting}=1" in rank[setting] for rank in results)


@pytest.mark.parametrize("backend", ["sdpa", "flash_attention_2"])
def test_under_deepspeeds_ulysses_a_batch_is_right_or_refused(backend):
    if not READERS.exists() and not os.environ.get("ARROWPACK_ALL_TESTS"):
        pytest.skip("DeepSpeed comes with ./scripts/test --all")
    for rank in on_ranks(2, "-m", "tests.torch.ulysses_ranks", backend):
        assert rank.returncode == 0, rank.stderr
        found = json.loads(rank.stdout.splitlines()[-1])
        assert "Set sp_size=1" in found["proved"] == found["with the line"]
        if backend == "sdpa":
            assert found["flat"] == found["proved"]
            assert found["wrapped"] == found["proved"]
        else:
            assert found["flat"] < 0.005


@pytest.mark.parametrize("settings", [{}, {"flash_attention": True}, {"keep": ["id"]}])
def test_one_process_may_dispatch_what_slicing_does_not_harm(settings):
    packs = need("datasets").Dataset.from_dict(
        ap.pack({"input_ids": [[1, 2], [3]], "id": [7, 8]}, 4)
    )
    loader = torch.utils.data.DataLoader(
        packs.to_iterable_dataset(), collate_fn=Collator(flatten=True, **settings)
    )
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    if "keep" in settings:
        with pytest.raises(ap.ArrowpackError, match="dispatch_batches"):
            list(prepared)
        prepared.end()
    else:
        assert [batch["position_ids"].tolist() for batch in prepared] == [[[0, 1, 0]]]
