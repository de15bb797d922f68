"""The file job, which `pack` and `prepare` run. Start with `steps.py`."""
