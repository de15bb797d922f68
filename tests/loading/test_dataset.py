import pickle
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.loading.row_groups import RowGroups
from tests.helpers import ROOT, python, read_packs, table_of
from tests.text.chats import GPT2

FORMAT_1 = ROOT / "tests" / "storage" / "format-1"


def firsts(dataset, indices=None):
    return [int(dataset[i]["input_ids"][0]) for i in indices or range(len(dataset))]


def as_lists(dataset):
    return [{name: list(values) for name, values in row.items()} for row in dataset]


@pytest.mark.parametrize("name", ["folder", "file.parquet"])
def test_format_1_is_read_whole(name):
    stored = read_packs(FORMAT_1 / name).to_pylist()
    assert as_lists(ap.PackedDataset(FORMAT_1 / name, seed=None)) == stored
    shuffled = as_lists(ap.PackedDataset(FORMAT_1 / name, seed=1))
    assert shuffled != stored
    assert all(shuffled.count(row) == stored.count(row) for row in stored + shuffled)


@pytest.mark.parametrize("packs", [1, 2, 191, 192, 193, 7001])
def test_each_pack_comes_once_per_epoch(folder, packs):
    dataset = ap.PackedDataset(folder("a", [20] * packs), seed=0)
    orders = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        orders.append(firsts(dataset))
        assert sorted(orders[-1]) == list(range(0, 20 * packs, 20))
    assert orders[0] != orders[1] or packs <= 2


def test_a_source_that_repeats_has_a_new_order_each_time(folder):
    order = firsts(ap.PackedDataset({folder("a", [20] * 384): 1}, seed=0, tokens=2 * 20 * 384))
    assert sorted(order[:384]) == sorted(order[384:])
    assert order[:384] != order[384:]


@pytest.mark.slow
def test_a_pack_depends_on_nothing_but_its_index(folder, tmp_path):
    paths = [folder("a", [20] * 4000), folder("b", [30] * 50, 10**6)]
    dataset = ap.PackedDataset(dict(zip(paths, [3, 1], strict=True)), seed=5, tokens=150_000)
    expected = firsts(dataset)
    dataset[0]["input_ids"][:] = -1
    indices = [0, *np.random.default_rng(0).integers(-len(dataset), len(dataset), 200).tolist()]
    copies = [shutil.copytree(path, tmp_path / "moved" / path.name).as_uri() for path in paths]
    moved = ap.PackedDataset(dict(zip(copies, [0.75, 0.25], strict=True)), seed=5, tokens=150_000)
    for other in (dataset, pickle.loads(pickle.dumps(dataset)), moved):
        assert firsts(other, indices) == [expected[i] for i in indices]
    with pytest.raises(IndexError):
        dataset[len(dataset)]


