from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, IterableDataset, IterableDatasetDict
from datasets.distributed import split_dataset_by_node

import arrowpack as ap
from tests.helpers import need, random_table, table_of

TABLE = random_table(120, 12)


def rows_of(shards):
    for shard in shards:
        yield from TABLE.slice(30 * shard, 30).to_pylist()


SOURCES = {
    "arrow": lambda: Dataset(TABLE).to_iterable_dataset(num_shards=4),
    "python": lambda: IterableDataset.from_generator(rows_of, gen_kwargs={"shards": [0, 1, 2, 3]}),
    "mapped": lambda: SOURCES["arrow"]().map(lambda batch: batch, batched=True, batch_size=7),
    "typed python": lambda: SOURCES["python"]().cast(Dataset(TABLE).features),
}


@pytest.fixture(params=SOURCES)
def source(request, monkeypatch):
    monkeypatch.setattr("arrowpack.hf.iterable._ROWS_PER_CHECKPOINT", 16)
    return SOURCES[request.param]()


def in_batches(source, **options):
    return ap.pack_dataset(source, 16, map_kwargs={"batch_size": 25}, **options)


def ids(packs):
    return [int(number) for pack in packs for number in pack["id"]]


def test_a_window_is_packed_like_a_table(source):
    packed = ap.pack_dataset(source, 16, row_index="row")
    assert isinstance(packed, IterableDataset)
    assert list(packed) == ap.pack(TABLE, 16, row_index="row", seed=0).to_pylist()


def test_batch_size_plans_each_batch_alone(source):
    batches = [ap.pack(TABLE.slice(first, 25), 16) for first in range(0, len(TABLE), 25)]
    assert list(in_batches(source, seed=None)) == pa.concat_tables(batches).to_pylist()


def test_rows_are_numbered_across_windows(source):
    assert all(pack["row"] == pack["id"] for pack in in_batches(source, row_index="row"))


def test_the_format_and_features_are_kept():
    splits = IterableDatasetDict(train=SOURCES["arrow"]().with_format("numpy"))
    packed = ap.pack_dataset(splits, 16)
    assert isinstance(packed, IterableDatasetDict)
    assert isinstance(next(iter(packed["train"]))["input_ids"], np.ndarray)
    assert packed["train"].features == ap.pack_dataset(Dataset(TABLE), 16).features


def test_untyped_rows_may_start_with_empty_ones(monkeypatch):
    monkeypatch.setattr("arrowpack.hf.iterable._ROWS_PER_CHECKPOINT", 1)
    rows = IterableDataset.from_generator(lambda: iter(table_of([0, 2, 0, 1]).to_pylist()))
    assert [pack["input_ids"] for pack in ap.pack_dataset(rows, 4)] == [[1, 2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("then", [lambda rows: rows, lambda rows: rows.map(dict)], ids=["", "map"])
def test_resuming_at_any_pack_loses_and_repeats_nothing(source, then):
    expected = list(then(in_batches(source, row_index="row")))
    for stop in range(len(expected) + 1):
        # Twice, since a state that was itself resumed must be right too.
        seen, state = [], None
        for count in (stop, 3, None):
            packed = then(in_batches(source, row_index="row"))
            if state is not None:
                packed.load_state_dict(state)
            seen += islice(packed, count)
            state = packed.state_dict() if seen else None
        assert seen == expected


def test_set_epoch_reshuffles_the_source(source):
    packed = in_batches(source.shuffle(seed=0, buffer_size=20))
    first = ids(packed)
    packed.set_epoch(1)
    assert ids(packed) != first
    assert sorted(ids(packed)) == sorted(first) == list(range(len(TABLE)))


@pytest.mark.parametrize("nodes", [2, 3])
def test_nodes_share_the_rows(source, nodes):
    parts = [ids(split_dataset_by_node(in_batches(source), rank, nodes)) for rank in range(nodes)]
    assert all(parts)
    assert sorted(number for part in parts for number in part) == list(range(len(TABLE)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_data_loader_workers_share_the_rows(source):
    loader = need("torch").utils.data.DataLoader(in_batches(source), None, num_workers=2)
    assert sorted(ids(loader)) == list(range(len(TABLE)))
