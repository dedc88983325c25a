"""Start watching in every Python process of the script: its own, the ranks that it launches, and their workers.

It imports neither NumPy nor torch, since the script may yet set the variables that those read on import.
"""

import atexit
import importlib.util
import json
import os
import sys


def _say_if_nothing_was_seen(pid: int) -> None:
    output = json.loads(os.environ.get("LOADERBENCH_WATCH", '[""]'))[0]
    if pid == os.getpid() and "loaderbench.harness.watch.recorder" not in sys.modules and not os.path.exists(output):
        way = "For another kind of loader, wrap it in loaderbench.watch(loader)."
        print(f"loaderbench: The script iterated no DataLoader, so there is no report. {way}", file=sys.stderr)


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    if os.environ.get("LOADERBENCH_WATCH_PREFIX") == sys.prefix:  # another Python may lack our dependencies
        if importlib.util.find_spec("loaderbench") is None:  # watch was started as bench/run.py, without an install
            sys.path.append(os.path.abspath(f"{here}/../../../.."))
        from loaderbench.harness.watch import hooks

        hooks.install(every_loader=True)
        if os.environ.get("LOADERBENCH_WATCH_PID") == str(os.getpid()):
            atexit.register(_say_if_nothing_was_seen, os.getpid())
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):  # the one that this file hides
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()
