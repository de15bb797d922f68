"""Resuming a `Mix`, under `PackedLoader` and under `Trainer`."""

import json
import shutil
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, examples, need

need("torch")
from arrowpack.torch import Collator, PackedLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
FIRST, LATER = {"web": 0.85, "code": 0.15}, {"web": 0.7, "math": 0.3}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A pack has one sequence, whose first two ids identify it."""
    folder = tmp_path_factory.mktemp("sources")
    for number, name in enumerate(["web", "code", "math"]):
        ids = [[number * 10 + row // 40, row % 40, 1, 1, 1] for row in range(300)]
        pq.write_table(pa.table({"input_ids": ids}), folder / "in.parquet")
        ap.pack_files(folder / "in.parquet", folder / name, 8)
    return {name: folder / name for name in ("web", "code", "math")}


def numbers(rows):
    return [tuple(row["input_ids"][:2].tolist()) for row in rows]


def state_after(mix, steps):
    loader = PackedLoader(mix, 12)
    seen = [one for batch in islice(loader, steps) for one in numbers(batch)]
    return json.loads(json.dumps(loader.state_dict())), seen


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (3, 0), (8, 0)])
def test_a_run_goes_on_with_other_shares_sources_and_ranks(sources, tmp_path, ranks, workers):
    state, seen = state_after(ap.Mix({name: sources[name] for name in FIRST}, [(200, FIRST)]), 10)
    moved = sources | {"web": shutil.copytree(sources["web"], tmp_path / "web")}
    mix = ap.Mix(moved, [(120, FIRST), (240, LATER)])
    for rank in range(ranks):
        loader = PackedLoader(mix, 24, rank=rank, world_size=ranks, num_workers=workers)
        loader.load_state_dict(state)
        seen += [one for batch in loader for one in numbers(batch)]
    assert sorted(seen) == sorted(set(numbers(mix)))


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        ([(119, FIRST), (99, LATER)], {}, "differ from pack 119 on"),
        ([(200, LATER)], {}, "differ from pack 0 on"),
        ([(100, FIRST)], {}, "Keep the earlier stages"),
        ([(200, FIRST)], {"seed": 1}, "seed=0"),
        ([(200, FIRST)], {"lanes": 8}, "lanes=192"),
    ],
)
def test_a_state_with_another_past_is_refused(sources, stages, options, message):
    state, _ = state_after(ap.Mix(sources, [(200, FIRST)]), 10)
    with pytest.raises(ValueError, match=message):
        PackedLoader(ap.Mix(sources, stages, **options), 12).load_state_dict(state)


def test_a_state_of_other_packs_or_another_order_is_refused(sources):
    mix, dataset = ap.Mix(sources, [(200, FIRST)]), ap.PackedDataset(sources["web"])
    state, _ = state_after(mix, 1)
    grown = ap.Mix(sources | {"web": [sources["web"], sources["math"]]}, [(200, FIRST)])
    for other, given, message in [
        (grown, state, "'web' has other packs"),
        (mix, state | {"mix": state["mix"] | {"version": 2}}, "Upgrade"),
        (mix, state_after(dataset, 1)[0], "not of a Mix"),
        (dataset, state, "other packs"),
    ]:
        with pytest.raises(ValueError, match=message):
            PackedLoader(other, 12).load_state_dict(given)


def test_a_state_of_one_file_is_refused_after_it_is_packed_again(sources, tmp_path):
    def open_with(seed):
        ap.pack_files(sources["web"].with_name("in.parquet"), path, 8, seed=seed, overwrite=True)
        return ap.PackedDataset(path), ap.Mix({"a": path}, [(99, {"a": 1})])

    path = tmp_path / "one.parquet"
    states = [state_after(one, 1)[0] for one in open_with(0)]
    for dataset, state in zip(open_with(1), states, strict=True):
        with pytest.raises(ValueError, match="other packs"):
            PackedLoader(dataset, 12).load_state_dict(state)


def test_ranks_that_do_not_suit_the_lanes_are_told(sources):
    with pytest.warns(ap.ArrowpackWarning, match="512 ranks reads 8 times.*With lanes=512"):
        PackedLoader(ap.Mix(sources, [(999, FIRST)]), 512, rank=0, world_size=512)


@pytest.mark.slow
@pytest.mark.filterwarnings(*ONLY_OURS)
def test_trainer_resumes_with_a_new_stage(sources, tmp_path, monkeypatch):
    need("transformers")
    from tests.torch.families import tiny_model

    monkeypatch.chdir(tmp_path)
    [recipe] = [
        one for one in examples("docs/reference/loading.md") if "resume_from_checkpoint" in one
    ]

    def train(mix, checkpoint):
        def collator(rows):
            seen.extend(numbers(rows))
            return Collator(flatten=True)(rows)

        seen, settings = (
            [],
            {"use_cpu": True, "report_to": "none", "num_train_epochs": 1, "save_steps": 3},
        )
        scope = {
            "model": tiny_model("llama"),
            "dataset": mix,
            "collator": collator,
            "settings": settings,
        }
        exec(recipe, {**scope, "checkpoint": checkpoint})
        return seen

    first = train(ap.Mix(sources, [(40, FIRST)]), None)
    longer = ap.Mix(sources, [(24, FIRST), (32, LATER)])
    assert first[:24] + train(longer, "out/checkpoint-3") == numbers(longer)


@pytest.mark.slow
def test_a_trainer_that_shuffles_a_mix_is_refused(sources, tmp_path):
    transformers, mix = need("transformers"), ap.Mix(sources, [(40, FIRST)])
    from tests.torch.families import tiny_model

    model = tiny_model("llama")
    settings = {"use_cpu": True, "remove_unused_columns": False, "num_train_epochs": 1}
    arguments = transformers.TrainingArguments(tmp_path, **settings)
    trainer = transformers.Trainer(model, arguments, Collator.for_model(model), mix)
    with pytest.raises(ValueError, match="train_sampling_strategy='sequential'"):
        trainer.train()
    trainer.accelerator.gradient_state.active_dataloader.end()
