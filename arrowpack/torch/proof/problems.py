"""Why a trial failed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """Why a trial failed. The text is a clause for a message."""

    text: str

    def __str__(self) -> str:
        return self.text


class Crash(Problem):
    """The batch can't be made, or the model can't run on it."""


def crash(name: str, error: Exception) -> Crash:
    return Crash(f"{name} fails: {type(error).__name__}: {str(error).rstrip('.'):.300}")
