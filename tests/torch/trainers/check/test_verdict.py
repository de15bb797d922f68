"""The check passes right models, stops wrong ones, and says when it could show nothing."""

import copy

import pytest

from arrowpack.errors import ArrowpackError
from tests.helpers import ONLY_OURS, examples, need

torch, transformers, trl = need("torch"), need("transformers"), need("trl")
from arrowpack.torch import disable_packing, enable_packing  # noqa: E402
from arrowpack.torch.engine import plan  # noqa: E402
from arrowpack.torch.proof.state import is_on_trial  # noqa: E402
from arrowpack.torch.trainers.check import comparison  # noqa: E402
from tests.torch.trainers import read_padding  # noqa: E402
from tests.torch.trainers.check import runs  # noqa: E402
from tests.torch.trainers.check.runs import model_of, row_of  # noqa: E402
from tests.torch.trainers.test_hybrid_and_vision_trainers import vision  # noqa: E402
from tests.torch.trees import separately  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
PASSED, FAILED, NOT_CHECKED = (f"check: {word}" for word in ("PASSED", "FAILED", "NOT CHECKED"))
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def printed(trainer, capsys):
    enable_packing(trainer, check=True).train()
    return capsys.readouterr().err


def assert_passes(table):
    assert table.count("arrowpack check:") == 1
    assert PASSED in table
    without, packed = row_of(table, "Computed tokens")
    assert packed < without


@DTYPES
@pytest.mark.parametrize(
    ("make", "family"),
    [
        (runs.padded, "qwen3_moe"),
        (runs.packs, "mamba2"),
        (runs.trees, "lfm2"),
        (runs.sft, "mixtral"),
    ],
)
def test_a_right_model_passes(tmp_path, capsys, make, family, dtype):
    table = printed(make(tmp_path, model_of(family, dtype=dtype), max_steps=1), capsys)
    assert_passes(table)
    limit = row_of(table, "all gradients")[1]
    assert torch.finfo(dtype).eps < limit < 100 * torch.finfo(dtype).eps


def test_the_example_in_the_docs(tmp_path, capsys):
    [code] = examples("docs/reference/training.md", "Check your run")
    trainer = runs.padded(tmp_path, model_of(), max_steps=1)
    exec(code, {"trainer": trainer, "enable_packing": enable_packing})
    assert_passes(capsys.readouterr().err)


def test_images_pass(tmp_path, capsys):
    model, processor, columns = vision()
    arguments = trl.DPOConfig(tmp_path, **runs.SETTINGS | {"max_steps": 1})
    dataset = runs.datasets.Dataset.from_dict(columns)
    trainer = trl.DPOTrainer(
        model, copy.deepcopy(model), arguments, None, dataset, processing_class=processor
    )
    assert_passes(printed(trainer, capsys))


def test_the_table_of_tree_packs_has_the_figures_of_the_separate_sequences(tmp_path, capsys):
    settings = {"max_steps": 1, "per_device_train_batch_size": 8}
    table = printed(runs.trees(tmp_path, model_of(), **settings), capsys)
    expected = separately(model_of(), runs.ROWS)[2].item()
    assert row_of(table, "Loss") == pytest.approx([expected] * 2, abs=1e-4)
    assert row_of(table, "Computed tokens")[0] > sum(len(row["input_ids"]) for row in runs.ROWS)
    without, packed = row_of(table, "Peak memory")
    assert 0 < packed < without
    assert min(row_of(table, "Forward and backward")) > 0
    assert f"torch {torch.__version__}" in table


@DTYPES
@pytest.mark.parametrize("fault", [runs.shifted_values, runs.lost_gradient])
def test_a_fault_stops_the_run_before_its_first_step(tmp_path, capsys, monkeypatch, fault, dtype):
    trainer = runs.padded(tmp_path, model_of(dtype=dtype))
    runs.plant(monkeypatch, trainer, fault)
    with pytest.raises(ArrowpackError, match="The check failed"):
        printed(trainer, capsys)
    assert FAILED in capsys.readouterr().err
    pairs = zip(trainer.model.parameters(), model_of(dtype=dtype).parameters(), strict=True)
    assert all(torch.equal(now.cpu(), before) and now.grad is None for now, before in pairs)


