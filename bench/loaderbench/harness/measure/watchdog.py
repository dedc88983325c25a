"""The watchdog, which ends waits that would never end, and tells the other ranks that this one is alive."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

import psutil

from loaderbench.errors import printable

_SIGNAL = signal.SIGRTMAX - 1  # not SIGUSR1 or SIGUSR2, by which schedulers tell a training program to save itself
_PERIOD = 0.25
_GRACE = 10.0  # for the main thread to answer the signal


class Stalled(BaseException):
    """A rank made no progress within the timeout. This is no Exception, so that no library can swallow it."""


def abandon(message: str, status: int) -> NoReturn:
    """Leave at once, where an orderly exit would wait for something that is stuck or gone."""
    with contextlib.suppress(OSError):
        os.write(2, f"\nloaderbench: {printable(message)}\n".encode() if message else b"")
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.terminate()
    os._exit(status)


class Watchdog:
    """A thread that raises Stalled in the main thread when ``watching`` sees no ``beat`` for too long.

    If the main thread does not answer, it ends the process in the name of ``who``, unless that is None.
    """

    def __init__(self, timeout: float, who: str | None, pulse: Callable[[], object]) -> None:
        self.timeout = timeout
        self._who, self._pulse = who, pulse
        self._doing: str | None = None
        self._allowed, self._last = timeout, time.monotonic()
        self._stop = threading.Event()
        self._can_signal = threading.current_thread() is threading.main_thread()
        self._previous = signal.signal(_SIGNAL, self._interrupt) if self._can_signal else None
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._thread.start()

    def beat(self, *_: object) -> None:
        self._last = time.monotonic()

    @contextlib.contextmanager
    def watching(self, doing: str | None, extra: float = 0.0) -> Iterator[None]:
        """Watch the work that ``doing`` describes. ``doing`` is None for a wait that has a limit of its own."""
        outer = self._doing, self._allowed
        self.beat()
        self._doing, self._allowed = doing, self.timeout + extra
        try:
            yield
        finally:
            self.beat()
            self._doing, self._allowed = outer

    def close(self) -> None:
        self._stop.set()
        self._thread.join(2)
        if self._can_signal:
            signal.signal(_SIGNAL, self._previous)

    def _overdue(self) -> float:
        return time.monotonic() - self._last - self._allowed - _PERIOD if self._doing else -1

    def _message(self) -> str:
        return (
            f"No progress for {self.timeout:g} s while {self._doing}: a read, a transform or a worker is stuck. "
            "If it is only slow, raise --timeout."
        )

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._overdue() > 0:
            self.beat()
            raise Stalled(self._message())

    def _run(self) -> None:
        while not self._stop.wait(_PERIOD):
            self._pulse()
            if self._overdue() > _GRACE and self._who:
                abandon(f"{self._who}: {self._message()}", 1)
            elif self._overdue() > 0 and self._can_signal:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
