"""Declaring an option once, as a dataclass field with its default, check and description.

Parsing, command-line flags, stored settings, docstrings and the reference all follow from these.

A description is written as for Python, with names and values in backticks. `--help` turns
`overflow="split"` into `--overflow split`. A column that has an option's name also needs quotes.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple, TypeVar

from arrowpack.errors import InvalidTypeError, suggest

_F = TypeVar("_F", bound=Callable[..., Any])
_DOCSTRING_WIDTH = 76  # `help` indents by 4


class Declaration(NamedTuple):
    default: Any
    """`...` if the caller must give a value."""
    check: Callable[[str, Any], Any]
    """Takes the option's name and the given value. Returns the value in its one standard form."""
    group: str
    """The heading under which the option is listed."""
    help: str
    details: str = ""
    """More of the description. `--help` leaves it out."""
    metavar: str | None = None
    shown_default: str | None = None
    """The default in words, where its value doesn't say what happens."""
    flag_default: str | None = None
    """Replaces `shown_default` for the commands, which read only files."""
    has_flag: bool = True

    @property
    def description(self) -> str:
        return f"{self.help} {self.details}".rstrip()

    @property
    def default_text(self) -> str | None:
        if self.default is ...:
            return None
        if self.default == ():
            return self.shown_default or "none"
        return self.shown_default or f"`{self.default!r}`".replace("'", '"')

    def as_field(self) -> Any:
        return field(default=self.default, metadata={Declaration: self})


def option(
    default: Any, check: Callable[[str, Any], Any], group: str, help: str, **more: Any
) -> Any:
    return Declaration(default, check, group, help, **more).as_field()


def with_options(declared: Mapping[str, Declaration]) -> Callable[[_F], _F]:
    """Describe these options at the end of a function's docstring."""

    def decorate(function: _F) -> _F:
        if function.__doc__ is not None:  # `python -OO` removes docstrings
            entries = [_entry(name, declaration) for name, declaration in declared.items()]
            written = inspect.cleandoc(function.__doc__)
            function.__doc__ = "\n".join([written, "", "Options:", *entries])
        return function

    return decorate


def _entry(name: str, declaration: Declaration) -> str:
    text = f"{name}: {declaration.description}"
    if declaration.default_text is not None:
        text += f" Default: {declaration.default_text}."
    return textwrap.fill(
        text,
        _DOCSTRING_WIDTH,
        initial_indent=" " * 4,
        subsequent_indent=" " * 8,
        break_on_hyphens=False,
    )


def declarations(owner: Any) -> dict[str, Declaration]:
    """The options of a dataclass, by name."""
    return {
        member.name: member.metadata[Declaration] for member in fields(owner) if member.metadata
    }


def checked(declared: Mapping[str, Declaration], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check each given option. An option whose default is None also accepts None."""
    require_known(given, declared)
    values = {}
    for name, value in given.items():
        is_unset = value is None and declared[name].default is None
        values[name] = None if is_unset else declared[name].check(name, value)
    return values


def require_known(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidTypeError(f"There is no option {name!r}. {suggest(name, known)}")
