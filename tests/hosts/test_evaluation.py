"""`arrowpack run` packs a trainer that only evaluates or predicts, with the same results."""

import json
import sys

import numpy as np
import pytest

from tests.cli.test_run import NO_TRAINER, run
from tests.helpers import ONLY_OURS, need

need("torch")
transformers = need("transformers")
from arrowpack.torch import packing_report  # noqa: E402
from tests.torch.families import reloaded, tiny_model  # noqa: E402
from tests.torch.padded import ROWS, distinct, padded, with_labels  # noqa: E402
from tests.torch.trainers.settings import QUIET_ON_CPU  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]


class OwnEvaluate(transformers.Trainer):
    """As in transformers' example of question answering."""

    def evaluate(self):
        return self.evaluation_loop(self.get_eval_dataloader(), "Evaluation").metrics


def trainer_of(folder, model, batch, base=transformers.Trainer, **options):
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    arguments = transformers.TrainingArguments(folder, **QUIET_ON_CPU)
    return base(model, arguments, eval_dataset=rows, **options)


def judge(folder, base=transformers.Trainer, has_labels=True):
    config = tiny_model("llama", pad_token_id=0).config
    transformers.set_seed(0)
    model = reloaded(transformers.LlamaForSequenceClassification(config))
    batch = padded(model, "left")
    if has_labels:
        batch["labels"] = [number % 2 for number in range(len(ROWS))]
    return trainer_of(
        folder, model, batch, base, compute_metrics=lambda found: {"mean": found[0].mean()}
    )


def language_model(folder):
    model = tiny_model("llama")
    return trainer_of(folder, model, with_labels(padded(model, "left")))


def metrics(trainer):
    found = trainer.evaluate()
    return [float(found[name]) for name in ("eval_loss", "eval_mean") if name in found]


def predictions(trainer):
    return trainer.predict(trainer.eval_dataset).predictions.tolist()


CASES = {
    "a judge's metrics": (judge, metrics),
    "a judge's predictions": (judge, predictions),
    "predictions without labels": (lambda folder: judge(folder, has_labels=False), predictions),
    "a language model's loss": (language_model, metrics),
    "predictions for each token": (language_model, predictions),
    "a subclass's own evaluate": (lambda folder: judge(folder, OwnEvaluate), metrics),
}


def script(folder):
    found = {}
    for name, (make, use) in CASES.items():
        trainer = make(folder)
        found[name] = {"results": use(trainer), "report": vars(packing_report(trainer))}
    print(json.dumps(found))


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    done = run(sys.executable, "-m", __name__, tmp_path_factory.mktemp("run"))
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_the_same(done, tmp_path, name):
    make, use = CASES[name]
    found = json.loads(done.stdout.splitlines()[-1])[name]
    np.testing.assert_allclose(found["results"], use(make(tmp_path)), atol=1e-4)
    if name == "predictions for each token":  # they include the padding
        reason = "The call has padding that is part of the trainer's predictions."
        assert found["report"]["skipped"] == {reason: 1}
    else:
        assert found["report"]["computed"] == distinct(ROWS)


def test_each_stock_method_ends_with_the_report(done):
    assert done.stderr.count("arrowpack: Calls: 1. Computed") == len(CASES) - 1
    assert NO_TRAINER not in done.stderr


if __name__ == "__main__":
    script(sys.argv[1])
