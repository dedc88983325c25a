"""Start watching in every Python process of the script: its own, the ranks that it launches, and their workers.

It imports neither NumPy nor torch, since the script may yet set the variables that those read on import.
"""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    if os.environ.get("LOADERBENCH_WATCH_PREFIX") == sys.prefix:  # another Python may lack our dependencies
        if importlib.util.find_spec("loaderbench") is None:  # it was started as bench/run.py, without an install
            sys.path.append(os.path.abspath(f"{here}/../../../.."))
        from loaderbench.harness.watch import hooks

        hooks.install(every_loader=True)
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):  # the one that this file hides
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()
