"""TRL's installed `pack_dataset` is the oracle for the strategies that we share with it."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import need, shared, table_of

pytestmark = pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])


def assert_equal_packs(table, seq_length, strategy, batch_size):
    dataset, how = Dataset(table), {"batch_size": batch_size}
    theirs = need("trl").pack_dataset(dataset, seq_length, strategy, how).data.table
    overflow = "truncate" if strategy == "bfd" else None
    ours = ap.pack_dataset(dataset, seq_length, strategy, how, overflow=overflow).data.table
    assert ours.select(theirs.column_names).equals(theirs)
    if batch_size is None:
        packed = ap.pack(table, seq_length, strategy, overflow=overflow)
        assert packed.select(theirs.column_names).equals(theirs)


@pytest.mark.parametrize("seed", range(10))
def test_random_input(strategy, seed):
    rng = np.random.default_rng(seed)
    seq_length = int(rng.integers(2, 300))
    table = table_of(rng.integers(0, seq_length * rng.uniform(0.5, 3) + 2, 600)).drop_columns("id")
    assert_equal_packs(table, seq_length, strategy, [None, 97][seed % 2])


@pytest.mark.parametrize("batch_size", [None, 1000])
@pytest.mark.parametrize(("name", "seq_length"), [("gsm8k", 256), ("rust_book", 2048)])
def test_real_tokens(strategy, name, seq_length, batch_size):
    table = pq.read_table(shared(f"tokens/{name}_gpt2.parquet"))
    table = table.select([name for name in table.column_names if name != "id"])
    assert_equal_packs(table, seq_length, strategy, batch_size)
