"""Tokenised rows as people have them: with padding, and with loss masks of other names."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import arrowpack as ap
from tests.generators import options, stored
from tests.helpers import CORPUS, SMALL, need, read_packs, shrink_blocks

PADDING = "padding tokens that the attention mask marks"


def padded(rows, pads):
    """Rows with `(left, right)` pad tokens, and their attention mask."""
    result = []
    for row, (left, right) in zip(rows, pads, strict=True):
        own = {**row, "attention_mask": [1] * len(row["input_ids"])}
        lists = {name: value for name, value in own.items() if isinstance(value, list)}
        result.append(own | {name: [0] * left + lists[name] + [0] * right for name in lists})
    return result


@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 3), st.integers(0, 3)), min_size=1),
    options(),
    st.sampled_from([pa.int8(), pa.int64(), pa.float32(), pa.bool_()]),
    st.data(),
)
def test_padded_rows_give_the_packs_of_unpadded_ones(shapes, chosen, kind, data):
    rows = [{"input_ids": [100 * n + at for at in range(s[0])]} for n, s in enumerate(shapes)]
    chosen = {**chosen, "group_by": None}

    def pack(pads):
        given_rows, reports = padded(rows, pads), []
        masks = [pa.array(row["attention_mask"], pa.int8()).cast(kind) for row in given_rows]
        columns = {
            "input_ids": pa.array([row["input_ids"] for row in given_rows], pa.list_(pa.int32())),
            "attention_mask": data.draw(stored([m.to_pylist() for m in masks], pa.list_(kind))),
        }
        with pytest.MonkeyPatch.context() as patch:
            shrink_blocks(patch)
            return ap.pack(pa.table(columns), on_report=reports.append, **chosen), reports[0]

    packs, report = pack([shape[1:] for shape in shapes])
    assert (packs, report) == pack([(0, 0)] * len(rows))
    assert report.notes.get(PADDING, 0) == sum(left + right for _, left, right in shapes)


@pytest.mark.parametrize("how", [{}, {"window": "all"}, {"holdout": 0.3}])
def test_a_job_leaves_out_the_padding_and_verifies(tmp_path, cli, how):
    rows = CORPUS.to_pylist()
    for name, pads in [("plain", [(0, 0)] * 600), ("padded", [(n % 3, 70) for n in range(600)])]:
        pq.write_table(pa.Table.from_pylist(padded(rows, pads)), tmp_path / f"{name}.parquet")
        report = ap.pack_files(tmp_path / f"{name}.parquet", tmp_path / name, 64, **how)
    assert report.notes == {PADDING: 600 * 71}
    assert cli("verify", tmp_path / "padded.parquet", tmp_path / "padded").code == 0
    for split in ("train", "validation") if "holdout" in how else ("",):
        assert read_packs(tmp_path / "padded" / split) == read_packs(tmp_path / "plain" / split)


def test_datasets_and_streams_leave_out_the_padding():
    rows = padded(CORPUS.to_pylist(), [(0, 5)] * 600)
    dataset = Dataset.from_list(rows)
    results = [
        ap.pack_dataset(dataset.shuffle(0), 64),
        ap.pack_dataset(dataset.to_iterable_dataset(), 64),
        dataset.map(ap.pack, batched=True, fn_kwargs={"seq_length": 64}),
        pa.Table.from_batches(
            ap.pack_stream(dataset.data.table, 64, window=SMALL["window"])
        ).to_pylist(),
    ]
    expected = sorted(token for ids in CORPUS["input_ids"].to_pylist() for token in ids)
    for packs in results:
        assert sorted(token for pack in packs for token in pack["input_ids"]) == expected


@pytest.mark.parametrize(
    ("mask", "found"),
    [([1, 0, 1], "a 0 between real tokens"), ([1, 1, 2], "the value 2"), ([1, None, 0], "nan")],
)
def test_a_mask_that_is_not_of_padding_is_refused(mask, found):
    rows = {"input_ids": [[1], [2, 3, 4]], "attention_mask": [[1], mask]}
    with pytest.raises(ValueError, match=f"{found} in row 1"):
        ap.pack(rows, 8)


MASK_NAMES = ["loss_mask", "loss_masks", "assistant_mask", "response_mask", "label_mask"]


@pytest.mark.parametrize("name", MASK_NAMES)
def test_a_loss_mask_of_another_name_is_counted(name):
    reports = []
    ap.pack({"input_ids": [[5, 6, 7, 8]], name: [[0, 0, 0, 1]]}, 8, on_report=reports.append)
    assert reports[0].tokens_trained == 1


def collated(name, values, **options):
    need("torch")
    from arrowpack.torch import Collator

    return Collator(flatten=True, **options)(
        ap.pack({"input_ids": [[5, 6, 7, 8]], name: [values]}, 8)
    )


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize("kind", [int, bool, float])
def test_the_collator_uses_a_loss_mask_of_another_name(name, kind):
    batch = collated(name, [kind(value) for value in (0, 0, 0, 1)])
    assert batch["labels"].tolist() == [[-100, -100, -100, 8]]


@pytest.mark.parametrize("name", ["mask", "prompt_mask", "loss_weights", "loss_scale", "weights"])
def test_the_collator_refuses_a_mask_that_it_cannot_read(name):
    with pytest.raises(ValueError, match=rf"keep=\['{name}'\]"):
        collated(name, [0, 0, 0, 1])
    assert collated(name, [0, 0, 0, 1], keep=[name])[name].tolist() == [[0, 0, 0, 1]]


def test_the_collator_refuses_weights_in_a_loss_mask():
    with pytest.raises(ValueError, match="0 or 1 for each token"):
        collated("loss_mask", [0, 0.5, 0.5, 1])
