"""Putting arrowpack's version into the cache keys of `datasets`."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


def version() -> str:
    return str(pkgutil.resolve_name("arrowpack:__version__"))


def versioned(function: _F) -> _F:
    """Make the version part of a function's pickle.

    `Dataset.map` keys its cache by that pickle. A plain function is pickled by name only, so
    after an upgrade `map` would return what the older version wrote.
    """
    return cast(_F, _Versioned(function))


class _Versioned:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """With this, `help` treats it as a function and shows its signature."""
        return self

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (f"{self._function.__module__}:{self._function.__name__}", version())


def _find(name: str, _version: str) -> Any:
    return pkgutil.resolve_name(name)
