"""The device that these tests run on, what it lacks, and how often the host waits for it.

`ARROWPACK_DEVICE` chooses it: `cuda` or `sim`. The default is `cuda` if there is a GPU.
"""

import os
import shutil
import traceback
import warnings
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

NAME = os.environ.get("ARROWPACK_DEVICE") or ("cuda" if torch.cuda.is_available() else "sim")
IS_SIMULATED = NAME == "sim"
if IS_SIMULATED:
    import_module("tests.torch.device.simulated")
DEVICE = torch.device(NAME, 0)
MODULE = torch.get_device_module(DEVICE)

IS_ROCM = torch.version.hip is not None
IS_AMPERE = IS_SIMULATED or (not IS_ROCM and torch.cuda.get_device_capability() >= (8, 0))
"""Or any later card of NVIDIA's."""
HALF = torch.bfloat16 if IS_AMPERE or IS_ROCM else torch.float16
"""A card before Ampere, such as a T4, has no bfloat16."""


def lacking(feature):
    """Why the device can't run this, or None."""
    if IS_SIMULATED:
        return "a simulated device has no CUDA graphs" if feature == "graphs" else None
    if feature == "varlen" and not IS_AMPERE:
        return "torch's variable-length kernel needs an NVIDIA card from Ampere on"
    if feature == "flash" and not find_spec("flash_attn"):
        return "flash-attn is not installed"
    if feature in ("flash", "flex") and not (IS_AMPERE or IS_ROCM):
        return f"{feature} attention needs a card from Ampere on"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if feature in ("flex", "graphs") and not (find_spec("triton") and has_compiler):
        return "torch.compile needs Triton and a C compiler"
    return None


def require(feature):
    if reason := lacking(feature):
        pytest.skip(reason)


def moved(batch):
    """As a trainer moves it."""
    return {
        name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()
    }


@contextmanager
def counting_waits():
    """Gives a list, which gets the line of code that causes each wait of the host."""
    lines = []

    def note(message, *_):
        if "called a synchronizing" in str(message):
            caller = next(filter(_is_caller, reversed(traceback.extract_stack()[:-1])))
            lines.append(f"{caller.filename}:{caller.lineno}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = note
        MODULE.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            MODULE.set_sync_debug_mode("default")


def _is_caller(frame):
    path = Path(frame.filename)
    is_torch = path.is_relative_to(Path(torch.__file__).parent)
    return not is_torch and path.stem not in ("simulated", "warnings", "_py_warnings")
