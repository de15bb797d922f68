"""`Mix`. Its order is a promise: a change to it needs a new `VERSION` in `api.py`."""
