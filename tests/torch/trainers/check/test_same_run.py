"""After the check, a run has the very same losses, weights, metrics and random states."""

import json

import pytest

from tests.helpers import ONLY_OURS, need, on_ranks

torch, transformers, trl = need("torch"), need("transformers"), need("trl")
from tests.torch.trainers import read_padding  # noqa: E402
from tests.torch.trainers.check import runs  # noqa: E402
from tests.torch.trainers.check.runs import model_of, outcome  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
NOISY = {"attention_dropout": 0.1, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def repeatable():
    """On a GPU, two runs otherwise differ even without the check."""
    before = torch.are_deterministic_algorithms_enabled()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(torch.cuda.is_available())
        yield
    torch.use_deterministic_algorithms(before)


def assert_same_run(make, capsys, verdict="PASSED", **options):
    expected = outcome(make(), check=False, **options)
    assert "arrowpack check" not in capsys.readouterr().err
    found = outcome(make(), check=True, **options)
    assert f"arrowpack check: {verdict}" in capsys.readouterr().err
    assert found["report"].kernels
    for name in expected:
        assert found[name] == expected[name], name


@pytest.mark.parametrize(
    ("make", "lora", "settings"),
    [
        (runs.padded, False, {"gradient_accumulation_steps": 2, "neftune_noise_alpha": 5}),
        (runs.padded, False, {"label_smoothing_factor": 0.1}),
        (runs.packs, True, {"bf16": True, "neftune_noise_alpha": 5}),
        (runs.trees, False, {}),
        (runs.sft_on_trees, True, {}),
        (runs.sft, False, {"packing": True, "max_length": 128}),
        (runs.dpo, False, {}),
        (runs.dpo, True, {"bf16": True, "disable_dropout": False}),
        (runs.reward, False, {}),
        (runs.grpo, False, {"num_iterations": 2, "beta": 0.1}),
    ],
)
def test_a_trainer(tmp_path, capsys, make, lora, settings):
    def trainer():
        return make(tmp_path, model_of(lora=lora, **NOISY), **settings)

    assert_same_run(trainer, capsys)


def test_a_head_with_running_statistics_and_a_counter(tmp_path, capsys):
    models = []

    def trainer():
        models.append(read_padding.Classifier(read_padding.never, is_frozen=False))
        return read_padding.trainer_of(tmp_path, models[-1])

    assert_same_run(trainer, capsys)
    assert [model.calls for model in models] == [4, 4]


class Stream(torch.utils.data.IterableDataset):
    """It gives each row only once, and draws from the global random state."""

    def __init__(self):
        self.left = runs.padded_rows()

    def __iter__(self):
        while self.left:
            yield self.left.pop(torch.randint(len(self.left), ()))


def test_a_stream_that_can_be_read_only_once(tmp_path, capsys):
    assert_same_run(lambda: runs.padded(tmp_path, model_of(**NOISY), Stream()), capsys)


def test_a_resumed_run(tmp_path, capsys):
    runs.padded(tmp_path, model_of(**NOISY), save_strategy="steps", save_steps=1).train()
    checkpoint = str(tmp_path / "checkpoint-1")
    assert_same_run(
        lambda: runs.padded(tmp_path, model_of(**NOISY)), capsys, resume_from_checkpoint=checkpoint
    )


def test_weights_outside_the_model_and_an_optimiser_in_the_backward_pass(tmp_path, capsys):
    scales = []

    def descend(weight):
        weight.data -= 0.1 * weight.grad

    class Scaled(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return scales[-1] * super().compute_loss(*args, **kwargs)

    def trainer():
        scales.append(torch.nn.Parameter(torch.tensor(1.0)))
        made = runs.padded(tmp_path, model_of(**NOISY), kind=Scaled)
        made.model.lm_head.weight.register_post_accumulate_grad_hook(descend)
        return made

    assert_same_run(trainer, capsys)
    assert scales[0].grad == scales[1].grad != 0


@pytest.mark.parametrize("in_backward_pass", [False, True])
def test_a_batch_that_fits_only_packed(tmp_path, capsys, in_backward_pass):
    def trainer():
        return runs.packs(tmp_path, runs.without_room(model_of(**NOISY), in_backward_pass))

    assert_same_run(trainer, capsys, "NOT CHECKED: the batch doesn't fit in memory without packing")


def test_on_two_ranks(tmp_path):
    ranks = on_ranks(2, "-m", "tests.torch.trainers.check.ranks", tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr + ranks[1].stderr
    first, second = (json.loads(rank.stdout.splitlines()[-1]) for rank in ranks)
    assert first == {
        "DDP": ["same run", "PASSED"],
        "FSDP2": ["same run", "PASSED"],
        "FSDP2 on trees": ["same run", "PASSED"],
        "only one rank packs": ["same run", "PASSED"],
        "one rank is out of memory": ["same run", "NOT CHECKED"],
        "DDP, one rank is wrong": ["stopped", "FAILED"],
        "FSDP2, one rank is wrong": ["stopped", "FAILED"],
    }
    assert second == {name: [end] for name, (end, _) in first.items()}
