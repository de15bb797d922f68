"""What release 0.3 wrote with its defaults, and the order in which it read.

These are pins of released behaviour. `release-0.3/` is never made again.
"""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset

import arrowpack as ap
from arrowpack.text import rows
from arrowpack.text.chat.renderer import Rendered
from tests.helpers import need, read_packs
from tests.storage.test_release_2 import TOKENIZER, order_of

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


def test_verify_uses_the_stored_row_format(cli, monkeypatch, tmp_path):
    def detect(_, options):
        return (rows.PlainText(options),)

    folder, source = copy_of("chats", tmp_path)
    monkeypatch.setattr("arrowpack.jobs.inputs.detect_formats", detect)
    assert cli("verify", source, folder, "--tokenizer", TOKENIZER).out.startswith("Verified")


def test_a_key_that_now_needs_a_decision_does_not_stop_verify(tmp_path, cli):
    folder, source = copy_of("chats", tmp_path)
    lines = source.read_text(encoding="utf-8")
    flagged = lines.replace('"assistant"', '"assistant", "edited": false')
    assert flagged != lines
    source = tmp_path / source.name
    source.write_text(flagged, encoding="utf-8")
    assert cli("verify", source, folder, "--tokenizer", TOKENIZER).code == 0


def test_verify_names_the_release_if_rows_are_now_read_differently(cli, monkeypatch, tmp_path):
    folder, source = copy_of("chats", tmp_path)
    monkeypatch.setattr(
        "arrowpack.text.encoder.Encoder._text",
        lambda _, texts: Rendered(["", "".join(texts)], True, True),
    )
    monkeypatch.setattr(
        "arrowpack.text.chat.renderer.trained_turns", lambda chat, _: [True] * len(chat.messages)
    )
    assert "Release 0.3 wrote" in cli("verify", source, folder, "--tokenizer", TOKENIZER).err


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
