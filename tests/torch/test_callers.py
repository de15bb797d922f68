"""A check that looks for its caller raises if the library has renamed what it looks for."""

import importlib
import re
import sys
import types

import pytest

import arrowpack as ap
from tests.helpers import need

torch = need("torch")
from arrowpack.loading import internals  # noqa: E402
from arrowpack.torch import BalancedSampler  # noqa: E402

pytestmark = pytest.mark.slow
STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


def sampler():
    return BalancedSampler([[1], [2]], num_replicas=1, rank=0)


def set_epoch():
    sampler().set_epoch(1)


def first_batch():
    next(iter(sampler()))


def save_state():
    sampler().state_dict()


def rename(monkeypatch, owner, name):
    monkeypatch.setattr(owner, f"{name}_renamed", getattr(owner, name), raising=False)
    monkeypatch.delattr(owner, name)


@pytest.mark.parametrize(
    ("module", "name", "use"),
    [
        ("transformers.trainer", "Trainer.train", internals.training_trainer),
        ("transformers.trainer", "Trainer.predict", internals.is_trainer_evaluating),
        ("accelerate.data_loader", "DataLoaderShard", set_epoch),
        ("accelerate.data_loader", "DataLoaderDispatcher.__iter__", set_epoch),
        ("torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index", first_batch),
        (STATEFUL, "_StatefulMultiProcessingDataLoaderIter._get_main_state", save_state),
    ],
)
def test_a_renamed_class_or_method_raises(monkeypatch, module, name, use):
    library = need(module.partition(".")[0])
    owner = importlib.import_module(module)
    use()
    class_name, _, last_name = name.rpartition(".")
    rename(monkeypatch, getattr(owner, class_name) if class_name else owner, last_name)
    expected = f"{library.__name__} {library.__version__} has no {module}.{name},"
    with pytest.raises(ap.ArrowpackError, match=re.escape(expected)):
        use()


def test_a_renamed_module_raises_once_its_library_is_imported(monkeypatch):
    assert internals.caller("a_library.trainer", "Trainer", ["train"]) is None
    monkeypatch.setitem(sys.modules, "a_library", types.ModuleType("a_library"))
    with pytest.raises(ap.ArrowpackError, match=r"has no a_library\.trainer,"):
        internals.caller("a_library.trainer", "Trainer", ["train"])


def test_a_module_that_is_not_imported_yet_has_no_caller(monkeypatch):
    need("transformers")
    monkeypatch.delitem(sys.modules, "transformers.trainer", raising=False)
    assert internals.training_trainer() is None
