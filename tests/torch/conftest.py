collect_ignore = ["device"]
"""Those tests need a process of their own. `scripts/check-gpu` runs them."""
