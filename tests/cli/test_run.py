"""`arrowpack run` leaves a command as it is, until a trainer starts."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, need

RUN = [sys.executable, "-m", "arrowpack", "run"]
NO_TRAINER = "arrowpack: no transformers Trainer ran, so nothing was packed.\n"


def run(*command, env=None, **options):
    env = os.environ | (env or {})
    return subprocess.run(
        [*RUN, *command], capture_output=True, text=True, env=env, cwd=ROOT, **options
    )


def test_arguments_streams_and_the_exit_status_are_the_commands():
    code = "import json, sys; print(json.dumps([input(), *sys.argv[1:]])); sys.exit(7)"
    arguments = ["--help", "--", "", "a b", "-v", "*"]
    done = run(sys.executable, "-c", code, *arguments, input="typed\n")
    assert (done.returncode, json.loads(done.stdout)) == (7, ["typed", *arguments])
    assert done.stderr == NO_TRAINER


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_a_signal_ends_the_command_as_it_would_alone(number, tmp_path):
    command = [*RUN, "sh", "-c", "echo started; exec sleep 60"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(number)
        assert process.communicate(timeout=30) == ("", NO_TRAINER)
    assert process.returncode == -number
    assert not list(tmp_path.iterdir())


def test_the_users_sitecustomize_runs_and_nothing_heavy_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')\nvalue = 3\n")
    code = "import sys, sitecustomize; print(sitecustomize.value, sys.path, sorted(sys.modules))"
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    alone = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | env
    )
    assert run(sys.executable, "-c", code, env=env).stdout == "mine\n" + alone.stdout


def test_a_command_that_waits_for_all_its_children_ends():
    code = "import os\ntry:\n    os.wait()\nexcept ChildProcessError:\n    print('none')"
    done = run(sys.executable, "-c", code, timeout=30)
    assert (done.stdout, done.stderr) == ("none\n", NO_TRAINER)


def test_a_command_that_does_not_exist_has_the_status_that_a_shell_gives():
    done = run("no-such-command")
    assert done.returncode == 127
    assert done.stderr == "Error: Can't run 'no-such-command': No such file or directory.\n"


def test_only_a_flag_before_the_command_asks_for_the_check():
    code = "import os, sys; print(bool(os.environ['ARROWPACK_RUN_CHECK']), *sys.argv[1:])"
    assert run("--check", sys.executable, "-c", code).stdout == "True\n"
    assert run(sys.executable, "-c", code, "--check").stdout == "False --check\n"


LOOP = """
import sys, torch
optimiser = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
for step in range(3):
    optimiser.step()
    print(step, file=sys.stderr)
"""


@pytest.mark.slow
def test_a_loop_without_a_trainer_is_told_at_its_first_step():
    need("torch")
    first, *rest = run(sys.executable, "-c", LOOP).stderr.splitlines(keepends=True)
    assert "enable_packing(model)" in first
    assert rest == ["0\n", "1\n", "2\n", NO_TRAINER]
