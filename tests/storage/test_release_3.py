"""What release 0.3 wrote with its defaults, and the order in which it read.

These are pins of released behaviour. `release-0.3/` is never made again.
"""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import need, read_packs
from tests.storage.test_format import identities
from tests.storage.test_release_2 import TOKENIZER, order_of, stop

STORED = Path(__file__).parent / "release-0.3"
MIXES = json.loads((STORED / "mixes.json").read_text(encoding="utf-8"))
STATES = json.loads((STORED / "states.json").read_text(encoding="utf-8"))


def copy_of(name, tmp_path):
    """A copy of the stored folder, and its source."""
    if name == "chats":
        need("transformers")
    return shutil.copytree(STORED / name, tmp_path / "job"), STORED / f"{name}.jsonl"


def loader_of(dataset):
    need("torch")
    from arrowpack.torch import PackedLoader

    return PackedLoader(dataset, 4)


def rest_of(loader):
    return order_of(pack for batch in loader for pack in batch)


@pytest.mark.parametrize("name", ["tokens", "padded", "masked", "chats"])
def test_a_folder_loads_and_unpacks(name, cli, tmp_path):
    packs = read_packs(STORED / name)
    loaded = [pack["input_ids"].tolist() for pack in ap.PackedDataset(STORED / name, seed=None)]
    assert loaded == packs["input_ids"].to_pylist()
    assert cli("unpack", STORED / name, tmp_path / "rows").code == 0
    assert read_packs(tmp_path / "rows").to_pylist() == ap.unpack(packs).to_pylist()


@pytest.mark.parametrize("name", ["tokens", "masked", "chats"])
def test_a_folder_verifies(name, cli, tmp_path):
    folder, source = copy_of(name, tmp_path)
    assert cli("verify", source, folder, "--tokenizer", TOKENIZER).out.startswith("Verified")


@pytest.mark.filterwarnings("ignore:Truncating")
@pytest.mark.parametrize("name", ["tokens", "masked", "chats"])
def test_a_job_resumes_to_the_same_packs_and_keeps_its_finished_parts(name, tmp_path):
    folder, source = copy_of(name, tmp_path)
    resume = stop(folder, source)
    finished = identities(folder)
    resume()
    assert read_packs(folder).equals(read_packs(STORED / name))
    assert identities(folder) > finished > set()


@pytest.fixture(params=MIXES)
def mix(request, monkeypatch):
    monkeypatch.chdir(STORED)
    return MIXES[request.param]


def test_a_mix_keeps_its_order(mix):
    dataset = ap.Mix(**mix["arguments"])
    for epoch, order in enumerate(mix["epochs"]):
        dataset.set_epoch(epoch)
        assert order_of(dataset) == order


def test_the_state_of_a_mix_resumes_at_the_same_pack(mix):
    for saved in mix["states"]:
        loader = loader_of(ap.Mix(**mix["arguments"]))
        loader.load_state_dict(saved["state"])
        assert rest_of(loader) == saved["rest"]


def test_the_state_of_an_unshuffled_dataset_resumes_at_the_same_pack():
    loader = loader_of(ap.PackedDataset(STORED / "tokens", seed=None))
    loader.load_state_dict(STATES["dataset"]["state"])
    assert rest_of(loader) == STATES["dataset"]["rest"]


def test_the_state_of_an_unshuffled_dataset_is_refused_by_a_default_one():
    with pytest.raises(ap.ArrowpackError, match="Open the dataset with seed=None"):
        loader_of(ap.PackedDataset(STORED / "tokens")).load_state_dict(STATES["dataset"]["state"])


def test_the_state_of_a_packed_stream_resumes_at_the_same_pack():
    lines = (STORED / "tokens.jsonl").read_text(encoding="utf-8").splitlines()
    source = Dataset.from_list([json.loads(line) for line in lines]).to_iterable_dataset()
    packed = ap.pack_dataset(source, 16, map_kwargs={"batch_size": 25})
    packed.load_state_dict(STATES["stream"]["state"])
    assert order_of(packed) == STATES["stream"]["rest"]
