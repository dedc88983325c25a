"""A worker process, and its stand-in for a loader without workers.

It answers each request in turn: a Task with None, a BatchRequest with a FilledSlot."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from loaderbench.errors import DataError, WorkerError, describe
from loaderbench.loading.order.seeds import seed_all
from loaderbench.loading.stages.builder import BatchBuilder, BatchRequest, FilledSlot, Task
from loaderbench.loading.transport.channel import Line
from loaderbench.loading.transport.slot import Slot
from loaderbench.system import libc, workers

_CHECK_MILLISECONDS = 250  # between looks at whether a silent worker is still alive
_EXIT_SECONDS = 1
# A worker may be idle until the training process has read its answer, and pickle is slow to look up classes.
_decode_answer = msgspec.msgpack.Decoder(FilledSlot | None).decode


def _answer(builder: BatchBuilder, slots: list[Slot], request: Task | BatchRequest) -> FilledSlot | None:
    if isinstance(request, Task):
        builder.begin(request)
        return None
    lanes, slot = request
    return builder.fill(lanes, slots[slot])


def _sendable(error: Exception) -> Exception:
    if not isinstance(error, DataError):
        error.worker_traceback = "".join(traceback.format_exception(error))  # type: ignore[attr-defined]
    try:
        sent: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(describe(error))
    return sent


class WorkerOptions(NamedTuple):
    workers: int
    context: Any
    init: Callable[[int], object] | None
    seed: int  # of the first worker


class _Start(NamedTuple):
    """What a worker process is told about itself."""

    number: int
    workers: int
    init: Callable[[int], object] | None
    seed: int
    owner: int | None  # the training process, if the kernel cannot end the worker with that


def _introduce(start: _Start, dataset: Any) -> None:
    """What a DataLoader's worker does before its first sample."""
    seed_all(np.random.SeedSequence(start.seed))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=start.number, num_workers=start.workers, seed=start.seed, dataset=dataset
    )
    if start.init:
        start.init(start.number)


def _serve(
    builder: BatchBuilder, slots: list[Slot], end: socket.socket, other_end: socket.socket | None, start: _Start
) -> None:
    """A worker process's life, until it is sent None."""
    gc.freeze()  # a collection over the inherited objects would stall a batch, and copy their pages
    if other_end:
        other_end.close()  # a forked copy would keep the line open after the training process has gone
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the training process's to handle
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)
    workers.set_up_worker(die_with_parent=start.owner is None)
    if start.owner:
        workers.end_with(start.owner)
    workers.is_direct_worker, is_introduced, line = True, False, Line(end)
    libc.keep_freed_memory()
    with contextlib.suppress(EOFError, OSError):
        while (request := pickle.loads(line.receive())) is not None:
            try:
                if not is_introduced:  # here, so that an error in worker_init_fn is the answer to the first task
                    is_introduced = True
                    _introduce(start, builder.dataset)
                answer: bytes | Exception = msgspec.msgpack.encode(_answer(builder, slots, request))
            except Exception as error:
                answer = _sendable(error)
            line.send(pickle.dumps(answer))


def _disown() -> None:
    """After a plain ``os.fork``, multiprocessing would end the parent's workers as the child exits."""
    multiprocessing.process._children.difference_update(_processes)  # type: ignore[attr-defined]


_processes: "weakref.WeakSet[Any]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown)


class LocalWorker:
    """For a loader without workers: it does each request in this process, when the answer is asked for."""

    pid = None

    def __init__(self, builder: BatchBuilder, slots: list[Slot]) -> None:
        self._builder, self._slots = builder, slots
        self._requests: deque[Task | BatchRequest] = deque()

    def send(self, request: Task | BatchRequest) -> None:
        self._requests.append(request)

    def receive(self, timeout: float) -> Any:
        return _answer(self._builder, self._slots, self._requests.popleft())

    def has_answer(self) -> bool:
        return False

    def close(self) -> None:
        self._builder.begin(Task({}, release=True))


class WorkerProcess:
    def __init__(self, builder: BatchBuilder, slots: list[Slot], options: WorkerOptions, number: int) -> None:
        ours, theirs = socket.socketpair()
        self._line = Line(ours)
        method = options.context.get_start_method()
        # The kernel ties a worker's life to the thread that started it, which is right only for our main one.
        is_tied = threading.current_thread() is threading.main_thread() and method != "forkserver"
        start = _Start(number, options.workers, options.init, options.seed + number, None if is_tied else os.getpid())
        with theirs:
            arguments = (builder, slots, theirs, ours if method == "fork" else None, start)
            self._process = options.context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
        _processes.add(self._process)
        self.pid: int = self._process.pid
        self._unanswered = 0

    def _died(self) -> WorkerError:
        self._process.join(_EXIT_SECONDS)
        code = self._process.exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return WorkerError(
            f"A worker (pid {self.pid}) {how}. Look for an out-of-memory kill or a crash in a transform."
        )

    def send(self, request: Task | BatchRequest) -> None:
        self._unanswered += 1
        try:
            self._line.send(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
        except OSError:
            raise self._died() from None

    def has_answer(self) -> bool:
        return self._line.has_message()

    def receive(self, timeout: float) -> Any:
        began = time.monotonic()
        while not self._line.has_message(_CHECK_MILLISECONDS):
            if not self._process.is_alive():
                raise self._died()
            if timeout and time.monotonic() - began > timeout:
                raise TimeoutError(
                    f"No batch for {timeout:g} s: a read or a transform is stuck. If not, raise timeout=."
                )
        try:
            answer = pickle.loads(self._line.receive())
        except (EOFError, OSError):
            raise self._died() from None
        self._unanswered -= 1
        if isinstance(answer, Exception):
            trace = getattr(answer, "worker_traceback", None)
            raise answer from (WorkerError(f"in a worker:\n{trace}") if trace else None)
        return _decode_answer(answer)

    def close(self) -> None:
        if not self._unanswered:  # an idle worker may end in an orderly way
            with contextlib.suppress(OSError):
                self._line.send(pickle.dumps(None))
            self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self._line.close()
        if self._process.exitcode is not None:
            self._process.close()
