"""Workers with their buffers. A buffer is free, being filled, or lent to the caller as a batch."""

import math
import os
import pickle
import statistics
import time
from collections import deque
from collections.abc import Callable
from itertools import cycle
from typing import Any

import msgspec

from loaderbench.errors import WorkerError
from loaderbench.loading.transport.buffer import SMALL_BYTES, SharedBuffer, SharedFlag
from loaderbench.loading.transport.device import Destination, destination_for
from loaderbench.loading.transport.packing import Contents, Move
from loaderbench.loading.transport.serving import BEGIN, REST, PackedBatch, Server, WorkerOptions
from loaderbench.loading.transport.source import Arrival, Assignment, BatchSource, Gap
from loaderbench.loading.transport.worker import LocalWorker, WorkerProcess, wait_for_answer

# The batch in use, the one before it until its name is rebound, and two that a wrapper may fetch ahead.
# A caller who keeps more gets copies, so memory stays bounded and nothing held is ever overwritten.
_MOST_LENT = 4
# A free buffer that is so many times the median of so many recent batches was grown by a rare one, and is given back.
_OVERSIZE, _RECENT_BATCHES = 4, 32
# A batch that a store gathers takes less time to make than to pass on, so several share a buffer and a message.
_MOST_TOGETHER, _TOGETHER_BYTES = 16, 4 * 2**20
_FINISH_SECONDS = 5  # for a worker to finish the sample that it is in, as long as a DataLoader waits

_decode_answer = msgspec.msgpack.Decoder(list[PackedBatch]).decode
_Received = tuple[Arrival, Callable[[], object] | None]  # with what to call as the batch is handed out


def _unpacked(step: int, packed: PackedBatch, contents: Contents) -> Arrival:
    if not packed.is_error:
        return Arrival(step, contents.unpack(packed.description), packed.tally)
    error, trace = pickle.loads(packed.description)
    error.__cause__ = WorkerError(f"in a worker:\n{trace}") if trace else None
    return Arrival(step, None, packed.tally, error)


class _PoolWorker:
    """A worker of the pool, with its buffers and its requests."""

    def __init__(self, source: BatchSource, options: WorkerOptions, number: int, seed: int, cancelled: SharedFlag):
        self.prefetch = options.prefetch if options.workers else 1
        self.most_lent = math.ceil(_MOST_LENT / max(options.workers, 1))
        self.free = list(range(self.prefetch + self.most_lent))  # the last freed is used first, so spares stay empty
        self.buffers = [SharedBuffer() for _ in range(len(self.free) + 1)]  # the last one is for tasks
        self.filling: deque[tuple[int, list[int]]] = deque()  # each buffer, with the steps of its batches
        self.lent: list[int] = []
        self.waiting: deque[tuple[int, Any]] = deque()  # requests that have been drawn but not sent
        self.received: deque[_Received] = deque()
        self.together, self.has_ended = 1, False
        server = Server(source, options, self.buffers, cancelled)
        self.worker: Any = WorkerProcess(server, options, number, seed) if options.workers else LocalWorker(server)

    def send(self, buffer: int, request: Any) -> None:
        pickled = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        self.buffers[buffer].write_request(pickled)
        self.worker.send(buffer, len(pickled))

    def reclaim(self, recent_bytes: deque[int]) -> None:
        """Take back the buffers that the caller is done with."""
        for number in list(self.lent):
            if self.buffers[number].is_free():
                self.lent.remove(number)
                self.free.append(number)
        for number in self.free:
            buffer = self.buffers[number]
            if buffer.size > SMALL_BYTES and buffer.size > _OVERSIZE * statistics.median(recent_bytes):
                buffer.give_back()


