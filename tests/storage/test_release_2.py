"""What release 0.2 wrote, and the order in which it read. `release-0.2/` is never made again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import arrowpack as ap
from tests.helpers import contents, need, read_packs

STORED = Path(__file__).parent / "release-0.2"
TOKENIZER = STORED / "text" / "tokenizer"
ORDERS = json.loads((STORED / "loading" / "orders.json").read_text(encoding="utf-8"))
JOBS = {
    **{f"text/{one}": f"text/{one}.jsonl" for one in ("text", "chat", "completion", "alpaca")},
    "text/pairs": "text/pairs.jsonl",
    "text/holdout": "text/pairs.jsonl",
    "holdout": "holdout.jsonl",
}


@pytest.fixture(params=JOBS)
def job(request, tmp_path):
    """A copy of the stored folder, and its source."""
    if request.param.startswith("text"):
        need("transformers")
    return shutil.copytree(STORED / request.param, tmp_path / "job"), STORED / JOBS[request.param]


def splits(folder):
    return sorted(path.parent for path in folder.rglob("_arrowpack.json"))


def stop(folder, source):
    """Make the job unfinished, without its last part. Returns the call that resumes it."""
    for split in splits(folder):
        manifest = json.loads((split / "_arrowpack.json").read_text(encoding="utf-8"))
        manifest["inputs"][0].update(path=source.as_posix(), modified_ns=source.stat().st_mtime_ns)
        (split / "_arrowpack.json").write_text(json.dumps({**manifest, "finished": False}))
    max(split.glob("part-*")).unlink()
    stored = manifest["options"]
    options = {name: stored.get(name) for name in ("seq_length", "shard_size", "seed", "holdout")}
    if stored["transform"] is None:
        options.update(row_index=stored["row_index"], overflow=stored["overflow"])
        return lambda **more: ap.pack_files(source, folder, **options, **more)
    options.update(tokenizer=TOKENIZER, keep=stored["carry"])
    return lambda **more: ap.prepare(source, folder, **options, **more)


def test_a_job_verifies_loads_and_unpacks(job, cli, tmp_path):
    folder, source = job
    assert cli("verify", source, folder, "--tokenizer", TOKENIZER).out.startswith("Verified")
    for number, split in enumerate(splits(folder)):
        packs = read_packs(split)
        loaded = [pack["input_ids"].tolist() for pack in ap.PackedDataset(split, seed=None)]
        assert loaded == packs["input_ids"].to_pylist()
        assert cli("unpack", split, tmp_path / f"rows{number}").code == 0
        assert read_packs(tmp_path / f"rows{number}").to_pylist() == ap.unpack(packs).to_pylist()


def order_of(packs):
    """The first token of a stored pack identifies it."""
    firsts = [int(pack["input_ids"][0]) for pack in packs]
    return hashlib.sha256(json.dumps(firsts).encode()).hexdigest()[:16]


@pytest.fixture(params=ORDERS)
def stored(request, monkeypatch):
    monkeypatch.chdir(STORED / "loading")
    return ORDERS[request.param]


def test_a_dataset_keeps_its_order(stored):
    dataset = ap.PackedDataset(**{"seed": None, **stored["arguments"]})
    assert len(dataset) == stored["packs"]
    for epoch, order in enumerate(stored["epochs"]):
        dataset.set_epoch(epoch)
        assert order_of(dataset) == order


def test_a_loaders_state_resumes_at_the_same_pack(stored):
    need("torch")
    from arrowpack.torch import PackedLoader

    loader = PackedLoader(ap.PackedDataset(**{"seed": None, **stored["arguments"]}), 4)
    loader.load_state_dict(stored["state"])
    assert order_of(pack for batch in loader for pack in batch) == stored["rest"]


def test_a_samplers_state_resumes_at_the_same_batch():
    need("torch")
    from arrowpack.torch import BalancedSampler

    stored = json.loads((STORED / "loading" / "sampler.json").read_text(encoding="utf-8"))
    lengths = [[n % 7 + 1, n % 3 + 1] for n in range(24)]
    sampler = BalancedSampler(lengths, num_replicas=2, rank=1, batch_size=2, seed=3)
    sampler.load_state_dict(stored["state"])
    assert list(sampler) == stored["rest"]


@pytest.mark.parametrize("job", ["holdout", "text/chat", "text/holdout"], indirect=True)
def test_an_unfinished_job_is_refused_untouched_until_it_is_overwritten(job, cli):
    folder, source = job
    resume = stop(folder, source)
    before = list(map(contents, splits(folder)))
    with pytest.raises(FileExistsError, match=r"release 0\.[23] began it.*overwrite"):
        resume()
    assert list(map(contents, splits(folder))) == before
    resume(overwrite=True)
    assert cli("verify", source, folder, "--tokenizer", TOKENIZER).out.startswith("Verified")
