import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Makes a folder with small row groups. Its token ids are distinct, and start at `first`."""
    monkeypatch.setattr("arrowpack.jobs.pack.parts.PACKS_ROW_GROUP_BYTES", 4000)

    def make(name, lengths, first=0, seq_length=32, **options):
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        ids = pa.ListArray.from_arrays(offsets, first + np.arange(offsets[-1], dtype=np.int32))
        pq.write_table(pa.table({"input_ids": ids}), tmp_path / f"{name}.parquet")
        options = {"window": "all", "shard_size": 100_000, **options}
        ap.pack_files(tmp_path / f"{name}.parquet", tmp_path / name, seq_length, **options)
        return tmp_path / name

    return make
