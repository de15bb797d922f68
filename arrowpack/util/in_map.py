"""Whether the `map` of `datasets` is the caller."""

import inspect

_MAP_MODULES = ("datasets.arrow_dataset", "datasets.iterable_dataset")


def is_in_map() -> bool:
    """`map` passes plain tables and dicts under some formats, so only the call stack shows it.

    The nearest caller in `datasets` decides: a generator that a dataset reads is not in `map`.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("datasets."):
            return module in _MAP_MODULES
        frame = frame.f_back
    return False
