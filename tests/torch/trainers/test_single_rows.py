"""Rows that aren't packed pass the collator as packs of one sequence."""

import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, need

torch, transformers, trl, datasets = map(need, ("torch", "transformers", "trl", "datasets"))
from arrowpack.torch import Collator, enable_packing  # noqa: E402
from tests.torch.trainers.on_packs import (  # noqa: E402
    ALL_COLUMNS,
    AS_THEY_ARE,
    IDS,
    LABELS,
    MASKS,
    llama,
    loss_alone,
    packed_loss,
    packs,
    plain,
    sft,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]


def padded_rows():
    """As a tokenizer pads them on the left."""
    return {
        "input_ids": [[0] * (30 - len(ids)) + ids for ids in IDS],
        "attention_mask": [[0] * (30 - len(ids)) + [1] * len(ids) for ids in IDS],
        "completion_mask": [[1] * (30 - len(mask)) + mask for mask in MASKS],
    }


@pytest.mark.parametrize("rows", [{"input_ids": IDS, "completion_mask": MASKS}, padded_rows()])
@pytest.mark.parametrize(("make", "settings"), [(plain, {}), (sft, AS_THEY_ARE)])
def test_an_evaluation_set_need_not_be_packed(tmp_path, rows, make, settings):
    model = enable_packing(llama())
    parts = model, Collator.for_model(model), packs(completion_mask=MASKS)
    evaluated = datasets.Dataset.from_dict(rows)
    settings = settings | {"eval_on_start": True}
    trainer = make(tmp_path, *parts, evaluated=evaluated, **settings)
    assert packed_loss(trainer) == loss_alone()
    assert trainer.state.log_history[0]["eval_loss"] == loss_alone()


@pytest.mark.parametrize(
    ("rows", "removed"),
    [
        ({"input_ids": IDS, "completion_mask": MASKS}, "completion_mask"),
        ({name: padded_rows()[name] for name in ("input_ids", "attention_mask")}, "attention_mask"),
    ],
)
def test_columns_that_the_trainer_removes_from_single_rows_are_named(tmp_path, rows, removed):
    model = llama()
    parts = model, Collator.for_model(model), packs(), datasets.Dataset.from_dict(rows)
    trainer = sft(tmp_path, *parts, dataset_kwargs={"skip_prepare_dataset": True})
    with pytest.raises(ap.ArrowpackError, match=f"removes {removed!r}"):
        trainer.train()


def test_packs_that_lose_their_only_boundaries_are_not_taken_for_single_rows(tmp_path):
    def trainer(**settings):
        dataset = packs({"position_ids": False}, labels=LABELS)
        model = enable_packing(llama())
        return plain(tmp_path, model, Collator(flatten=True), dataset, **settings)

    with pytest.raises(ap.ArrowpackError, match=r"removes 'seq_lengths'.*unused_columns=False"):
        trainer().train()
    assert packed_loss(trainer(**ALL_COLUMNS)) == loss_alone()
