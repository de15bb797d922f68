"""`Mix` on real folders."""

import json
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.storage.pack_reader import PackReader
from tests.helpers import ROOT, read_packs

STORED = ROOT / "tests" / "storage"


def as_lists(pack):
    return {name: list(values) for name, values in pack.items()}


def assert_is_at_its_origin(mix):
    parts = {}
    for index, pack in enumerate(mix):
        _, part, row = mix.origin(index)
        parts[part] = parts.get(part) or pq.read_table(part).to_pylist()
        assert as_lists(pack) == parts[part][row]


@pytest.mark.parametrize("large_groups", [False, True])
def test_each_pack_is_the_one_at_its_origin(folder, monkeypatch, large_groups):
    if large_groups:
        monkeypatch.setattr("arrowpack.loading.mix.mix_reader._MAX_SLAB_TOKENS", 200)
        monkeypatch.setattr("arrowpack.loading.mix.mix_reader._SLAB_TOKENS", 100)
    web = [folder("a", [9, 20] * 300, shard_size=3000), folder("b", [30] * 50, 10**5)]
    mix = ap.Mix(
        {"web": web, "code": folder("c", [17] * 90, 10**6)},
        [(300, {"web": 1}), (500, {"web": 2, "code": 1})],
        lanes=6,
    )
    assert_is_at_its_origin(mix)
    assert as_lists(pickle.loads(pickle.dumps(mix))[-1]) == as_lists(mix[799])
    with pytest.raises(IndexError):
        mix.origin(800)


@pytest.mark.parametrize(
    "name", ["format-1/folder", "format-1/file.parquet", "format-2/folder", "release-0.2/text/chat"]
)
def test_every_released_format_is_read_whole(name):
    stored = read_packs(STORED / name).to_pylist()
    mix = ap.Mix({"a": STORED / name}, [(len(stored), {"a": 1})])
    assert sorted(map(str, stored)) == sorted(
        str({key: one.tolist() for key, one in pack.items()}) for pack in mix
    )


@pytest.mark.parametrize("lists_columns", [True, False])
def test_only_the_parts_that_are_needed_are_read(folder, lists_columns):
    sources = {name: folder(name, [20] * 50) for name in "ab"}
    stages = [(10, {"a": 1}), (10, {"b": 1})]
    expected = as_lists(ap.Mix(sources, stages)[15])
    (sources["a"] / "part-00000.parquet").unlink()
    for path in () if lists_columns else (one / "_arrowpack.json" for one in sources.values()):
        path.write_text(
            json.dumps(
                {key: one for key, one in json.loads(path.read_text()).items() if key != "columns"}
            )
        )
    mix = ap.Mix(sources, stages)
    assert as_lists(mix[15]) == expected
    with pytest.raises(OSError, match=r"a/part-00000\.parquet"):
        mix[0]


def test_a_part_that_has_changed_is_refused(folder):
    one, other = folder("a", [20] * 50), folder("b", [20] * 50, 1)
    shutil.copy(other / "part-00000.parquet", one)
    with pytest.raises(ValueError, match="has changed"):
        ap.Mix({"a": one}, [(5, {"a": 1})])[0]


def test_a_rank_decodes_about_its_share(folder, monkeypatch):
    sources = {name: folder(name, [20] * 8000) for name in "abcdef"}
    mix, rows, read = (
        ap.Mix(sources, [(24_000, dict.fromkeys(sources, 1))], lanes=16),
        [],
        PackReader.row_group,
    )

    def counting(*args):
        rows.append(len(table := read(*args)))
        return table

    monkeypatch.setattr(PackReader, "row_group", counting)
    for index in range(3, len(mix), 8):
        mix[index]
    assert 3000 <= sum(rows) < 2 * 3000


@pytest.fixture
def kinds(tmp_path):
    """Folders with different loss masks. The first also has a column of its own."""
    columns = {
        "chat": {"assistant_masks": [[0, 0, 1]], "id": [1]},
        "alpaca": {"completion_mask": [[0, 1, 1]]},
        "labelled": {"labels": [[-100, -100, 7]]},
        "text": {},
    }
    for name, own in columns.items():
        pq.write_table(pa.table({"input_ids": [[5, 6, 7]], **own}), tmp_path / "in.parquet")
        ap.pack_files(
            tmp_path / "in.parquet", tmp_path / name, 4, pad=True, pad_values={"input_ids": 0}
        )
    return {name: tmp_path / name for name in columns}


def test_a_missing_loss_mask_trains_every_token(kinds):
    stages = [(1, {name: 1}) for name in kinds]
    with pytest.raises(ValueError, match=r"alpaca has no 'id'.*columns="):
        ap.Mix(kinds, stages)
    masks = ["assistant_masks", "completion_mask", "labels"]
    chat, _, _, text = packs = list(
        map(as_lists, ap.Mix(kinds, stages, columns=["input_ids", *masks]))
    )
    assert all(pack.keys() == {"input_ids", "seq_lengths", "segment_ids", *masks} for pack in packs)
    assert [text[name] for name in masks] == [[1, 1, 1, 0], [1, 1, 1, 0], [5, 6, 7, -100]]
    assert [chat[name] for name in masks] == [[0, 0, 1, 0], [1, 1, 1, 0], [5, 6, 7, -100]]
    shares = {kinds["alpaca"]: 1, kinds["text"]: 1}
    assert [pack["completion_mask"].sum() for pack in ap.PackedDataset(shares, seed=None)] == [2, 3]


def test_a_loss_mask_is_kept_without_being_named(kinds):
    chat, text = ap.Mix(kinds, [(1, {"chat": 1}), (1, {"text": 1})], columns=["input_ids"])
    assert chat.keys() == {"input_ids", "seq_lengths", "segment_ids", "assistant_masks"}
    assert chat["assistant_masks"].tolist() == [0, 0, 1, 0]
    assert text["assistant_masks"].tolist() == [1, 1, 1, 0]
    with pytest.raises(ValueError, match="Did you mean 'input_ids'"):
        ap.Mix(kinds, [(2, {"text": 1})], columns=["input_id"])


def test_unlike_folders_are_not_mixed(folder):
    with pytest.raises(ValueError, match="differ in seq_length"):
        ap.Mix({"a": [folder("a", [20]), folder("b", [20], seq_length=64)]}, [(2, {"a": 1})])
