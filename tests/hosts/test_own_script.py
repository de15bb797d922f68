"""A user's own script has its own losses under `arrowpack run`, and its choices stay."""

import contextlib
import json
import sys

import pytest

import arrowpack as ap
from tests.cli.test_run import run
from tests.helpers import need

need("torch")
need("transformers")
from arrowpack.torch import disable_packing, enable_packing, packing_report  # noqa: E402
from tests.torch.trainers.read_padding import Classifier, history, trainer_of  # noqa: E402

pytestmark = pytest.mark.slow
RUNS = {
    "frozen": ({"reads_padding": True, "is_frozen": True}, []),
    "trained": ({"reads_padding": True}, []),
    "masked": ({}, []),
    "off for the trainer": ({}, [disable_packing]),
    "off for the model": ({}, [lambda trainer: disable_packing(trainer.model)]),
    "off for the encoder": ({}, [lambda trainer: disable_packing(trainer.model.encoder)]),
    "on and off": ({}, [enable_packing, disable_packing]),
    "off and on": ({}, [disable_packing, enable_packing]),
}
"""The options of each classifier, and what the script does to its trainer."""


def classifier(folder, reads_padding=False, is_frozen=False):
    return trainer_of(folder, Classifier(lambda _: reads_padding, is_frozen))


def script(folder):
    """It prints each run's losses, and its report if it has one."""
    found = {}
    for name, (options, changes) in RUNS.items():
        trainer = classifier(folder, **options)
        for change in changes:
            change(trainer)
        found[name] = {"losses": history(trainer), "report": None}
        with contextlib.suppress(ap.ArrowpackError):
            found[name]["report"] = vars(packing_report(trainer))
    print(json.dumps(found))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    done = run(sys.executable, "-m", __name__, tmp_path_factory.mktemp("run"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ["frozen", "trained"])
def test_a_head_that_reads_padding(runs, tmp_path, name):
    expected = history(classifier(tmp_path, True, name == "frozen"))
    assert runs[name]["losses"] == pytest.approx(expected, rel=1e-5)
    reason = "The call has padding that the trainer's loss reads."
    assert runs[name]["report"]["skipped"] == {reason: 4}


@pytest.mark.parametrize("name", ["masked", "off and on"])
def test_a_head_that_masks_padding_is_packed(runs, tmp_path, name):
    assert runs[name]["losses"] == pytest.approx(history(classifier(tmp_path)), rel=1e-3)
    report = runs[name]["report"]
    assert report["computed"] == report["tokens"] < report["cells"]


@pytest.mark.parametrize(
    "name", ["off for the trainer", "off for the model", "off for the encoder", "on and off"]
)
def test_disable_packing_wins(runs, name):
    assert runs[name]["report"] is None


if __name__ == "__main__":
    script(sys.argv[1])
