"""What release 0.4 wrote with its defaults, and the order in which it read.

These are pins of released behaviour. `release-0.4/` is never made again.
"""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import contents, need, read_packs
from tests.storage.test_release_2 import TOKENIZER, order_of, stop
from tests.storage.test_release_3 import loader_of, rest_of

STORED = Path(__file__).parent / "release-0.4"
DATASETS = json.loads((STORED / "datasets.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["tokens", "padded", "words", "nulls", "chats"])
def test_a_folder_loads_and_unpacks(name, cli, tmp_path):
    packs = read_packs(STORED / name)
    loaded = [pack["seq_lengths"].tolist() for pack in ap.PackedDataset(STORED / name, seed=None)]
    assert loaded == packs["seq_lengths"].to_pylist()
    assert cli("unpack", STORED / name, tmp_path / "rows").code == 0
    assert read_packs(tmp_path / "rows").to_pylist() == ap.unpack(packs).to_pylist()


@pytest.mark.parametrize("name", ["tokens", "padded", "words", "chats"])
def test_a_folder_verifies(name, cli):
    if name == "chats":
        need("transformers")
    done = cli("verify", STORED / f"{name}.jsonl", STORED / name, "--tokenizer", TOKENIZER)
    assert done.out.startswith("Verified")


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("name", ["tokens", "chats"])
def test_a_job_with_a_missing_part_is_refused_untouched(name, is_finished, tmp_path):
    need("transformers")
    folder = shutil.copytree(STORED / name, tmp_path / "job")
    resume = stop(folder, STORED / f"{name}.jsonl")
    mark(folder, is_finished)
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"release 0\.4 began it.*overwrite"):
        resume()
    assert contents(folder) == before
    assert resume(overwrite=True).packs == len(read_packs(STORED / name))


@pytest.mark.parametrize("name", ["tokens", "chats"])
def test_the_same_call_on_a_finished_job_gives_its_report(name, tmp_path):
    need("transformers")
    folder = shutil.copytree(STORED / name, tmp_path / "job")
    call = stop(folder, STORED / f"{name}.jsonl")
    shutil.copy(max((STORED / name).glob("part-*")), folder)
    mark(folder, is_finished=True)
    before = contents(folder)
    assert call().packs == len(read_packs(folder))
    assert contents(folder) == before


def mark(folder, is_finished):
    manifest = json.loads((folder / "_arrowpack.json").read_text(encoding="utf-8"))
    (folder / "_arrowpack.json").write_text(json.dumps({**manifest, "finished": is_finished}))


@pytest.fixture(params=DATASETS)
def stored(request, monkeypatch):
    """A new dataset, and what the release recorded of it."""
    monkeypatch.chdir(STORED)
    recorded = DATASETS[request.param]
    return getattr(ap, request.param)(**recorded["arguments"]), recorded


def test_a_dataset_keeps_its_order(stored):
    dataset, recorded = stored
    for epoch, order in enumerate(recorded["epochs"]):
        dataset.set_epoch(epoch)
        assert order_of(dataset) == order


def test_a_loaders_state_resumes_at_the_same_pack(stored):
    dataset, recorded = stored
    loader = loader_of(dataset)
    loader.load_state_dict(recorded["loader"]["state"])
    assert rest_of(loader) == recorded["loader"]["rest"]


def test_a_datasets_own_state_loads(stored):
    dataset, recorded = stored
    dataset.load_state_dict(recorded["state"])
    assert json.loads(json.dumps(dataset.state_dict())) == recorded["state"]


def test_the_state_of_a_packed_stream_resumes_at_the_same_pack():
    saved = json.loads((STORED / "stream.json").read_text(encoding="utf-8"))
    lines = (STORED / "tokens.jsonl").read_text(encoding="utf-8").splitlines()
    source = Dataset.from_list([json.loads(line) for line in lines]).to_iterable_dataset()
    packed = ap.pack_dataset(source, 32, map_kwargs={"batch_size": 25})
    packed.load_state_dict(saved["state"])
    assert order_of(packed) == saved["rest"]
