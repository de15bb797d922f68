import pytest


@pytest.fixture(autouse=True)
def packs_small_batches(monkeypatch):
    """These batches are too small to gain from packing, above all on a GPU."""
    from tests.torch.trainers.check.runs import pack_small_batches

    pack_small_batches(monkeypatch)
