"""`enable_packing` on batches with images."""

import copy

import numpy as np
import pytest

from tests.helpers import ONLY_OURS, need

torch, transformers = need("torch"), need("transformers")
from torch.nn.utils.rnn import pad_sequence  # noqa: E402

from arrowpack.torch import Collator, check_isolation, enable_packing, packing_report  # noqa: E402
from tests.torch.collate.test_vision import alone, packs, rows_for  # noqa: E402
from tests.torch.families import VISION, assert_same, gradients, tiny_model  # noqa: E402
from tests.torch.padded import distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
FAMILIES = ["llava", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"]
ROWS = [
    [5, 6, "a", 7, 8, 9],
    [5, 6, "a", 7, 10],
    [5, 6, "b", 7, 8, 9],
    [11, 12, 13, 14, 15, 16, 17],
    [18, "c", 19, "a", 20, 21],
    [5, 6, "a", 7, 8, 9, 22, "c", 23],
]
"""A letter is an image. "b" differs from "a" only in the order of two pixels."""


def batch_of(model, rows=ROWS, side="right"):
    """The batch, and the number of its distinct tokens."""
    config, vision = model.config, model.config.vision_config
    has_grid = config.model_type not in ("llava", "gemma3", "idefics3")
    grids = {"a": (1, 4, 4), "b": (1, 4, 4), "c": (1, 2, 6)}
    generator, pixels = torch.Generator().manual_seed(0), {}
    for name, grid in grids.items():
        shape = (np.prod(grid), 6 * vision.patch_size**2) if has_grid else (1, 3, 8, 8)
        pixels[name] = torch.randn(shape, generator=generator)
    pixels["b"] = pixels["a"].clone()
    pixels["b"].view(-1)[:2] = pixels["a"].view(-1)[:2].flip(0)

    def expanded(item):
        return [item] * (np.prod(grids[item]) // 4 if has_grid else 4) if item in grids else [item]

    keys = [[key for item in row for key in expanded(item)] for row in rows]
    ids = [[config.image_token_id if key in grids else key for key in row] for row in keys]
    images = [item for row in rows for item in row if item in grids]
    batch = with_labels(padded(model, side, ids))
    is_image = batch["input_ids"] == config.image_token_id
    batch["labels"][is_image] = -100
    batch["pixel_values"] = torch.cat([pixels[name] for name in images])
    if has_grid:
        batch["image_grid_thw"] = torch.tensor([grids[name] for name in images])
        batch["mm_token_type_ids"] = is_image.long()
    if config.model_type == "gemma3":
        batch["token_type_ids"] = is_image.long()
    return batch | {"use_cache": False}, distinct(keys)


def tower_inputs(model, batch):
    """The length of the first axis of the pixels that the tower gets."""
    counts, own = [], model.model.get_image_features

    def spy(pixel_values, *args, **kwargs):
        counts.append(len(pixel_values))
        return own(pixel_values, *args, **kwargs)

    model(**batch)  # the proof
    model.model.get_image_features = spy
    model(**batch)
    return sum(counts)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_with_several_images_one_or_none_give_the_same_results(family, side):
    plain = tiny_model(family, VISION)
    model, (batch, tokens) = enable_packing(copy.deepcopy(plain)), batch_of(plain, side=side)
    assert_same(results(model, batch), results(plain, batch))
    report = packing_report(model)
    assert not report.skipped
    assert report.computed == tokens
    assert_same(*(own(**batch).image_outputs.pooler_output for own in (model, plain)))


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_the_tower_gets_each_distinct_image_once(family):
    model = enable_packing(tiny_model(family, VISION))
    once = batch_of(model, [["a", 5, "b", 6, "c"]])[0]["pixel_values"]
    assert tower_inputs(model, batch_of(model)[0]) == len(once)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_head_gets_the_packed_row_with_images_too(family):
    model, shapes = enable_packing(tiny_model(family, VISION)), []
    batch, tokens = batch_of(model)
    del batch["labels"]

    def note(module, args):  # a hook on the head itself would keep it off the packed row
        if module is model.lm_head:
            shapes.append(args[0].shape[:2])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        model(**batch)
    assert shapes[-1] == (1, tokens)


def test_tiles_with_padding_as_smolvlm_has_them():
    plain = tiny_model("idefics3", VISION)
    batch, tokens = batch_of(plain)
    counts = [sum(isinstance(item, str) for item in row) for row in ROWS]
    batch["pixel_values"] = pad_sequence(batch["pixel_values"].split(counts), batch_first=True)
    batch["pixel_attention_mask"] = batch["pixel_values"][:, :, 0] != 0
    model = enable_packing(copy.deepcopy(plain))
    assert_same(results(model, batch), results(plain, batch))
    assert packing_report(model).computed == tokens
    assert_same(*(own(**batch).image_outputs.pooler_output for own in (model, plain)))


def test_equal_pixels_that_need_gradients_each_get_their_own():
    plain, found = tiny_model("llava", VISION), []
    for model in (enable_packing(copy.deepcopy(plain)), plain):
        batch, _ = batch_of(plain)
        batch["pixel_values"].requires_grad_()
        found.append(torch.autograd.grad(model(**batch).loss, batch["pixel_values"]))
    assert_same(*found)


def test_under_dropout_the_image_of_a_twin_gets_noise_of_its_own():
    model = tiny_model("llava", VISION)
    model.model.vision_tower.add_module("noise", torch.nn.Dropout(0.1))
    batch, _ = batch_of(model, [ROWS[0], ROWS[0], ROWS[1]])
    assert tower_inputs(enable_packing(model).train(), batch) == 2


def test_the_callers_positions_on_each_axis_decide_what_is_shared():
    plain = tiny_model("qwen3_vl", VISION)
    model, (batch, tokens) = enable_packing(copy.deepcopy(plain)), batch_of(plain)
    names = "input_ids", "mm_token_type_ids", "image_grid_thw", "attention_mask"
    batch["position_ids"] = plain.model.get_rope_index(**{name: batch[name] for name in names})[0]
    batch["position_ids"][1, 1, 3:] += 5
    assert_same(results(model, batch), results(plain, batch))
    assert tokens < packing_report(model).computed < batch["attention_mask"].sum()


def test_a_proof_under_autocast_costs_no_weight_its_gradient():
    plain, found = tiny_model("llava", VISION), []
    for model in (enable_packing(copy.deepcopy(plain)), plain):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch_of(plain)[0]).loss
        loss.backward()
        found.append([name for name, weight in model.named_parameters() if weight.grad is not None])
    assert found[0] == found[1]


def test_gemmas_blocks_are_found_in_bfloat16():
    model = enable_packing(tiny_model("gemma3", VISION).bfloat16())
    model(**batch_of(model)[0])
    assert model.arrowpack_patch.profile.images.images == "blocks"


@pytest.mark.parametrize(
    ("family", "reason"), [("gemma3", "no token between"), ("qwen3_vl", "pixel_values_videos")]
)
def test_what_is_not_covered_takes_the_ordinary_path(family, reason):
    plain = tiny_model(family, VISION)
    batch, _ = batch_of(plain, [[5, "a", "b", 6] if family == "gemma3" else ROWS[0], ROWS[1], [7]])
    if family == "qwen3_vl":
        batch["input_ids"][batch["mm_token_type_ids"] == 1] = plain.config.video_token_id
        batch["mm_token_type_ids"] *= 2
        batch["pixel_values_videos"] = batch.pop("pixel_values")
        batch["video_grid_thw"] = batch.pop("image_grid_thw")
    model = enable_packing(copy.deepcopy(plain))
    assert_same(results(model, batch), results(plain, batch))
    assert reason in "".join(packing_report(model).skipped)


@pytest.mark.parametrize("family", FAMILIES)
def test_packs_with_images_stay_packed(family):
    model = enable_packing(tiny_model(family, VISION))
    collator, rows = Collator.for_model(model), rows_for(model)
    batch = collator(packs(rows))
    loss = model(**batch).loss
    assert len(batch["input_ids"]) == 1
    assert not packing_report(model).skipped
    expected = alone(model, rows)[1]
    assert_same((loss, gradients(model, loss)), (expected, gradients(model, expected)))
    if family != "qwen3_5":  # its videos can't be packed
        check_isolation(model, collator)
