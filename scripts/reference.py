#!/usr/bin/env python
"""Write docs/reference/python.md and commands.md, from the docstrings and the commands.

It fails if a public name, parameter, field or flag has no description.
"""

import inspect
import re
import textwrap
from pathlib import Path

import typer

import arrowpack
import arrowpack.testing
import arrowpack.torch
from arrowpack.cli.commands import app
from arrowpack.cli.flags import DECLARED
from arrowpack.cli.help import ARGUMENTS, GROUPS
from arrowpack.loading.mix.dataset import Origin
from arrowpack.report import BadRow, BudgetUse
from arrowpack.torch.engine.report import PackingReport

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by scripts/reference.py. Edit the source, and run that script. -->"
RESULTS = [BudgetUse, BadRow, Origin, PackingReport]
"""Classes that public calls return, but that no module exports."""
FIRST = [
    *["pack", "pack_dataset", "pack_stream", "pack_files", "prepare", "tokenize", "unpack", "plan"],
    *["enable_packing", "disable_packing", "packing_report"],
]
"""The main functions. The other names of a module follow in alphabetical order."""
HEADINGS = {"Plan": "`Plan` (class)"}
"""Where two names would have the same anchor."""

PYTHON = """# Python reference

This page describes every public name. `help()` shows the same text. Any name that is not here is
private. [Concepts](../concepts.md) explains the words sequence, piece and pack.

```python
import arrowpack as ap
import arrowpack.torch  # needs the torch extra
```"""
OPTIONS = """## Options

Several functions share these options. Each function above lists the ones that it takes. On the
[command line](commands.md), `keep_last` is `--keep-last`, and so on.

The rules in full are in the pages on [packing](packing.md), [budgets](budgets.md),
[tree packs](trees.md), [text](text.md) and [files](files.md)."""
COMMANDS = """# Command reference

`arrowpack COMMAND --help` shows a shorter form of this page. `python -m arrowpack` is the same
program. `arrowpack --version` prints the version.

Where a flag takes `NAMES`, put commas between the names, as in `--keep id,url`, or repeat the flag.
A number of `TOKENS` may have a unit, as in `100M`."""
COLUMN_FLAGS = """## Which column flag do I need?

Five flags name columns of the input. `prepare` reads text, and `pack` reads token ids.

| You want to | With `prepare` | With `pack` |
|---|---|---|
| Read only some columns | `--columns text,id` | `--columns input_ids,id` |
| Say which column holds the data | `--text-column body` | `--column tokens` |
| Have a column such as `id` in the packs | `--keep id` | No flag: all columns are kept |
| Have a list such as `tags` in the packs | `--keep tags` | `--carry tags` |"""


class UndescribedError(Exception):
    """Something public has no description."""


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def link(text, heading):
    return f"[{text}](#{re.sub('[^a-z_ -]', '', heading.lower()).replace(' ', '-')})"


def capitalised(text):
    return text[:1].upper() + text[1:]


def parse(name, thing):
    """A docstring's paragraphs as Markdown, and the text of each section such as `Args:`."""
    if not thing.__doc__:
        raise UndescribedError(f"{name} has no docstring.")
    paragraphs = []
    sections = {}
    for block in inspect.cleandoc(thing.__doc__).split("\n\n"):
        first, _, rest = block.partition("\n")
        if first in ("Args:", "Options:", "Attributes:", "Returns:"):
            sections[first[:-1]] = textwrap.dedent(rest)
        elif block.startswith(">>>"):
            paragraphs.append(f"```pycon\n{block}\n```")
        else:
            paragraphs.append(block)
    return paragraphs, sections


def entries(section):
    """The text for each name in a section."""
    found = re.findall(r"^(\S+): (.*(?:\n .*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


def parameters_of(function):
    """Without annotations, whose text depends on the versions of Python and the libraries."""
    return [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]


def signature(name, parameters):
    text = str(inspect.Signature(parameters)).replace("'", '"')
    lines = textwrap.wrap(name + text, 96, subsequent_indent="    ")
    return "```text\n" + "\n".join(lines) + "\n```"


def call(name, described, function):
    """How to call a function or a class. `described` has the docstring."""
    paragraphs, sections = parse(name, described)
    parameters = parameters_of(function)
    arguments = entries(sections.get("Args", ""))
    options = entries(sections.get("Options", ""))
    names = {str(parameter).partition("=")[0] for parameter in parameters}
    if missing := names - {*arguments, *options} - ({"**options"} if options else set()):
        raise UndescribedError(f"{name} doesn't describe {sorted(missing)}.")
    if unknown := arguments.keys() - names:
        raise UndescribedError(f"{name} describes {sorted(unknown)}, which it doesn't take.")

    yield signature(name, parameters)
    yield from paragraphs
    rows = [[f"`{argument}`", text] for argument, text in arguments.items()]
    for group in GROUPS:
        if listed := [f"`{option}`" for option in options if DECLARED[option].group == group]:
            rows.append([", ".join(listed), f"See {link(group, group)}."])
    if rows:
        yield table(["Argument", "Meaning"], rows)
    if "Returns" in sections:
        yield f"**Returns:** {sections['Returns']}"


def members_of(cls):
    """The public members that a class defines, or inherits from classes of its own package."""
    package = cls.__module__.partition(".")[0]
    bases = [base for base in cls.__mro__[::-1] if base.__module__.startswith(package)]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if not name.startswith("_")}


