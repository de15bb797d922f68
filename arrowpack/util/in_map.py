"""Whether the `map` of `datasets` is the caller."""

import inspect

_BUILDERS = "datasets.packaged_modules."


def is_in_map() -> bool:
    """`map` passes plain tables and dicts under some formats, so only the call stack shows it.

    The nearest caller in `datasets` decides: a generator that a dataset reads is not in `map`.
    Any other caller there counts as `map`, so a renamed module can't switch the check off.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("datasets."):
            return not module.startswith(_BUILDERS)
        frame = frame.f_back
    return False
