"""Encoder-decoder models get the loss and gradients of their pairs alone."""

import numpy as np
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, PADS_ROWS, examples, need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, check_isolation, sequence_logprobs, split_sequences  # noqa: E402
from tests.torch.families import SEQ2SEQ, assert_same, form_of, gradients, listed, tiny_model  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(*ONLY_OURS),
]
RANDOM = np.random.default_rng(0)
PAIRS = {
    "input_ids": [RANDOM.integers(5, 90, n).tolist() for n in (7, 1, 20, 3, 12, 5)],
    "labels": [RANDOM.integers(5, 90, n).tolist() for n in (2, 9, 6, 14, 1, 5)],
}
PAIRS["labels"][3][4] = -100
PADDING = {"pad": True, "align": 4, "pad_values": {"input_ids": 0}}


def packs(rows=PAIRS, **options):
    return ap.pack(pa.table(rows), 32, "sequential", budgets={"labels": 28}, **options)


def alone(model):
    """The logits of each pair, and the summed loss of each."""
    logits, losses = [], []
    for source, target in zip(PAIRS["input_ids"], PAIRS["labels"], strict=True):
        labels = torch.tensor([target])
        output = model(input_ids=torch.tensor([source]), labels=labels)
        logits.append(output.logits[0])
        losses.append(output.loss * (labels != -100).sum())
    return logits, torch.stack(losses)


def mean_loss(losses):
    return losses.sum() / sum(token != -100 for target in PAIRS["labels"] for token in target)


@pytest.mark.parametrize("padding", [{}, PADDING], ids=["plain", "padded"])
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", ["t5", "mt5", "t5gemma", "bart", "mbart", "marian"])
@PADS_ROWS
def test_loss_logits_and_gradients_are_those_of_the_pairs_alone(family, attention, padding):
    model = tiny_model(family, SEQ2SEQ, attention)
    collator = Collator.for_model(model, sequence_ids=True)
    check_isolation(model, collator)
    assert attention or form_of(collator) == listed(family, SEQ2SEQ)[0]

    batch = collator(packs(**padding))
    output = model(**{name: batch[name] for name in batch if "sequence_ids" not in name})
    logits, losses = alone(model)
    assert_same(split_sequences(output.logits, batch), logits)
    assert_same(-sequence_logprobs(output.logits, batch), losses)
    assert_same(output.loss, mean_loss(losses))
    assert_same(gradients(model, output.loss), gradients(model, mean_loss(losses)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_t5_is_packed_and_bart_falls_back_with_a_warning(dtype):
    batch = Collator.for_model(tiny_model("t5", SEQ2SEQ).to(dtype))(packs())
    assert len(batch["input_ids"]) == len(packs()) < len(PAIRS["labels"])
    with pytest.warns(ap.ArrowpackWarning, match="padded row"):
        batch = Collator.for_model(tiny_model("bart", SEQ2SEQ).to(dtype))(packs())
    assert len(batch["input_ids"]) == len(PAIRS["labels"])


@pytest.mark.parametrize(
    "removed", ["attention_mask", "decoder_attention_mask", "decoder_input_ids"]
)
def test_a_batch_that_lacks_any_of_its_boundaries_is_found(removed):
    model = tiny_model("t5", SEQ2SEQ)
    collator = Collator.for_model(model)
    with pytest.raises(ap.ArrowpackError, match=r"sees the others|differs by"):
        check_isolation(
            model, lambda rows: {k: v for k, v in collator(rows).items() if k != removed}
        )


def test_kept_columns_follow_their_side():
    rows = {"input_ids": [[5, 6, 7], [8]], "labels": [[9], [10, 11]], "id": [40, 41]}
    rows |= {"source": [[1, 2, 3], [4]], "target": [[5], [6, 7]]}
    collator = Collator.for_model(tiny_model("t5", SEQ2SEQ), keep=["id", "source", "target"])
    batch = collator(ap.pack(rows, 8, "sequential", budgets={"labels": 8, "target": 8}))
    assert batch["labels"].tolist() == [[9, -100, -100, 10, 11]]
    assert batch["target"].tolist() == [[5, 0, 0, 6, 7]]
    assert batch["source"].tolist() == [[1, 2, 3, 4, 0]]
    assert batch["id"].tolist() == [40, 41]


def test_packs_for_another_kind_of_model_are_refused():
    t5, llama = (
        Collator.for_model(one) for one in (tiny_model("t5", SEQ2SEQ), tiny_model("llama"))
    )
    narrow = Collator.for_model(tiny_model("t5", SEQ2SEQ), seq_length=32)
    for collator, rows, message in [
        (t5, ap.pack(PAIRS, 32, carry=["labels"]), "budgets="),
        (t5, packs().drop_columns("labels_lengths"), "remove_unused_columns"),
        (t5, packs(**PADDING).drop_columns("labels_segment_ids"), "labels_segment_ids"),
        (t5, packs({"input_ids": [[5], []], "labels": [[6], [7]]}), "nothing to read"),
        (narrow, packs(), "sum of the two budgets"),
        (llama, packs(), "lengths of its own"),
        (Collator(flatten=True), packs(), "for_model"),
    ]:
        with pytest.raises(ap.ArrowpackError, match=message):
            collator(rows)


def test_rows_that_are_not_packed_have_the_loss_of_the_pairs_alone():
    model = tiny_model("t5", SEQ2SEQ)
    assert_same(model(**Collator.for_model(model)(PAIRS)).loss, mean_loss(alone(model)[1]))


def test_as_advised_a_width_of_both_budgets_holds_each_pack():
    model = tiny_model("t5", SEQ2SEQ)
    batch = Collator.for_model(model, seq_length=32 + 28)(packs())
    assert_same(model(**batch).loss, mean_loss(alone(model)[1]))


@pytest.mark.parametrize("name", ["loss_mask", "shift_labels"])
def test_a_mask_is_refused_until_the_labels_apply_it(name):
    model = tiny_model("t5", SEQ2SEQ)
    collator = Collator.for_model(model)
    masks = [[1] * len(source) for source in PAIRS["input_ids"]]
    with pytest.raises(ap.ArrowpackError, match=f"no use for {name!r}. Remove the column"):
        collator(packs(PAIRS | {name: masks}))
    assert_same(model(**collator(packs())).loss, mean_loss(alone(model)[1]))


def test_the_recipe_starts_at_the_unpacked_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model("t5", SEQ2SEQ, dropout_rate=0.0)
    expected = mean_loss(alone(model)[1]).item()
    settings = {"use_cpu": True, "max_steps": 1, "report_to": "none"}
    scope = {
        "model": model,
        "pairs": need("datasets").Dataset.from_dict(PAIRS),
        "settings": settings,
    }
    exec(
        next(
            code
            for code in examples("docs/reference/budgets.md", "Encoder-decoder models")
            if "labels" in code
        ),
        scope,
    )
    assert scope["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(expected, abs=1e-5)