def test_a_fault_too_small_for_bfloat16_shows_in_float32(tmp_path, capsys, monkeypatch):
    trainer = runs.packs(tmp_path, model_of())
    runs.plant(monkeypatch, trainer, lambda right, *arguments: 1.002 * right(*arguments))
    with pytest.raises(ArrowpackError, match="The check failed"):
        printed(trainer, capsys)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_reference_reads_the_trees_by_itself(tmp_path, capsys, monkeypatch, family):
    """The engine gives each piece none of its prefix."""
    right = plan.tree_sequences

    def wrong(positions):
        found = right(positions)
        return found if is_on_trial() else found._replace(prefixes=0 * found.prefixes)

    monkeypatch.setattr(plan, "tree_sequences", wrong)
    with pytest.raises(ArrowpackError, match="The check failed"):
        printed(runs.trees(tmp_path, model_of(family)), capsys)


def full_rows(count):
    return [{"input_ids": [5 + row] * 9, "labels": [5 + row] * 9} for row in range(count)]


def test_a_batch_that_is_not_packed_is_no_pass(tmp_path, capsys):
    text = printed(runs.padded(tmp_path, model_of(), full_rows(16), max_steps=4), capsys)
    assert PASSED not in text
    assert text.count(f"{NOT_CHECKED}: the batch wasn't packed. The call has too little") == 3
    assert text.count("The run goes on unchecked") == 1


def test_the_next_step_is_tried_then(tmp_path, capsys):
    rows = full_rows(4) + runs.padded_rows()
    trainer = runs.padded(tmp_path, model_of(), rows, train_sampling_strategy="sequential")
    text = printed(trainer, capsys)
    verdicts = text.split("arrowpack check: ")[1:]
    assert [verdict.split(":")[0] for verdict in verdicts] == ["NOT CHECKED", "PASSED"]


def test_a_loss_that_reads_padding_is_not_packed(tmp_path, capsys):
    model = read_padding.Classifier(read_padding.always, is_frozen=False)
    text = printed(read_padding.trainer_of(tmp_path, model, max_steps=1), capsys)
    assert f"{NOT_CHECKED}: the batch wasn't packed. {read_padding.READ}" in text


@pytest.mark.parametrize(("factor", "why"), [(0, "are 0"), (float("inf"), "isn't finite")])
def test_gradients_that_show_nothing_are_no_pass(tmp_path, capsys, factor, why):
    model = model_of()

    class Scaled(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            if loss.requires_grad:
                loss.register_hook(lambda gradient: factor * gradient)
            return loss

    text = printed(runs.padded(tmp_path, model, kind=Scaled, max_steps=1), capsys)
    assert NOT_CHECKED in text
    assert why in text


def test_a_step_without_compute_loss_is_no_pass(tmp_path, capsys):
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, *_):
            loss = model(**inputs).loss
            loss.backward()
            return loss.detach()

    text = printed(runs.padded(tmp_path, model_of(), kind=OwnStep), capsys)
    assert text.count(f"{NOT_CHECKED}: the trainer's step doesn't call compute_loss") == 1


def test_disable_packing_removes_the_check(tmp_path):
    trainer = disable_packing(enable_packing(runs.padded(tmp_path, model_of()), check=True))
    assert "compute_loss" not in vars(trainer)


def test_a_model_has_no_batch_to_check():
    with pytest.raises(ArrowpackError, match=r"enable_packing\(trainer, check=True\)"):
        enable_packing(model_of(), check=True)


def test_hundreds_of_rows_that_share_a_trained_prefix_pass_in_bfloat16(tmp_path, capsys):
    """On a CPU, the unchanged embedding sums its gradient in bfloat16, and drops small terms."""
    sequences = [[*range(5, 15), 30 + row % 60, 30 + row // 60] for row in range(768)]
    rows = [{"input_ids": ids, "labels": ids} for ids in sequences]
    model = model_of(dtype=torch.bfloat16, num_hidden_layers=1)
    trainer = runs.padded(tmp_path, model, rows, per_device_train_batch_size=768, max_steps=1)
    assert_passes(printed(trainer, capsys))


def test_a_large_gap_is_no_pass_even_if_rounding_explains_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(comparison, "_LARGEST_GAP", 1e-4)
    text = printed(runs.trees(tmp_path, model_of(dtype=torch.bfloat16), max_steps=1), capsys)
    assert f"{NOT_CHECKED}: rounding alone changes these gradients so much" in text


def test_a_model_that_fails_without_packing_goes_on(tmp_path, capsys):
    trainer = runs.packs(tmp_path, runs.without_room(model_of(), error=KeyError), max_steps=1)
    assert f"{NOT_CHECKED}: the pass without packing fails (KeyError" in printed(trainer, capsys)
    assert trainer.state.global_step == 1


def test_deepspeed_is_refused_before_training(tmp_path):
    trainer = runs.padded(tmp_path, model_of())
    trainer.is_deepspeed_enabled = True  # it starts only on a GPU
    with pytest.raises(ArrowpackError, match="under DeepSpeed"):
        enable_packing(trainer, check=True)