@pytest.mark.parametrize("packs", [300, 20_000])
def test_a_folder_stored_longest_first_is_well_shuffled(folder, packs):
    path = folder("a", np.random.default_rng(0).integers(17, 33, packs), seed=None)
    lengths = np.array([len(row["input_ids"]) for row in ap.PackedDataset(path)])
    batches = lengths[: packs // 64 * 64].reshape(-1, 64).mean(axis=1)
    assert np.abs(batches - lengths.mean()).max() < 4 * lengths.std() / 8
    assert abs(np.corrcoef(np.arange(packs), lengths)[0, 1]) < 0.2
    assert abs(np.corrcoef(lengths[1:], lengths[:-1])[0, 1]) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("shares", [[1], [1, 1], [0.7, 0.23, 0.07]])
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_rank_reads_little_more_than_its_share(folder, monkeypatch, shares, ranks):
    paths = [folder(str(n), [32] * int(40_000 * one / sum(shares))) for n, one in enumerate(shares)]
    dataset = ap.PackedDataset(dict(zip(paths, shares, strict=True)), seed=0)
    read, rows = RowGroups.read, []

    def counting(self, group):
        rows.append(self.rows[group])
        return read(self, group)

    monkeypatch.setattr(RowGroups, "read", counting)
    packs = len(firsts(dataset, range(ranks - 1, len(dataset), ranks)))
    assert packs <= sum(rows) < 2 * packs


def test_a_mix_has_its_shares_of_tokens_everywhere(folder):
    shares = {
        folder("a", [17] * 9000): 0.6,
        folder("b", [32] * 2000, 10**6): 0.3,
        folder("c", [25] * 70, 2 * 10**6): 0.1,
    }
    dataset = ap.PackedDataset(shares, seed=0, tokens=200_000)
    ids = [row["input_ids"] for row in dataset]
    sources, lengths = np.array([(one[0] // 10**6, len(one)) for one in ids]).T
    assert 200_000 <= lengths.sum() < 200_100
    window = np.ones(1000)
    for source, share in enumerate(shares.values()):
        ours = np.convolve(lengths * (sources == source), window, "valid")
        assert np.abs(ours / np.convolve(lengths, window, "valid") - share).max() < 0.005
    assert list(dataset.passes.values()) == pytest.approx([0.784, 0.9375, 11.43], abs=0.005)
    passes = np.array([one[0] for one in ids if one[0] >= 2 * 10**6][:770]).reshape(11, 70)
    assert (np.sort(passes) == 2 * 10**6 + 25 * np.arange(70)).all()
    assert len(set(map(tuple, passes))) == 11


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_shares_hold_where_a_source_has_full_and_nearly_empty_packs(folder, seed):
    uneven = folder(
        "a", np.random.default_rng(0).integers(1, 33, 30_000), max_sequences=1, seed=None
    )
    dataset = ap.PackedDataset({uneven: 0.5, folder("b", [32] * 9000, 10**6): 0.5}, seed=seed)
    ids = [row["input_ids"] for row in dataset]
    is_even, lengths = np.array([(one[0] >= 10**6, len(one)) for one in ids]).T
    even, both = (np.convolve(one, np.ones(4000), "valid") for one in (lengths * is_even, lengths))
    assert np.abs(even / both - 0.5).max() < 0.007


def test_without_tokens_a_mix_ends_with_its_first_source(folder):
    a, b = folder("a", [20] * 900), folder("b", [30] * 100, 10**6)
    dataset = ap.PackedDataset({a: 0.7, b: 0.3}, seed=0)
    found = firsts(dataset)
    assert len(set(found)) == len(found)
    assert Counter(one // 10**6 for one in found) == {0: pytest.approx(350, abs=1), 1: 100}
    assert dataset.passes[b] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_length": 64}, "seq_length, 32 and 64"),
        ({"position_start": 2}, "position_start"),
        ({"row_index": "row"}, "the columns"),
    ],
)
def test_unlike_folders_are_not_mixed(folder, options, message):
    with pytest.raises(ValueError, match=message):
        ap.PackedDataset({folder("a", [5]): 1, folder("b", [5], **options): 1})


@pytest.mark.slow
def test_other_tokenizers_are_not_mixed(tmp_path):
    (tmp_path / "a.txt").write_text("Some words.")
    for name, tokenizer in (("a", GPT2), ("b", "HuggingFaceTB/SmolLM2-135M-Instruct")):
        ap.prepare(tmp_path / "a.txt", tmp_path / name, 32, tokenizer=tokenizer)
    with pytest.raises(ValueError, match="tokenizer"):
        ap.PackedDataset({tmp_path / "a": 1, tmp_path / "b": 1})


@pytest.mark.parametrize("source", [{}, 3, {"a": 0}, {"a": "1"}, {"a": float("nan")}])
def test_bad_sources_are_refused(source):
    with pytest.raises(ap.ArrowpackError, match=r"(?i)share"):
        ap.PackedDataset(source)


@pytest.mark.parametrize(
    "options",
    [
        {"position_start": 2},
        {"position_ids": False},
        {"align": 4, "pad_values": {"input_ids": 0}},
        {"budgets": {"labels": 9}},
    ],
)
@pytest.mark.parametrize("own", [{}, {"position_ids": [[7, 7, 7], [], [9], [3, 1]]}])
def test_positions_are_the_stored_ones(tmp_path, options, own):
    ids = [[1, 2, 3], [], [4], [5, 6]]
    labels = [[1], [2, 3], [], [4]] if "budgets" in options else ids
    pq.write_table(pa.table({"input_ids": ids, "labels": labels, **own}), tmp_path / "in.parquet")
    ap.pack_files(tmp_path / "in.parquet", tmp_path / "out", 8, **options)
    dataset, stored = ap.PackedDataset(tmp_path / "out", seed=None), read_packs(tmp_path / "out")
    assert as_lists(dataset) == stored.to_pylist()
    types = [(name, pa.from_numpy_dtype(values.dtype)) for name, values in dataset[0].items()]
    assert types == [(field.name, field.type.value_type) for field in stored.schema]


def test_carried_columns_keep_their_values(tmp_path):
    more = {"note": ["a", None], "big": [2**62 + 1, None], "meta": [{"a": [1]}, {"a": []}]}
    table = pa.table({**table_of([3, 2]).to_pydict(), **more, "ok": [True, False]})
    for name, values in {
        "map": pa.array([[("a", 1), ("b", 2)], []], pa.map_(pa.string(), pa.int8())),
        "pair": pa.array([[1.5, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "tags": pa.array([None, [{"a": ["x", "y"], "b": 1}, None]]),
        "choice": pa.array(["a", "b"]).dictionary_encode(),
        "nothing": pa.nulls(2),
    }.items():
        table = table.append_column(name, values)
    pq.write_table(table, tmp_path / "in.parquet")
    ap.pack_files(tmp_path / "in.parquet", tmp_path / "out", 8, carry=["pair", "tags"])
    assert (
        as_lists(ap.PackedDataset(tmp_path / "out", seed=None))
        == read_packs(tmp_path / "out").to_pylist()
    )


@pytest.mark.parametrize("old", [False, True])
def test_a_flipped_bit_never_gives_wrong_rows(folder, tmp_path, old):
    path = shutil.copytree(FORMAT_1 / "folder", tmp_path / "a") if old else folder("a", [9] * 40)
    expected, part = as_lists(ap.PackedDataset(path)), path / "part-00000.parquet"
    data, random, errors = part.read_bytes(), np.random.default_rng(0), 0
    # Checksums don't cover a page's header, which is at the start.
    for bit in [*range(32, 300), *random.integers(8 * len(data), size=200)]:
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        part.write_bytes(damaged)
        try:
            assert as_lists(ap.PackedDataset(path)) == expected, bit
        except ap.ArrowpackError:
            errors += 1
    assert errors > 100


def test_a_missing_or_replaced_part_is_an_error(folder):
    path = folder("a", [20] * 12_000)
    dataset = ap.PackedDataset(path, seed=None)
    shutil.copy(path / "part-00002.parquet", path / "part-00000.parquet")
    with pytest.raises(ValueError, match=r"part-00000.* changed"):
        dataset[0]
    (path / "part-00000.parquet").unlink()
    with pytest.raises(FileNotFoundError, match="part-00000"):
        ap.PackedDataset(path)


def test_it_needs_no_torch():
    code = "import sys, arrowpack; arrowpack.PackedDataset(sys.argv[1], seed=0)[0]; "
    result = python("-c", code + "print('torch' in sys.modules)", FORMAT_1 / "folder")
    assert result.stdout == "False\n", result.stderr
