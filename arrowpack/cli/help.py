"""The layout of `--help`. It is plain text, because typer's panels are slow to load."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from typer.core import TyperCommand

from arrowpack.jobs.options import ID_FILES, JOB, OUTPUT
from arrowpack.options import ADDED_COLUMNS, INPUT_COLUMNS, LONG_SEQUENCES, PADDING, PLANNING
from arrowpack.text.options import TEXT, TOKENIZER

ARGUMENTS = "Arguments"
COMMON = "Common flags"
GROUPS = [
    *[ARGUMENTS, COMMON, INPUT_COLUMNS, TEXT, TOKENIZER, ID_FILES],
    *[PLANNING, LONG_SEQUENCES, ADDED_COLUMNS, PADDING, OUTPUT, JOB],
]
"""In the order in which they are shown."""
_WIDEST_USAGE = 22


class HelpEntry(NamedTuple):
    """An argument or a flag, as `--help` and the reference show it."""

    usage: str
    help: str
    details: str = ""
    default: str = ""
    is_required: bool = False

    @classmethod
    def of(cls, parameter: Any, description: str) -> "HelpEntry":
        help, _, details = description.partition("\n\n")
        if parameter.param_type_name == "argument":
            return cls(parameter.metavar, help)
        usage = ", ".join([*parameter.opts, *parameter.secondary_opts])
        if not parameter.is_flag:
            usage += f" {parameter.metavar}"
        return cls(usage, help, details, _default_of(parameter), parameter.required)

    def short_text(self) -> str:
        if self.is_required:
            return f"{self.help} [required]"
        return f"{self.help} [default: {self.default}]" if self.default else self.help


def _default_of(flag: Any) -> str:
    if isinstance(flag.show_default, str):
        return flag.show_default
    if flag.is_flag:
        return "on" if flag.default else ""
    return "" if flag.required or flag.default is None else f"`{flag.default}`"


class GroupedHelp(TyperCommand):
    """A command whose help has its common flags first, and the others in named groups."""

    common: Sequence[str] = ()
    """The parameters of the common flags. A flag without a group is common too."""

    def groups(self) -> dict[str, list[HelpEntry]]:
        groups: dict[str, list[HelpEntry]] = {group: [] for group in GROUPS}
        parameters: list[Any] = sorted(self.params, key=lambda one: one.name != "columns")
        for parameter in parameters:  # --columns acts before the other flags of its group
            if parameter.param_type_name == "argument":
                group = ARGUMENTS
            elif parameter.name in self.common:
                group = COMMON
            else:
                group = parameter.rich_help_panel or COMMON
            groups[group].append(HelpEntry.of(parameter, self._description(parameter.name)))
        return {group: entries for group, entries in groups.items() if entries}

    def _description(self, name: str) -> str:
        """From the command's signature, since typer 0.25 with click 8.5 loses that of arguments."""
        assert self.callback is not None
        _, declared = get_args(inspect.signature(self.callback).parameters[name].annotation)
        return declared.help or ""

    def arguments(self) -> list[str]:
        return [entry.usage for entry in self.groups()[ARGUMENTS]]

    def example(self) -> str:
        return f"arrowpack {self.name} {self.epilog}"

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[FLAGS]", *self.arguments()]

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(_plain(inspect.cleandoc(self.help or "")))
        formatter.write(f"\nExample:\n  {self.example()}\n")  # on one line, so it can be copied

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for group, entries in self.groups().items():
            rows = [(entry.usage, _plain(entry.short_text())) for entry in entries]
            with formatter.section(group):
                formatter.write_dl(rows, col_max=_WIDEST_USAGE)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """The epilog holds the example, which is shown before the flags."""


def grouped_help(common: Sequence[str]) -> type[GroupedHelp]:
    """typer takes a class for each command, and passes it no arguments of ours."""
    return type(GroupedHelp.__name__, (GroupedHelp,), {"common": common})


def _plain(text: str) -> str:
    return text.replace("`", "")
