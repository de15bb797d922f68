"""`arrowpack run` says what is wrong with packs that a trainer's constructor has prepared."""

import json
import sys

import pytest

from tests.helpers import ROOT, need, python

pytestmark = pytest.mark.slow
SCRIPT = """
import json, sys
import datasets, trl
import arrowpack as ap
from tests.torch.trainers.on_packs import *
from tests.torch.trainers.test_pairs import TEXTS, pairs
from tests.torch.trees import PACKS, ROWS, Collator, separately

def dpo(dataset):
    arguments = trl.DPOConfig(sys.argv[1], **SETTINGS)
    parts = llama(), llama(), arguments
    return trl.DPOTrainer(*parts, train_dataset=dataset, processing_class=tokenizer())

def outcome(make):
    try:
        return packed_loss(make())
    except ap.ArrowpackError as error:
        return str(error)

def with_sft(dataset, **settings):
    return outcome(lambda: sft(sys.argv[1], llama(), None, dataset, **settings))

def on_trees(**settings):
    model = llama()
    collator = Collator.for_model(model)
    trees = datasets.Dataset.from_list(PACKS)
    return outcome(lambda: sft(sys.argv[1], model, collator, trees, **settings))

long = datasets.Dataset.from_dict(ap.pack({"input_ids": IDS * 24}, 2048))
print(json.dumps({
    "pairs": outcome(lambda: dpo(pairs())),
    "pairs as text": outcome(lambda: dpo(datasets.Dataset.from_list(TEXTS))),
    "trees as text": on_trees(),
    "trees": on_trees(**AS_THEY_ARE) - separately(llama(), ROWS)[2].item(),
    "cut": with_sft(long),
    "whole": with_sft(long, max_length=None) == loss_alone(IDS),
    "mask": with_sft(packs(completion_mask=MASKS), **ALL_COLUMNS),
    "packed again": with_sft(packs(labels=LABELS), packing=True),
    "packed once": with_sft(packs(labels=LABELS), max_length=None) == loss_alone(),
}))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    need("trl")
    folder = str(tmp_path_factory.mktemp("out"))
    done = python("-m", "arrowpack", "run", sys.executable, "-c", SCRIPT, folder, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_dpo_trainer_is_told_to_take_pairs_as_text(outcomes):
    assert "DPOTrainer takes pairs as text" in outcomes["pairs"]
    assert outcomes["pairs as text"] == pytest.approx(0.6931, abs=1e-4)


def test_packs_above_the_default_max_length_are_refused(outcomes):
    assert "max_length=None" in outcomes["cut"]
    assert outcomes["whole"] is True


def test_a_mask_that_the_trainer_ignores_is_refused(outcomes):
    assert "'completion_mask' excludes" in outcomes["mask"]


def test_tree_packs_train_once_their_preparation_is_skipped(outcomes):
    assert "skip_prepare_dataset" in outcomes["trees as text"]
    assert outcomes["trees"] == pytest.approx(0, abs=1e-5)


def test_packs_are_not_packed_again(outcomes):
    assert "Set packing=False" in outcomes["packed again"]
    assert outcomes["packed once"] is True
