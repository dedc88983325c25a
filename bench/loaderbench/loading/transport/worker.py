"""A worker as the training process sees it: a process, or the stand-in for a loader with a device but no workers."""

import contextlib
import multiprocessing
import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from loaderbench.errors import WorkerError
from loaderbench.loading.transport.serving import BEGIN, EXIT, MESSAGE, Identity, Server, WorkerOptions, serve
from loaderbench.system.workers import worker_context

_CHECK_MILLISECONDS = 250  # between looks at whether a silent worker is still alive
_EXIT_SECONDS = 1


class WorkerTimeout(TimeoutError, RuntimeError):
    """No batch came within ``timeout``. A DataLoader raises RuntimeError for this."""


def _disown() -> None:
    """After a plain ``os.fork``, multiprocessing would end the parent's workers as the child exits."""
    multiprocessing.process._children.difference_update(_processes)  # type: ignore[attr-defined]


_processes: "weakref.WeakSet[Any]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown)


class LocalWorker:
    """Answers each request in this process, when the answer is asked for."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._orders: deque[tuple[int, int]] = deque()

    def send(self, order: int, length: int = 0) -> None:
        if order == BEGIN:
            self._server.answer(order, length)
        else:
            self._orders.append((order, length))

    def wait(self, timeout: float) -> None:
        return None

    def receive(self) -> Any:
        return self._server.answer(*self._orders.popleft())

    def has_answer(self) -> bool:
        return False

    def dismiss(self) -> None:
        self._server.source.rest(release=True)

    def join(self, deadline: float) -> None:
        return None


class WorkerProcess:
    """A worker in a process of its own, and the socket on which it gets orders."""

    def __init__(self, server: Server, options: WorkerOptions, number: int, base_seed: int) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)  # whatever the program's default timeout is
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)
        method = options.start_method
        # The kernel ties a worker's life to the thread that started it, which is right only for our main one.
        is_tied = threading.current_thread() is threading.main_thread() and method != "forkserver"
        identity = Identity(number, options.workers, options.init, base_seed, None if is_tied else os.getpid())
        with theirs:
            arguments = (server, theirs, self.socket if method == "fork" else None, identity)
            self._process = worker_context(method).Process(target=serve, args=arguments, daemon=True)
            self._process.start()
        _processes.add(self._process)

    def _died(self) -> WorkerError:
        self._process.join(_EXIT_SECONDS)
        code = self._process.exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return WorkerError(
            f"A worker (pid {self._process.pid}) {how}. Look for an out-of-memory kill or a crash in the dataset."
        )

    def check_alive(self) -> None:
        if not self._process.is_alive():
            raise self._died()

    def send(self, order: int, length: int = 0) -> None:
        try:
            self.socket.sendall(MESSAGE.pack(order, length))
        except OSError:
            raise self._died() from None

    def has_answer(self) -> bool:
        return bool(self._poll.poll(0))

    def wait(self, timeout: float) -> None:
        if not self._poll.poll(0 if timeout else _CHECK_MILLISECONDS):
            wait_for_answer([self], timeout)

    def receive(self) -> Any:
        try:
            message = self.socket.recv(MESSAGE.size, socket.MSG_WAITALL)
        except OSError:
            message = b""
        if len(message) < MESSAGE.size:
            raise self._died()
        return MESSAGE.unpack(message)

    def dismiss(self) -> None:
        """Have the worker exit once it has answered its requests."""
        with contextlib.suppress(OSError):
            self.socket.sendall(MESSAGE.pack(EXIT, 0))

    def join(self, deadline: float) -> None:
        """Wait for a dismissed worker, and kill it if it is still there at the deadline."""
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self.socket.close()
        if self._process.exitcode is not None:
            self._process.close()


def wait_for_answer(workers: Sequence[WorkerProcess], timeout: float) -> None:
    """Wait until any of the workers has an answer. A ``timeout`` of 0 waits on."""
    poll, began = select.poll(), time.monotonic()
    for worker in workers:
        poll.register(worker.socket, select.POLLIN)
    while not poll.poll(min(_CHECK_MILLISECONDS, 1000 * timeout or _CHECK_MILLISECONDS)):
        for worker in workers:
            worker.check_alive()
        if timeout and time.monotonic() - began > timeout:
            raise WorkerTimeout(
                f"The loader timed out after {timeout:g} s: a read or the dataset is stuck. If not, raise timeout=."
            )
