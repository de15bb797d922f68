"""Follows a page as a reader does: `python -m tests.docs.reader PAGE`, in a folder with `examples`.

It runs the `sh` and `python` blocks in their order. The Python blocks share their variables.
"""

import re
import subprocess
import sys
import warnings
from pathlib import Path

from arrowpack import ArrowpackWarning

SBATCH = """
sbatch() {
  for task in $(seq $(echo "${1#--array=}" | tr - ' ')); do
    SLURM_ARRAY_TASK_ID=$task bash -c "${@: -1}"
  done
}
"""
"""Runs the tasks of `sbatch --array=A-B ... --wrap COMMAND` one after the other."""


def follow(page):
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks, f"{page} has nothing to run"
    scope = {"__name__": "guide"}
    for number, (language, code) in enumerate(blocks, 1):
        if language == "sh":
            subprocess.run(["bash", "-ec", SBATCH + code], check=True)
        else:
            exec(compile(code, f"block {number} of {page.name}", "exec"), scope)


if __name__ == "__main__":
    warnings.simplefilter("error", ArrowpackWarning)
    follow(Path(sys.argv[1]))
