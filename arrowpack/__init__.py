"""Pack tokenised sequences into full training rows, natively on Arrow.

The names in `__all__` are the public API. The modules they come from are private. They are imported
on first use, so that the command can show its help without loading numba and pyarrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from arrowpack.util.forks import importing as _importing

__version__ = "0.5.0"

if TYPE_CHECKING:
    from arrowpack.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or name[0] != "_":
            with _importing:
                api = import_module("arrowpack.api")
            globals().update({public: vars(api)[public] for public in ["__all__", *api.__all__]})
        if name not in globals():
            raise AttributeError(f"module 'arrowpack' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
