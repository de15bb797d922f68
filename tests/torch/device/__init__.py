"""Tests on an accelerator: a GPU, or a simulated device. `scripts/check-gpu` runs them."""
