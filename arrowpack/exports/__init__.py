"""The formats of other trainers, one module each. `base.py` says what one must provide."""
