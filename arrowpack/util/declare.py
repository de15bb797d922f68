"""Declaring an option once, as a dataclass field with its default, check and help.

Parsing, command-line flags and stored settings are all derived from these fields.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple

from arrowpack.errors import InvalidTypeError, suggest


class Declaration(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]
    """Takes the option's name and the given value. Returns the value in its one standard form."""
    help: str | None
    """None if the option has no flag."""
    group: str
    """The heading in `--help`."""
    metavar: str | None
    shown_default: str | None


def option(
    default: Any,
    check: Callable[[str, Any], Any],
    help: str | None = None,
    group: str = "",
    *,
    metavar: str | None = None,
    shown_default: str | None = None,
) -> Any:
    declaration = Declaration(default, check, help, group, metavar, shown_default)
    return field(default=default, metadata={Declaration: declaration})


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