def class_page(cls):
    name = cls.__name__
    paragraphs, sections = parse(name, cls)
    attributes = entries(sections.get("Attributes", ""))
    if issubclass(cls, Exception):
        yield from paragraphs
        return
    if "Attributes" in sections and "Args" not in sections:  # users get it, and don't make it
        fields = [field for field in inspect.get_annotations(cls) if not field.startswith("_")]
        if fields != list(attributes):
            raise UndescribedError(f"{name} must describe exactly {fields}.")
        yield from paragraphs
    else:
        yield from call(name, cls, cls.__init__)

    methods = []
    for key, member in members_of(cls).items():
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            method = getattr(cls, key)
            methods += [f"#### `{name}.{key}`", *call(f"{name}.{key}", method, method)]
        elif hasattr(member, "__get__") and key not in attributes:
            attributes[key] = " ".join(" ".join(parse(f"{name}.{key}", member)[0]).split())
    if attributes:
        yield table(["Attribute", "Meaning"], [[f"`{k}`", text] for k, text in attributes.items()])
    yield from methods


def place_of(thing):
    name = thing.__name__
    return FIRST.index(name) if name in FIRST else len(FIRST), name


def names_page(heading, things):
    yield f"## {heading}"
    things = sorted(things, key=place_of)
    names = [HEADINGS.get(thing.__name__, f"`{thing.__name__}`") for thing in things]
    summaries = [parse(thing.__name__, thing)[0][0].split(". ")[0].rstrip(".") for thing in things]
    yield table(["Name", "Summary"], zip(map(link, names, names), summaries, strict=True))
    for name, thing in zip(names, things, strict=True):
        yield f"### {name}"
        if inspect.isclass(thing):
            yield from class_page(thing)
        else:
            yield from call(thing.__name__, thing, thing)


def python_page():
    modules = [arrowpack, arrowpack.torch, arrowpack.testing]
    parts = {
        f"Module `{module.__name__}`": [getattr(module, name) for name in module.__all__]
        for module in modules
    }
    parts["Other results"] = RESULTS
    yield PYTHON
    yield "\n".join(f"- {link(heading, heading)}" for heading in [*parts, "Options"])
    for heading, things in parts.items():
        yield from names_page(heading, things)
    yield OPTIONS
    for group in GROUPS:
        rows = [
            [f"`{name}`", capitalised(option.default_text or "required"), option.description]
            for name, option in DECLARED.items()
            if option.group == group
        ]
        if rows:
            yield f"### {group}"
            yield table(["Option", "Default", "Meaning"], rows)


def command_page(name, command):
    yield f"## `{name}`"
    yield f"```text\narrowpack {name} [FLAGS] {' '.join(command.arguments())}\n```"
    yield inspect.cleandoc(command.help)
    yield f"Example:\n\n```text\n{command.example()}\n```"
    for group, flags in command.groups().items():
        rows = []
        for flag in flags:
            if not flag.help:
                raise UndescribedError(f"{flag.usage} of {name} has no help.")
            default = "Required" if flag.is_required else capitalised(flag.default)
            rows.append([f"`{flag.usage}`", default, f"{flag.help} {flag.details}".rstrip()])
        if group == ARGUMENTS:
            yield table(["Argument", "Meaning"], [[usage, text] for usage, _, text in rows])
        else:
            yield f"**{group}**"
            yield table(["Flag", "Default", "Meaning"], rows)


def commands_page():
    commands = typer.main.get_command(app).commands
    yield COMMANDS
    rows = [[link(f"`{name}`", name), one.help.split("\n")[0]] for name, one in commands.items()]
    yield table(["Command", "Summary"], rows)
    yield COLUMN_FLAGS
    for name, command in commands.items():
        yield from command_page(name, command)


def pages():
    blocks = {"python.md": python_page(), "commands.md": commands_page()}
    return {FOLDER / name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
