"""Which library a function comes from."""

from __future__ import annotations

from typing import Any

HOOK_LIBRARIES = ("torch.", "transformers.", "accelerate.", "deepspeed.", "trl.", "arrowpack.")
LAYER_LIBRARIES = (
    *HOOK_LIBRARIES,
    "kernels.",
    "peft.",
    "bitsandbytes.",
    "torchao.",
    "liger_kernel.",
)


def origin(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def home_of_code(function: Any) -> str:
    """The Python module that has its code. Unlike `__module__`, `functools.wraps` leaves that."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))
