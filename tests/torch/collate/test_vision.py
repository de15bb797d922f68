"""Vision-language models get the loss and gradients of their sequences alone."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, examples, need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, check_isolation, split_sequences  # noqa: E402
from tests.torch.families import VISION, assert_same, gradients, tiny_model  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(*ONLY_OURS),
]
FAMILIES = ["llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
SIZES = [[(2, 4)], [], [(4, 4), (6, 2)], [(2, 2)], [], [(4, 6)]]
"""The images of each sequence, in patches. LLaVA's all have one size."""


def rows_for(model):
    """As the model's processor returns them, with labels."""
    config, vision, random = model.config, model.config.vision_config, np.random.default_rng(1)
    rows, has_grid = [], config.model_type not in ("llava", "gemma3")
    for sizes in SIZES:
        ids, pixels = random.integers(5, 90, 3).tolist(), []
        for height, width in sizes:
            if not has_grid:
                tokens = 4
                pixels += [random.standard_normal((3, vision.image_size, vision.image_size))]
            else:
                tokens, ids = height * width // 4, [*ids, config.vision_start_token_id]
                pixels += [*random.standard_normal((height * width, 6 * vision.patch_size**2))]
            ids += [config.image_token_id] * tokens + random.integers(5, 90, 2).tolist()
        is_image = [token == config.image_token_id for token in ids]
        row = {"input_ids": ids, "labels": [-100, *np.where(is_image, -100, ids)[1:].tolist()]}
        row["pixel_values"] = np.array(pixels, np.float32).tolist()
        if config.model_type == "gemma3":
            row["token_type_ids"] = [*map(int, is_image)]
        if has_grid:
            row["mm_token_type_ids"] = [*map(int, is_image)]
            row["image_grid_thw"] = [[1, *size] for size in sizes]
        rows.append(row | {"num_images": len(sizes)})
    return rows


def packs(rows, **options):
    carry = {"pixel_values", "image_grid_thw"} & rows[0].keys()
    table, budgets = pa.Table.from_pylist(rows), {"num_images": 3}
    return ap.pack(table, 64, "sequential", budgets=budgets, carry=sorted(carry), **options)


def alone(model, rows):
    """The logits of each sequence, and the mean loss over all targets."""
    logits, total, targets = [], 0, 0
    for row in rows:
        inputs = {
            name: torch.tensor(row[name]) for name in row.keys() - {"num_images"} if row[name]
        }
        inputs = {name: one[None] if one.ndim == 1 else one for name, one in inputs.items()}
        model.model.rope_deltas = None
        output, count = model(**inputs), (inputs["labels"] != -100).sum()
        logits.append(output.logits[0])
        total, targets = total + output.loss * count, targets + count
    return logits, total / targets


@pytest.mark.parametrize(
    ("options", "padding"),
    [({}, {}), ({}, {"pad": True, "align": 4}), ({"packed": False}, {})],
    ids=["plain", "padded packs", "fallback"],
)
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_logits_and_gradients_are_those_of_the_sequences_alone(
    family, attention, options, padding
):
    model = tiny_model(family, VISION, attention)
    collator, rows = Collator.for_model(model, sequence_ids=True, **options), rows_for(model)
    check_isolation(model, collator)
    collator = pickle.loads(pickle.dumps(collator))  # as a loader's worker gets it
    batch = collator(packs(rows, pad_values={"input_ids": 0}, **padding).to_pylist())
    assert (len(batch["input_ids"]) == len(rows)) == bool(options)

    output = model(**{name: batch[name] for name in batch if name != "sequence_ids"})
    logits, loss = alone(model, rows)
    assert_same(split_sequences(output.logits, batch), logits)
    assert_same(output.loss, loss)
    found = gradients(model, output.loss)
    assert_same(found, gradients(model, loss))
    assert any(found[name].any() for name in found if "patch_embed" in name)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_every_form_of_the_packs_gives_one_batch(family, tmp_path):
    model = tiny_model(family, VISION)
    collator, table = Collator.for_model(model), packs(rows_for(model))
    dataset = need("datasets").Dataset(table)
    formatted = [list(dataset.with_format(name)) for name in ("numpy", "torch")]

    def tensors(rows):
        return {name: torch.as_tensor(value) for name, value in collator(rows).items()}

    for rows in (table, table.drop_columns("labels").to_pylist(), *formatted):
        assert_same(tensors(rows), tensors(table.to_pylist()))


def test_positions_without_their_axes_are_found():
    model = tiny_model("qwen2_5_vl", VISION)
    collator = Collator.for_model(model)

    def plain_positions(rows):
        batch = collator(rows)
        return batch | {"position_ids": batch["position_ids"][:1].expand(4, -1, -1)}

    with pytest.raises(ap.ArrowpackError, match=r"on images, .* differs by"):
        check_isolation(model, plain_positions)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_pixels_that_do_not_match_their_sequence_are_refused(family):
    model = tiny_model(family, VISION)
    collator, rows = Collator.for_model(model), rows_for(model)
    columns = {"pixel_values", "image_grid_thw"} & rows[0].keys()
    swapped = [rows[a] | {name: rows[b][name] for name in columns} for a, b in ((0, 2), (2, 0))]
    with pytest.raises(ap.ArrowpackError, match=r"Sequence 0 .* image tokens, but its 'pixel_v"):
        collator(packs(swapped))  # the model would accept these, as the totals agree
    with pytest.raises(ap.ArrowpackError, match="but no 'pixel_values'"):
        collator(packs(rows).drop_columns(sorted(columns)))
    with pytest.raises(ap.ArrowpackError, match="for_model"):
        Collator(flatten=True)(packs(rows))


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_rows_that_are_not_packed_have_the_loss_of_the_sequences_alone(family):
    model = tiny_model(family, VISION)
    rows = rows_for(model)
    assert_same(model(**Collator.for_model(model)(rows)).loss, alone(model, rows)[1])


def test_a_sequence_that_was_cut_is_refused_until_it_is_dropped():
    model = tiny_model("qwen2_5_vl", VISION)
    collator, rows = Collator.for_model(model), rows_for(model)

    def short_packs(overflow):
        carry = ["pixel_values", "image_grid_thw"]
        return ap.pack(pa.Table.from_pylist(rows), 12, overflow=overflow, carry=carry)

    with pytest.raises(ap.ArrowpackError, match="overflow='drop'"):
        collator(short_packs("truncate"))
    whole = [row for row in rows if len(row["input_ids"]) <= 12]
    assert_same(model(**collator(short_packs("drop"))).loss, alone(model, whole)[1])


def test_the_recipe_starts_at_the_unpacked_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model("qwen2_5_vl", VISION)
    rows = rows_for(model)
    settings = {"use_cpu": True, "max_steps": 1, "report_to": "none"}
    scope = {"model": model, "rows": need("datasets").Dataset.from_list(rows), "settings": settings}
    expected = alone(model, rows)[1].item()
    exec(
        next(
            code
            for code in examples("docs/reference/budgets.md", "Vision-language models")
            if "pixel" in code
        ),
        scope,
    )
    assert scope["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(expected, abs=1e-5)
