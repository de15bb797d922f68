#!/usr/bin/env python
"""`arrowpack prepare` as a script."""

import sys

from arrowpack.cli import run

if __name__ == "__main__":
    sys.argv.insert(1, "prepare")
    run()
