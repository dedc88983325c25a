"""A sampling profiler for the main thread of the process that it is in.

py-spy needs the right to trace, and pyinstrument slows every call. A thread alone would not do either: it gets the
GIL only when the main thread lets go, so it would blame Python code's time on the next tensor operation. So:

- Time on the CPU is sampled by a signal from a timer on the thread's own CPU clock. That clock stands still while
  the thread is in a blocking call, so none is interrupted.
- Blocked time is sampled by a thread, which counts what it sees only if that clock then stands still.

Both sample at random moments. At a fixed period they would keep step with batches of a like length, and always find
the same line.
"""

from __future__ import annotations

import ctypes
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from ctypes import c_int, c_long, c_void_p
from types import CodeType, FrameType

from .frames import place_of
from .safety import safe
from .work import Work

_SIGNAL = signal.SIGURG  # which is ignored by default, so one that comes late does no harm
_SIGEV_THREAD_ID = 4
_CLOCK_MONOTONIC_COARSE = 6
_CPU_PERIOD, _TICK = 0.01, time.clock_getres(_CLOCK_MONOTONIC_COARSE)
_BLOCKED_PERIOD, _STILL_SECONDS = 0.04, 0.0002

_libc = ctypes.CDLL(None, use_errno=True)
_librt = _libc if hasattr(_libc, "timer_create") else ctypes.CDLL("librt.so.1", use_errno=True)  # before glibc 2.34


class ThreadTimer:
    """A timer on the CPU clock of the thread that made it, which it signals."""

    def __init__(self, number: int) -> None:
        event = (c_int * 16)(0, 0, number, _SIGEV_THREAD_ID, threading.get_native_id())  # a struct sigevent
        self._id = c_void_p()
        if _librt.timer_create(time.CLOCK_THREAD_CPUTIME_ID, event, ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "timer_create failed")
        # Each is a struct itimerspec: the seconds and nanoseconds of the period, and of the time that is left.
        self._running, self._stopped = (c_long * 4)(0, round(_CPU_PERIOD * 1e9)), (c_long * 4)()

    def start(self, seconds: float) -> None:
        """Signal after ``seconds``, or at the next tick if they have passed. It repeats, in case a signal is lost."""
        self._running[2], self._running[3] = divmod(max(1, round(seconds * 1e9)), 10**9)
        _librt.timer_settime(self._id, 0, self._running, None)

    def stop(self) -> None:
        _librt.timer_settime(self._id, 0, self._stopped, None)


class Profiler:
    """Samples the main thread, in which it must be made, for as long as ``follow`` has named a stage.

    ``boundary`` is the function in which every stage begins. Frames outside it are not looked at. The profiler's
    thread also calls ``tick`` at each look.
    """

    def __init__(self, boundary: CodeType, tick: Callable[[], object] = lambda: None) -> None:
        self._boundary, self._tick = boundary, tick
        self._target: tuple[Work, str] | None = None
        self._timer: ThreadTimer | None = None
        self._random = random.Random()  # not the script's generator
        # The CPU time in stages is cut into periods, and each has one sample due at a random moment.
        self._periods, self._due = 0, _CPU_PERIOD * self._random.random()
        self._paused_at = 0.0  # the CPU time in stages, up to the last pause
        self._outside = 0.0  # the CPU time outside stages, up to the end of the last pause
        handler = signal.getsignal(_SIGNAL)  # a forked worker has its parent's; one of the script's is left alone
        if handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), Profiler):
            signal.signal(_SIGNAL, self._on_timer)
            signal.siginterrupt(_SIGNAL, False)
            self._timer = ThreadTimer(_SIGNAL)
        clock = time.pthread_getcpuclockid(threading.get_ident())
        watcher = (threading.get_ident(), clock)
        threading.Thread(target=self._look_for_blocks, args=watcher, name="loaderbench profiler", daemon=True).start()

    def follow(self, target: tuple[Work, str] | None, cpu_clock: float) -> None:
        if was_paused := self._target is None:
            self._outside = cpu_clock - self._paused_at
        self._target = target  # the handler may run between any two lines, and does nothing without a target
        if self._timer and was_paused and target:
            self._timer.start(self._due - self._paused_at)
        elif self._timer and not was_paused and not target:
            self._timer.stop()
            self._paused_at = cpu_clock - self._outside

    @safe
    def _on_timer(self, number: int, frame: FrameType | None) -> None:
        """Take the sample that is due, and any more that fell in a long call into C, which gets only one signal.

        Signals come at the kernel's ticks, on average half a tick late. The further samples are held back as long,
        or such a call would get the end of the line before it and also keep its own.
        """
        if self._timer and (target := self._target):
            until, count = time.thread_time() - self._outside, 0
            while self._due <= until - (_TICK / 2 if count else 0):
                self._periods, count = self._periods + 1, count + 1
                self._due = _CPU_PERIOD * (self._periods + self._random.random())
            if count and (place := place_of(frame, self._boundary)):
                target[0].sample(target[1], place, _CPU_PERIOD * count, 0)
            self._timer.start(self._due - (time.thread_time() - self._outside))

    @safe
    def _look_for_blocks(self, thread: int, clock: int) -> None:
        while True:
            time.sleep(_BLOCKED_PERIOD * self._random.uniform(0.5, 1.5))
            self._tick()
            if (target := self._target) and (place := place_of(sys._current_frames().get(thread), self._boundary)):
                before = time.clock_gettime(clock)
                time.sleep(_STILL_SECONDS)
                if time.clock_gettime(clock) - before < _STILL_SECONDS / 2:
                    target[0].sample(target[1], place, 0, _BLOCKED_PERIOD)
