"""Tolerances that come from the unchanged computation, so that they fit any card.

exact       the unchanged computation in float32
unchanged   the same in half precision, on the device. Its gap to `exact` is the rounding
ours        may be `FACTOR` times as far from `exact`
"""

import torch

from tests.torch.device.chosen import HALF

FACTOR = 3
measured = []
"""The gaps and the roundings of the running test, for the table."""


def gap(found, exact):
    found, exact = (tensor.detach().cpu().double() for tensor in (found, exact))
    assert found.shape == exact.shape
    return float((found - exact).norm() / exact.norm())


def assert_within_rounding(ours, unchanged, exact):
    """Each argument is a dict of tensors, with the same names."""
    for name in exact:
        found = gap(ours[name], exact[name])
        # A few numbers may round well by chance, so one step of the precision is the least.
        rounding = max(gap(unchanged[name], exact[name]), torch.finfo(HALF).eps)
        measured.append((found, rounding))
        assert FACTOR * rounding < 0.5, f"{name}: a rounding of {rounding:.2%} would hide any fault"
        assert found <= FACTOR * rounding, f"{name}: off by {found:.2%}; rounding is {rounding:.2%}"
