"""What ``watch`` was asked for. The command hands it to the script's processes in their environment."""

import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple, Self

_VARIABLE = "LOADERBENCH_WATCH"


def default_output() -> Path:
    return Path(f"results/watch-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.json")


class WatchSettings(NamedTuple):
    output: str | None  # an absolute path, since the script may change its folder
    steps: int | None = None  # after which the script is stopped
    replay: bool = False
    quiet: bool = False

    @classmethod
    def inherited(cls) -> Self | None:
        return cls(*json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def environment(self) -> dict[str, str]:
        """Return the environment variables for the Python that this process is about to become."""
        paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
        ours = {_VARIABLE: json.dumps(self), f"{_VARIABLE}_PREFIX": sys.prefix, f"{_VARIABLE}_PID": str(os.getpid())}
        return {**os.environ, **ours, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
