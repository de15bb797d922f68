"""Tasks that are killed, repeated or overtaken, at every step of their work."""

import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

import arrowpack as ap
from tests.helpers import ROOT, all_contents, python
from tests.interrupted import at_step, run_killed

pytestmark = pytest.mark.filterwarnings("ignore:Planning a window at a time")
FOUR_PARTS = {"window": 3000, "shard_size": 3000, "workers": 1}
FLAGS = ["--seq-length", 64, "--window", 3000, "--shard-size", 3000]


@pytest.fixture
def pack(corpus):
    def run(to, task=None, seq_length=64, **how):
        return ap.pack_files(corpus, to, seq_length, task=task, **FOUR_PARTS | how)

    return run


def each_step(folder, work, action):
    """Run `work` again and again, in a new folder, with `action` one step later each time."""
    for step in count():
        out = folder / f"step-{step}"
        with at_step(step, partial(action, out)) as reached:
            work(out)
        if not reached:
            assert step > 8
            return
        yield out


@pytest.mark.parametrize("holdout", [None, 0.2])
def test_a_task_that_others_overtake_succeeds_and_spoils_nothing(pack, tmp_path, holdout):
    pack = partial(pack, holdout=holdout)
    pack(tmp_path / "whole")
    own = pack(tmp_path / "whole", (0, 2))

    def whole_job(out):
        for number in (1, 0):
            pack(out, (number, 2))
        assert not list(out.rglob("UNFINISHED*"))

    def slow_task(out):
        assert pack(out, (0, 2)) == own

    for out in each_step(tmp_path, slow_task, whole_job):
        assert all_contents(out) == all_contents(tmp_path / "whole")


def test_of_two_tasks_that_end_together_one_commits(pack, tmp_path):
    pack(tmp_path / "whole")
    for out in each_step(tmp_path, partial(pack, task=(0, 2)), partial(pack, task=(1, 2))):
        assert all_contents(out) == all_contents(tmp_path / "whole")


@pytest.mark.parametrize(
    "other", [{"seq_length": 128}, {"task": (1, 3)}, {"holdout": 0.2}], ids=str
)
def test_two_jobs_that_start_together_never_both_write(pack, tmp_path, other):
    passed = []

    def attempt(out, **how):
        with suppress(FileExistsError):
            pack(out, **{"task": (0, 2)} | how)
            passed.append(out)

    for out in each_step(tmp_path, attempt, partial(attempt, **other)):
        assert passed.count(out) == 1


@pytest.mark.parametrize("task", [(0, 2), None])
def test_what_a_kill_leaves_at_any_step_is_finished_by_the_next_run(pack, tmp_path, task):
    """A copy of the folder is what a kill at that step would leave."""
    pack(tmp_path / "whole")
    pack(tmp_path / "begun", (1, 2))
    finished_by_another = 0

    def last_task(out):
        pack(shutil.copytree(tmp_path / "begun", out), (0, 2))

    for out in each_step(tmp_path, last_task, lambda out: shutil.copytree(out, f"{out}-left")):
        left = out.with_name(f"{out.name}-left")
        if task and len(list(left.glob("part-*"))) == 4:
            pack(left, (1, 2))
            finished_by_another += 1
        else:
            pack(left, task)
        assert all_contents(left) == all_contents(tmp_path / "whole")
    assert finished_by_another or not task


def test_a_job_that_replaces_the_tasks_stops_them(pack, tmp_path):
    pack(tmp_path / "whole", seq_length=128)

    def task(out):
        with suppress(OSError):
            pack(out, (0, 2))

    for out in each_step(tmp_path, task, partial(pack, seq_length=128, overwrite=True)):
        found = all_contents(out)
        assert {name: found[name] for name in found if name[0] != "."} == all_contents(
            tmp_path / "whole"
        )


def run_an_unlucky_array(source, destination):
    """Start 3 tasks twice each, all at once. Kill half of them at random steps."""
    steps = random.Random(0).sample(range(4, 16), 3)
    commands = [["pack", source, destination, *FLAGS, "--task", f"{at}/3"] for at in range(3)]
    with ThreadPoolExecutor(6) as pool:
        killed = [
            pool.submit(run_killed, step, *command)
            for step, command in zip(steps, commands, strict=True)
        ]
        whole = [pool.submit(python, "-m", "arrowpack", *command, cwd=ROOT) for command in commands]
    assert {run.result() for run in killed} <= {0, -signal.SIGKILL}
    assert [run.result().stderr for run in whole if run.result().returncode] == []
    return commands


@pytest.mark.slow
def test_real_processes_give_the_same_bytes(cli, pack, corpus, tmp_path):
    pack(tmp_path / "whole")
    first = "pack", corpus, tmp_path / "out", *FLAGS, "--task", "0/3"
    assert run_killed(12, *first) == -signal.SIGKILL
    run_an_unlucky_array(corpus, tmp_path / "out")
    assert cli("verify", corpus, tmp_path / "out").code == 0
    assert cli(*first).code == 0  # which removes what a task left that was killed after the end
    assert all_contents(tmp_path / "out") == all_contents(tmp_path / "whole")
