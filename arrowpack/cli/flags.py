"""Flags, derived from the declared options, and how messages and descriptions spell them."""

import ast
import inspect
import json
import re
import shlex
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from typer import Argument, Option

from arrowpack.errors import NO_SHUFFLE, Arg, FileError, InvalidValueError
from arrowpack.jobs.options import ID_FILE_OPTIONS, JOB_OPTIONS, OUTPUT, TEXT_FILE_OPTIONS
from arrowpack.options import PACKING_OPTIONS, PLANNING
from arrowpack.text.options import TEXT_OPTIONS
from arrowpack.util.declare import Declaration, declarations

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE", help="One or more files, folders, globs or URIs.", show_default=False
    ),
]
Destination = Annotated[
    str,
    Argument(
        metavar="DESTINATION",
        help="A folder for Parquet files. A name that ends in `.parquet` gives one file.",
        show_default=False,
    ),
]
Packed = Annotated[
    list[str],
    Argument(
        metavar="PACKED",
        help="Packed files or folders, globs, or their parent folder.",
        show_default=False,
    ),
]
AsJson = Annotated[
    bool, Option("--json", help="Print only the result, as JSON.", rich_help_panel=OUTPUT)
]
NoShuffle = Annotated[
    bool, Option("--no-shuffle", help="Don't shuffle the packs.", rich_help_panel=PLANNING)
]

Command = Callable[..., None]
DECLARED = PACKING_OPTIONS | JOB_OPTIONS | ID_FILE_OPTIONS | TEXT_FILE_OPTIONS | TEXT_OPTIONS
_FLAGS = {"budgets": "--budget"}
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f", r"\0": "\0", r"\\": "\\"}
_ESCAPED = str.maketrans({character: typed for typed, character in _ESCAPES.items()})
_METAVARS = {int: "N", str: "NAME", list[str]: "NAMES"}


def with_flags(*owners: type, only: Collection[str] | None = None) -> Callable[[Command], Command]:
    """Add a flag for each option of these dataclasses. The command gets them as `**options`."""
    flags, parsers, checks = [], {}, {}
    for owner in owners:
        hints = get_type_hints(owner)
        for name, declared in declarations(owner).items():
            if declared.has_flag and (only is None or name in only):
                flag_type, parsers[name] = _TEXT_FORMS.get(name) or _text_form(hints[name])
                checks[name] = declared.check
                flags.append(_flag(name, flag_type, declared))

    def decorate(command: Command) -> Command:
        def run(**values: Any) -> None:
            for name, parse in parsers.items():
                if values[name] is None:
                    del values[name]
                    continue
                if parse is not None:
                    values[name] = parse(values[name])
                checks[name](name, values[name])  # before the job is imported
            command(**values)

        *declared, _ = inspect.signature(command).parameters.values()
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature([*declared, *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def declared_flag(name: str, flag_type: Any) -> Any:
    """The flag of a declared option. Its details are a second paragraph of its help."""
    declared = DECLARED[name]
    is_switch = declared.default is False  # other booleans also get a --no- form
    default = declared.flag_default or declared.shown_default or ""
    return Option(
        *[spell(Arg(name))] * (is_switch or name in _FLAGS),
        help=_with_flags_spelled(f"{declared.help}\n\n{declared.details}".rstrip()),
        metavar=declared.metavar or _METAVARS.get(flag_type),
        show_default=_with_flags_spelled(default) or True,
        rich_help_panel=declared.group,
    )


def _with_flags_spelled(description: str) -> str:
    """A description for Python, with each option in backticks as it is typed in a shell."""

    def respell(found: re.Match[str]) -> str:
        name, _, value = found[1].partition("=")
        if name not in DECLARED:
            return found[0]
        if found[1] == str(NO_SHUFFLE):
            return f"`{spell(NO_SHUFFLE)}`"
        return f"`{spell(Arg(name, ast.literal_eval(value or 'None')))}`"

    return re.sub("`(.+?)`", respell, description)


def _flag(name: str, flag_type: Any, declared: Declaration) -> inspect.Parameter:
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if declared.default == () else declared.default,
        annotation=Annotated[flag_type, declared_flag(name, flag_type)],
    )


def _text_form(hint: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The type of an option's flag, and what converts the flag's value, if anything must."""
    types = [get_origin(member) or member for member in (hint, *get_args(hint))]
    if tuple in types:
        return list[str], split_names
    plain = next((kind for kind in (bool, int, float) if kind in types), str)
    return plain, None


def split_names(given: list[str]) -> list[str]:
    """Column names, from a flag that may be repeated or hold commas."""
    return [name for item in given for name in item.split(",")]


def _assignments(flag: str, example: str, given: list[str]) -> dict[str, Any]:
    """From `NAME=VALUE`, repeated or with commas between. A value is JSON, or else text."""
    values = {}
    for item in (pair for some in given for pair in re.split(r",(?=[^,=\]]+=)", some)):
        name, equals, text = item.partition("=")
        if not equals:
            raise InvalidValueError(f"{flag} takes COLUMN=VALUE, as in {example}={item}.")
        try:
            values[name] = json.loads(text)
        except ValueError:
            values[name] = text
    return values


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FileError(f"Can't read the chat template {path}: {error}") from None


def _unescaped(text: str) -> str:
    """A shell passes `\\n` as two characters."""
    return re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), text)


def _number_or_word(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


_TEXT_FORMS: dict[str, tuple[Any, Callable[[Any], Any] | None]] = {
    "pad_values": (list[str], partial(_assignments, "--pad-values", "input_ids")),
    "budgets": (list[str], partial(_assignments, "--budget", "labels")),
    "window": (str, _number_or_word),
    "shard_size": (str, _number_or_word),
    "holdout": (str, None),
    "task": (str, None),
    "separator": (str, _unescaped),
    "chat_template": (Path, read_template),
}


def seed_option(no_shuffle: bool, seed: int | None) -> dict[str, int | None]:
    """What `--no-shuffle` and `--seed` are in Python. It is empty if neither is given."""
    if no_shuffle and seed is not None:
        raise InvalidValueError("--seed shuffles the packs, so it can't be used with --no-shuffle.")
    return {"seed": seed} if no_shuffle or seed is not None else {}


def spell(arg: Arg) -> str:
    """The option as it is typed on the command line: `carry=['tags']` is `--carry tags`."""
    if arg == NO_SHUFFLE:
        return "--no-shuffle"
    flag = _FLAGS.get(arg.name) or "--" + arg.name.replace("_", "-")
    match arg.value:
        case None | True | EllipsisType():
            return flag
        case dict():
            text = ",".join(f"{name}={value}" for name, value in arg.value.items())
        case list():
            text = ",".join(arg.value)
        case str() if arg.name == "separator":
            text = arg.value.translate(_ESCAPED)
        case _:
            text = str(arg.value)
    return f"{flag} {shlex.quote(text)}"
