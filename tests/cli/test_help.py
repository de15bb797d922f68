import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer

from arrowpack.cli.commands import app
from arrowpack.cli.flags import spell
from arrowpack.errors import Arg, InvalidValueError
from tests.helpers import python

COMMANDS = typer.main.get_command(app).commands
WITH_MODULES = """
import atexit, sys
from arrowpack.cli import main
atexit.register(lambda: print({"numba", "numpy", "pyarrow", "rich"} & set(sys.modules)))
main()
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_each_flag_in_a_group_and_its_example_parses(cli, name):
    command, text = COMMANDS[name], cli(name, "--help").out
    for flag in (one for one in command.params if one.param_type_name == "option"):
        [line] = re.findall(rf"^  {flag.opts[0]}(?:,? .*)?$", text, re.MULTILINE)
        takes_value = bool(re.match(rf"  {flag.opts[0]} [A-Z<]", line))
        assert takes_value != flag.is_flag, line
    assert "Options:" not in text
    _, given, *args = shlex.split(re.search("^Example:\n(.*)", text, re.MULTILINE)[1])
    assert given == name
    assert command.make_context(name, args).args == []  # no word of the example is left over


@pytest.mark.parametrize("name", COMMANDS)
def test_a_few_common_flags_come_first_and_include_the_required_ones(cli, name):
    sections = re.split(r"^([A-Z][\w ]+):$", cli(name, "--help").out, flags=re.MULTILINE)
    assert sections[1:6:2] == ["Example", "Arguments", "Common flags"]
    common = re.findall(r"^  (--\S+)", sections[6], re.MULTILINE)
    assert 1 <= len(common) <= 6
    flags = [one for one in COMMANDS[name].params if one.param_type_name == "option"]
    assert {flag.opts[0] for flag in flags if flag.required} <= set(common)


def test_help_spells_options_as_flags(cli):
    text = " ".join(cli("prepare", "--help").out.split())
    for example in ["--pad-values input_ids=0", "--budget labels=448", r"--separator '\n'"]:
        assert example in text
    assert "`" not in text
    assert "seq_length" not in text


@pytest.mark.parametrize(
    "args",
    [
        "prepare --help",
        "pack in out --seq-lenth 8",
        "pack in out --seq-length 8 --workers 0",
        "prepare in out --tokenizer x --seq-length 8 --strategy wrapped --overflow drop",
    ],
)
def test_help_and_a_bad_flag_load_no_slow_library(args):
    result = python("-c", WITH_MODULES, *args.split())
    assert result.stdout.endswith("set()\n")
    assert ("Error" in result.stderr) == ("--help" not in args)


def test_an_error_advises_only_flags_that_its_command_has(cli, tmp_path):
    (folder := tmp_path / "in").mkdir()
    packs = pa.table({"input_ids": [[1]], "seq_lengths": [[1]]})
    pq.write_table(packs, folder / "a.parquet")
    pq.write_table(packs.append_column("id", [[[0]]]), folder / "b.parquet")
    assert "--columns" in cli("pack", folder, tmp_path / "out", "--seq-length", 8).err
    assert cli("unpack", folder, tmp_path / "rows").err.endswith("the same columns.\n")


def test_only_advice_is_left_out():
    seed, pad = Arg("seed", 0), Arg("pad", True)
    error = InvalidValueError(seed, " fails on a.b. Pass ", seed, ". Or pass ", pad, ". Retry.")
    assert error.spelled(spell, {"pad"}) == "--seed 0 fails on a.b. Or pass --pad. Retry."
    assert error.spelled(spell, {"seed"}) == "--seed 0 fails on a.b. Pass --seed 0. Retry."
    assert str(error) == "seed=0 fails on a.b. Pass seed=0. Or pass pad=True. Retry."
