"""What a run says while it works. Only rank 0 speaks."""

import sys
import threading
from typing import Any

from tqdm import tqdm

from loaderbench.errors import printable

_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 10  # between redraws of a bar


class _Bar(tqdm):  # type: ignore[type-arg]
    """A progress bar without tqdm's monitor thread and multiprocessing lock, both hazards beside forked workers."""

    monitor_interval = 0
    _lock = threading.RLock()


class Console:
    def __init__(self, speaks: bool = True) -> None:
        self.speaks = speaks

    def say(self, line: str) -> None:
        if self.speaks:
            _Bar.write(printable(line), sys.stdout)
            sys.stdout.flush()

    def remark(self, line: str) -> None:
        if self.speaks:
            _Bar.write(printable(line), sys.stderr)

    def bar(self, title: str, total: float | None = None, unit: str = "", shape: str | None = None) -> "tqdm[Any]":
        """A progress bar on stderr. In a log it is redrawn rarely."""
        return _Bar(
            desc=printable(title),
            total=total,
            unit=f" {unit}",
            bar_format=shape,
            disable=not self.speaks,
            leave=not sys.stderr.isatty(),
            mininterval=_TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_SECONDS,
            miniters=0,
            dynamic_ncols=True,
        )
