"""The workers and their slots. A slot is free, being filled, or lent to the caller as a batch."""

import contextlib
import os
import pickle
import select
import threading
import time
from collections import deque
from typing import Any

import torch

from loaderbench.errors import WorkerError
from loaderbench.loading.direct.slot import Slot
from loaderbench.loading.direct.worker import Made, Maker, Plan, serve
from loaderbench.tally import Array, Delivery

# The batch in use, the one before it until its name is rebound, and two that a wrapper may fetch ahead.
# A caller who keeps more gets copies, so memory stays bounded and nothing held is ever overwritten.
_MOST_LENT = 4


class _Lane:
    """One worker's slots. This base class does the work itself, for a loader without workers."""

    pid: int | None = None

    def __init__(self, maker: Maker, prefetch: int, spare: int) -> None:
        self.maker, self.spare = maker, spare
        self.slots = [Slot() for _ in range(prefetch + spare)]
        self.free = list(range(len(self.slots)))  # the last freed is used first, so spare ones stay unallocated
        self.filling: deque[int] = deque()
        self.lent: list[int] = []
        self.unasked = 0
        self._requests: list[Plan | int] = []

    def send(self, request: Plan | int) -> None:
        self._requests.append(request)

    def receive(self, timeout: float) -> Any:
        request = self._requests.pop(0)
        return self.maker.follow(request) if isinstance(request, Plan) else self.maker.make(self.slots[request])

    def ask(self, depth: int) -> None:
        while self.unasked and len(self.filling) < depth:
            self.filling.append(self.free.pop())
            self.unasked -= 1
            self.send(self.filling[-1])

    def reclaim(self, needed: bool = False) -> None:
        """Where one is ``needed``, wait for the GPU: it is steps behind, and a copy would not be pinned."""
        for number in list(self.lent):
            if self.slots[number].is_free(wait=needed and len(self.lent) == self.spare):
                self.lent.remove(number)
                self.free.append(number)

    def close(self) -> None:
        self.maker.follow(Plan([], let_go=True))


class _WorkerLane(_Lane):
    def start(self, context: Any) -> None:
        self._line, theirs = context.Pipe()
        forked = context.get_start_method() == "fork"
        # The kernel ties a worker's life to the thread that started it, which is safe only for the main one.
        tied = threading.current_thread() is threading.main_thread()
        arguments = (self.maker, self.slots, theirs, self._line if forked else None, tied)
        with theirs:
            self._process = context.Process(target=serve, args=arguments, daemon=True)
            self._process.start()
        self.pid = self._process.pid
        self._poll = select.poll()
        self._poll.register(self._line, select.POLLIN)

    def _died(self) -> WorkerError:
        self._process.join(1)
        code = self._process.exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return WorkerError(
            f"A worker (pid {self.pid}) {how}. Look for an out-of-memory kill or a crash in a transform."
        )

    def send(self, request: Plan | int) -> None:
        try:
            self._line.send_bytes(pickle.dumps(request))
        except OSError:
            raise self._died() from None

    def receive(self, timeout: float) -> Any:
        began = time.monotonic()
        while not self._poll.poll(250):
            if not self._process.is_alive():
                raise self._died()
            if timeout and time.monotonic() - began > timeout:
                raise TimeoutError(
                    f"No batch for {timeout:g} s: a read or a transform is stuck. If not, raise timeout=."
                )
        try:
            answer = pickle.loads(self._line.recv_bytes())
        except (EOFError, OSError):
            raise self._died() from None
        if isinstance(answer, Exception):
            trace = getattr(answer, "worker_traceback", None)
            raise answer from (WorkerError(f"in a worker:\n{trace}") if trace else None)
        return answer

    def close(self) -> None:
        if self.pid is None:
            return
        if not self.filling:
            with contextlib.suppress(OSError):
                self._line.send_bytes(pickle.dumps(None))
            self._process.join(1)
        self._process.kill()
        self._process.join(1)
        self._line.close()
        if self._process.exitcode is not None:
            self._process.close()


class Ring:
    """Batch i comes from lane i % lanes, so the order never depends on timing."""

    def __init__(self, maker: Maker, workers: int, prefetch: int, context: Any, pin: bool, timeout: float = 0) -> None:
        self._prefetch, self._pin, self._timeout = prefetch if workers else 1, pin, timeout
        self._owner, self._depth, self._taken, self._total = os.getpid(), 0, 0, 0
        self._lanes: list[_Lane] = [] if workers else [_Lane(maker, 1, _MOST_LENT)]
        try:
            for _ in range(workers):
                self._lanes.append(lane := _WorkerLane(maker, prefetch, -(-_MOST_LENT // workers)))
                lane.start(context)
        except BaseException:
            self.close()
            raise

    def pids(self) -> list[int]:
        return [lane.pid for lane in self._lanes if lane.pid]

    def begin(self, batches: list[Array], seed: int, shuffle_buffer: bool) -> None:
        """Have each lane make its first batch, and no more until ``open_up``."""
        count = len(self._lanes)
        self._depth, self._taken, self._total = 0, 0, len(batches)
        for number, lane in enumerate(self._lanes):
            lane_seed = hash((seed, number)) % 2**32
            draws = (
                hash((lane_seed, torch.initial_seed())) % 2**32
            )  # they follow torch.manual_seed, as a DataLoader's do
            lane.send(Plan(batches[number::count], draws, lane_seed if shuffle_buffer else None))
            lane.unasked = len(batches[number::count])
            lane.ask(1)
        for lane in self._lanes:
            lane.receive(self._timeout)

    def open_up(self) -> None:
        self._depth = self._prefetch
        for lane in self._lanes:
            lane.ask(self._depth)

    def ask_no_more(self) -> None:
        self._depth, self._total = 0, self._taken + sum(len(lane.filling) for lane in self._lanes)

    def __iter__(self) -> "Ring":
        return self

    def __next__(self) -> Delivery:
        if self._taken == self._total:
            raise StopIteration
        lane = self._lanes[self._taken % len(self._lanes)]
        made: Made = lane.receive(self._timeout)
        self._taken += 1
        number = lane.filling.popleft()
        for other in self._lanes if self._pin else ():  # early, so that the GPU has time to get there
            other.reclaim()
        lane.reclaim(needed=True)
        lend = len(lane.lent) < lane.spare
        if lend:  # ask first, so that the worker is busy while the batch is unpacked
            lane.lent.append(number)
            lane.ask(self._depth)
        batch = lane.slots[number].open(made.message, made.used, lend, self._pin)
        if not lend:
            lane.free.append(number)
            lane.ask(self._depth)
        return Delivery(batch, made.tally)

    def drain(self, let_go: bool) -> None:
        """End an epoch early, keeping the workers."""
        for lane in self._lanes:
            while lane.filling:
                lane.receive(self._timeout)
                lane.free.append(lane.filling.popleft())
            lane.send(Plan([], let_go=let_go))
            lane.receive(self._timeout)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked copy, which owns nothing
            return
        lanes, self._lanes = self._lanes, []
        for lane in lanes:
            lane.close()
            for slot in lane.slots:
                slot.close()
