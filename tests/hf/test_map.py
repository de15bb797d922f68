"""`ap.pack` as the function of `map`."""

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, List
from datasets.formatting.formatting import PythonArrowExtractor

import arrowpack as ap
from tests.helpers import need, random_table, table_of

FORMATS = [None, "arrow", "numpy", "pandas", "polars", "torch"]


def mapped(dataset, **options):
    return dataset.map(ap.pack, batched=True, fn_kwargs={"seq_length": 8, **options})


@pytest.mark.filterwarnings("ignore:To copy construct")  # datasets makes tensors twice
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("lengths", [[3, 5, 2, 7, 0, 1], [4, 4, 4]], ids=["ragged", "even"])
@pytest.mark.parametrize("iterable", [False, True], ids=["dataset", "iterable"])
def test_map_works_as_typed_in_every_format(form, lengths, iterable):
    if form in ("polars", "torch"):
        need(form)
    table = table_of(lengths).append_column("text", [[str(n) for n in lengths]])
    dataset = Dataset(table).to_iterable_dataset() if iterable else Dataset(table)
    rows = list(mapped(dataset.with_format(form)).with_format(None))
    rows = [{name: np.asarray(values).tolist() for name, values in row.items()} for row in rows]
    assert rows == ap.pack(table, 8).to_pylist()


def test_no_column_keeps_the_old_row_count():
    packed = mapped(Dataset.from_dict({"input_ids": [[1], [2]], "id": [7, 8]}))
    assert (len(packed), packed[0]["id"]) == (1, [7, 8])


def test_later_batches_pack_their_own_rows():
    dataset = Dataset.from_dict({"input_ids": [[21, 22], [31, 32]]})
    options = {"seq_length": 2, "strategy": "wrapped"}
    packed = dataset.map(ap.pack, batched=True, batch_size=1, fn_kwargs=options)
    assert packed[:]["input_ids"] == [[21, 22], [31, 32]]


def test_no_token_becomes_a_python_object(monkeypatch):
    for method in ("extract_row", "extract_column", "extract_batch"):
        monkeypatch.setattr(PythonArrowExtractor, method, lambda *_: pytest.fail("left Arrow"))
    table = random_table(50, 8)
    assert mapped(Dataset(table)).data.table.equals(ap.pack(table, 8))


def test_changes_to_a_lazy_batch_are_packed():
    def add_mask(batch):
        batch["mask"] = [[1] * len(row) for row in batch["input_ids"]]
        del batch["labels"]
        return ap.pack(batch, 8)

    packed = Dataset(table_of([1, 2])).map(add_mask, batched=True)
    assert packed[0]["mask"] == [1, 1, 1]
    assert "labels" not in packed.column_names


def test_feature_types_survive_packing_and_unpacking():
    dataset = Dataset(table_of([1, 2])).cast_column("id", ClassLabel(names=["no", "yes"]))
    packed = mapped(dataset)
    assert packed.features["id"] == List(dataset.features["id"])
    assert packed.map(ap.unpack, batched=True).features == dataset.features


def test_a_forgotten_batched_is_named():
    with pytest.raises(ap.ArrowpackError, match="batched=True"):
        Dataset(table_of([1, 2])).map(ap.pack, fn_kwargs={"seq_length": 8})


def test_the_cache_knows_the_version_and_the_options(tmp_path, monkeypatch):
    Dataset(table_of([1, 2])).save_to_disk(tmp_path)
    dataset = Dataset.load_from_disk(tmp_path)
    first = mapped(dataset).cache_files
    assert mapped(dataset).cache_files == first
    assert mapped(dataset, position_start=2).cache_files != first
    monkeypatch.setattr(ap, "__version__", "99")
    assert mapped(dataset).cache_files != first
