"""Sharing the first pass over a corpus between the tasks of a job.

Before a job can list its parts, it may need facts that only the rows have: how many there
are, or where groups end. Every task needs them all. So each stores what it finds, and takes what
the others have stored. Together they read the corpus about once, and no task ever waits.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from arrowpack.sources.base import Tick
from arrowpack.storage.target import Target
from arrowpack.util.fingerprint import version

_BUILTINS = {"bool", "int", "float", "str", "list", "dict"}
_OUR_CLASSES = {"Survey", "Seen", "RowError", "Arg", "Placeholder", "_ShardSummary"}


@dataclass(frozen=True)
class SharedSurveys:
    """The results in `folder`, as the task with this `number` uses them."""

    folder: Target
    number: int

    def order(self, count: int) -> list[int]:
        """Another order for each task, so that two seldom read the same rows at the same time."""
        return random.Random(self.number).sample(range(count), count)

    def once(self, work: Callable[[Tick], Any], size: int, tick: Tick) -> Any:
        """The result of `work`, which is run only if no task has stored that result."""
        stored = self.folder.child(_key_of(work))
        with suppress(OSError, EOFError, pickle.UnpicklingError), stored.open() as file:
            result = _PlainUnpickler(io.BytesIO(file.read())).load()
            tick(size, 0)
            return result
        result = work(tick)
        with suppress(OSError):  # the folder is removed when the job is finished
            self.folder.make_folder()
            with stored.create(durable=False) as file:
                pickle.dump(result, file)
        return result


def _key_of(work: Callable[[Tick], Any]) -> str:
    """A digest of the function and its arguments, which hold the size and time of each file."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # equal values then give equal bytes, whichever objects they share
    pickler.dump((version(), work))
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:32]


class _PlainUnpickler(pickle.Unpickler):
    """Loads only the classes that a survey holds, so a file at the destination can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        is_builtin = module == "builtins" and name in _BUILTINS
        is_ours = module.startswith("arrowpack.") and name in _OUR_CLASSES
        if not (is_builtin or is_ours):
            raise pickle.UnpicklingError(f"A survey holds no {module}.{name}.")
        return super().find_class(module, name)