class Pool:
    """Has a source make the batches of a pass, and hands them out. It serves one pass after another."""

    is_waiting = False  # for a worker, so that an interruption leaves the pool in order

    def __init__(self, source: BatchSource, options: WorkerOptions, base_seed: int) -> None:
        self._options, self._owner = options, os.getpid()
        self._recent_bytes: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._cancelled, self._destination = SharedFlag(), Destination()
        self._members: list[_PoolWorker] = []
        try:
            for number in range(max(options.workers, 1)):
                self._members.append(_PoolWorker(source, options, number, base_seed, self._cancelled))
            self._destination = destination_for(options.device, options.pin)  # only now, since CUDA survives no fork
        except BaseException:
            self.close()
            raise

    @property
    def is_usable(self) -> bool:
        """Whether the pool is open, and this process's own: a forked copy must leave its parent's workers alone."""
        return bool(self._members) and os.getpid() == self._owner

    @property
    def is_drained(self) -> bool:
        """Whether the pass is known to have no more batches."""
        return self._is_drawn and not (self._due or self._ahead)

    def begin(self, assignment: Assignment) -> None:
        self._requests, self._is_drawn = assignment.requests, False
        self._owners = None if assignment.owners is None else cycle(assignment.owners)
        self._due: deque[_PoolWorker] = deque()  # the owner of each request that has been drawn and not yet answered
        self._ahead: deque[_Received] = deque()
        for member, task in zip(self._members, assignment.tasks, strict=True):
            member.together, member.has_ended = 1, False
            member.send(BEGIN, task)
        for depth in range(self._options.prefetch if self._options.workers else 0):
            for member in self._members:
                self._order(member, depth + 1)

    def _draw(self, member: _PoolWorker) -> None:
        """Draw requests until the member has enough for a message. Those of other members wait for their owners."""
        while len(member.waiting) < member.together and not self._is_drawn:
            if (request := next(self._requests, None)) is None:
                self._is_drawn = True
                return
            owner = member
            while self._owners and (owner := self._members[next(self._owners)]).has_ended:
                pass
            owner.waiting.append(request)
            self._due.append(owner)

    def _order(self, member: _PoolWorker, depth: int) -> None:
        """Send a member requests until it has ``depth`` buffers to fill."""
        while len(member.filling) < depth:
            if not member.has_ended:
                self._draw(member)
            if not member.waiting:
                return
            requests = [member.waiting.popleft() for _ in range(min(member.together, len(member.waiting)))]
            buffer = member.free.pop()
            member.filling.append((buffer, [step for step, _ in requests]))
            member.send(buffer, [request for _, request in requests])

    def take(self) -> Arrival | None:
        """The next batch or error, or None at the end of the pass."""
        if not self.has_more():
            return None
        if self._destination.works_ahead and len(self._ahead) == 1 and self._is_next_ready():
            self._receive()
        arrival, hand_over = self._ahead.popleft()
        if hand_over:
            hand_over()
        return arrival

    def has_more(self) -> bool:
        """Whether the pass has another batch. This waits for that batch."""
        if not self.is_usable:
            closed = "This pass cannot go on: the loader was closed or interrupted. Start a new one."
            forked = "This iterator belongs to the process that started it. After a fork, start a new one."
            raise RuntimeError(closed if os.getpid() == self._owner else forked)
        while not self._ahead:
            if not (self._options.workers or self._due):
                self._order(self._members[0], 1)
            if not self._due:
                return False
            self._receive()
        return True

    def _is_next_ready(self) -> bool:
        return bool(self._due) and bool(self._due[0].received or self._due[0].worker.has_answer())

    def _first_to_answer(self) -> _PoolWorker:
        busy = list(dict.fromkeys(self._due))
        while True:
            for member in busy:
                if member.received or member.worker.has_answer():
                    return member
            wait_for_answer([member.worker for member in busy], self._options.timeout)

    def _receive(self) -> None:
        member = self._due[0] if self._owners or not self._options.workers else self._first_to_answer()
        if not member.received:
            self._unpack(member)
        self._due.remove(member)
        if (received := member.received.popleft())[0].batch is not Gap.END:
            self._ahead.append(received)

    def _unpack(self, member: _PoolWorker) -> None:
        """Wait for a member's next buffer, and unpack its batches."""
        self.is_waiting = True
        member.worker.wait(self._options.timeout)
        self.is_waiting = False
        offset, length = member.worker.receive()
        (number, steps), used, destination = member.filling.popleft(), offset + length, self._destination
        buffer = member.buffers[number]
        memory = buffer.content(used, destination.pins_for)
        packed = _decode_answer(memory[offset:].data)
        member.together = max(1, min(_MOST_TOGETHER, _TOGETHER_BYTES * len(packed) // used) * packed[-1].is_quick)
        self._recent_bytes.append(used)
        destination.settle()
        member.reclaim(self._recent_bytes)
        if destination.pins_for and len(member.lent) == member.most_lent:  # the other way is an unpinned copy
            destination.settle(wait=True)
            member.reclaim(self._recent_bytes)
        depth = member.prefetch if self._options.workers else 0
        if lends := len(member.lent) < member.most_lent:
            buffer.lend(memory)
            member.lent.append(number)
            self._order(member, depth)  # first, so that the worker is busy while the batch is unpacked

        def unpack(move: Move | None) -> list[Arrival]:
            contents = Contents(memory, not lends, move)
            return [_unpacked(step, each, contents) for step, each in zip(steps, packed, strict=True)]

        arrivals, hand_over = destination.receive(unpack)
        member.has_ended |= arrivals[-1].batch is Gap.END
        member.received.extend((arrival, hand_over) for arrival in arrivals)
        if not lends:
            member.free.append(number)
            self._order(member, depth)

    def cancel(self) -> None:
        """End a pass early and keep the workers, each of which finishes the sample that it is in."""
        self._cancelled.set(True)
        self._requests, self._is_drawn = iter(()), True
        for member in self._members:
            member.worker.send(REST)
        for member in self._members:
            for _ in range(len(member.filling) + 1):
                member.worker.wait(_FINISH_SECONDS)
                member.worker.receive()
            member.free += [number for number, _ in member.filling]
            for queue in (member.filling, member.waiting, member.received, self._due, self._ahead):
                queue.clear()
        self._cancelled.set(False)

    def close(self, waits: bool = True) -> None:
        """End the workers. If this ``waits``, each may first finish the sample that it is in."""
        if not self.is_usable:
            return
        members, self._members = self._members, []
        self._cancelled.set(True)
        self._destination.settle(wait=True)
        for member in members:
            member.worker.dismiss()
        deadline = time.monotonic() + (_FINISH_SECONDS if waits else 0)
        for member in members:
            member.worker.join(deadline)
            for buffer in member.buffers:
                buffer.close()
        self._cancelled.close()
