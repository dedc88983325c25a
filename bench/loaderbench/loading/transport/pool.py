"""The workers and their slots. A slot is free, being filled, or lent to the caller as a batch."""

import math
import os
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.seeds import SampleSeeds
from loaderbench.loading.stages.builder import BatchBuilder, FilledSlot, Task
from loaderbench.loading.transport.device import Landing
from loaderbench.loading.transport.slot import SMALL_BYTES, Slot
from loaderbench.loading.transport.worker import LocalWorker, WorkerOptions, WorkerProcess
from loaderbench.observer import Delivery

# The batch in use, the one before it until its name is rebound, and two that a wrapper may fetch ahead.
# A caller who keeps more gets copies, so memory stays bounded and nothing held is ever overwritten.
_MOST_LENT = 4
# A free slot that is so many times the median of so many recent batches was grown by a rare one, and is given back.
_OVERSIZE, _RECENT_BATCHES = 4, 32
# A batch that a store gathers takes less time to make than to pass on, so several share a slot and a message.
_MOST_TOGETHER, _TOGETHER_BYTES = 16, 4 * 2**20

_Received = tuple[Delivery, Callable[[], object] | None]  # with what to call as it is handed out


def round_of(turns: tuple[int, ...], workers: int) -> list[int]:
    """Which worker makes each batch of a round. The rounds repeat, so the order never depends on timing.

    The round's batches are lined up by lane and cut into equal parts, so each worker gets neighbouring lanes and
    shares at most two. Lanes that take the turns (0, 2, 1, 3) give two workers the round [0, 1, 0, 1].
    """
    length = math.lcm(len(turns), workers)
    by_lane = sorted(range(length), key=lambda number: turns[number % len(turns)])
    owners = [0] * length
    for place, number in enumerate(by_lane):
        owners[number] = place * workers // length
    return owners


def _together_after(filled: FilledSlot) -> int:
    if not filled.batches[-1].is_quick:
        return 1
    return max(1, min(_MOST_TOGETHER, _TOGETHER_BYTES * len(filled.batches) // filled.used))


class _Station:
    """A worker with its slots."""

    def __init__(self, builder: BatchBuilder, prefetch: int, options: WorkerOptions, number: int) -> None:
        self.prefetch, self.most_lent = prefetch, math.ceil(_MOST_LENT / max(options.workers, 1))
        self.slots = [Slot() for _ in range(prefetch + self.most_lent)]
        self.free = list(range(len(self.slots)))  # the last freed is used first, so spare ones stay unallocated
        self.filling: deque[int] = deque()
        self.lent: list[int] = []
        self.together = 1  # batches in the next request
        self.unpacked: deque[_Received] = deque()
        self.worker: WorkerProcess | LocalWorker
        if options.workers:
            self.worker = WorkerProcess(builder, self.slots, options, number)
        else:
            self.worker = LocalWorker(builder, self.slots)

    def begin(self, batches: Batches, places: list[int], round_length: int, task: Task) -> None:
        """``places`` are those in each round at which this worker makes the batch."""
        by_lane, own = defaultdict(list), {}
        for place in places:
            by_lane[batches.turns[place % len(batches.turns)]].append(place)
        for lane, lane_places in by_lane.items():
            numbers = np.add.outer(np.arange(0, len(batches), round_length), lane_places).ravel()
            if len(numbers := numbers[numbers < len(batches)]):
                own[lane] = batches if len(numbers) == len(batches) else batches.take(numbers)
        self.worker.send(task._replace(batches=own))
        self.together = 1
        self.numbers = (start + place for start in count(0, round_length) for place in places)
        self.next_number = next(self.numbers)

    def reclaim(self, recent_bytes: deque[int]) -> None:
        """Take back the slots that the caller is done with."""
        for slot in list(self.lent):
            if self.slots[slot].is_free():
                self.lent.remove(slot)
                self.free.append(slot)
        for slot in self.free:
            if (size := self.slots[slot].size) > SMALL_BYTES and size > _OVERSIZE * statistics.median(recent_bytes):
                self.slots[slot].give_back()


class Ring:
    device: torch.device | None = None  # that its landing was made for

    def __init__(
        self, builder: BatchBuilder, options: WorkerOptions, prefetch: int, landing: Landing, timeout: float
    ) -> None:
        self._landing, self._timeout, self._owner = landing, timeout, os.getpid()
        self._recent_bytes: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._stations: list[_Station] = []
        try:
            for number in range(max(options.workers, 1)):
                self._stations.append(_Station(builder, prefetch if options.workers else 1, options, number))
        except BaseException:
            self.close()
            raise

    def suits(self, device: torch.device | None) -> bool:
        """A forked process must leave its parent's workers and buffers alone."""
        return os.getpid() == self._owner and device == self.device

    @property
    def is_done(self) -> bool:
        """Whether the epoch's last batch has been handed out."""
        return self._handed_out == self._end

    def pids(self) -> list[int]:
        return [station.worker.pid for station in self._stations if station.worker.pid]

    def begin(self, batches: Batches, seeds: SampleSeeds, spares: Array | None) -> None:
        """Give each worker its part of an epoch. No batch is made until ``allow``."""
        self._turns, self._round = batches.turns, round_of(batches.turns, len(self._stations))
        self._taken, self._ordered, self._allowed, self._end = 0, 0, 0, len(batches)
        self._handed_out, self._last_round = 0, (len(batches) - 1) // len(self._round) * len(self._round)
        for number, station in enumerate(self._stations):
            places = [place for place, owner in enumerate(self._round) if owner == number]
            station.begin(batches, places, len(self._round), Task({}, seeds, spares))

    def allow(self, batches: int | None = None) -> None:
        """Let the workers make so many batches from the start of the epoch, or all."""
        self._allowed = self._end if batches is None else min(batches, self._end)
        for station in self._stations:
            self._order(station)

    def end_early(self) -> None:
        """End the epoch with the last batch that is under way."""
        self._end = self._ordered
        self.allow()

    def _order(self, station: _Station) -> None:
        while station.next_number < self._allowed and len(station.filling) < station.prefetch:
            lanes: list[int] = []
            while station.next_number < self._allowed and len(lanes) < station.together:
                lanes.append(self._turns[station.next_number % len(self._turns)])
                self._ordered = max(self._ordered, station.next_number + 1)
                number, station.next_number = station.next_number, next(station.numbers)
                # The benchmark may leave the last round untimed, so it must not be made together with earlier ones.
                if number < self._last_round <= station.next_number:
                    break
            station.filling.append(station.free.pop())
            station.worker.send((lanes, station.filling[-1]))

    def __iter__(self) -> Iterator[Delivery]:
        for station in self._stations:  # each has confirmed its task, and gone straight on to its first batch
            station.worker.receive(self._timeout)
        is_last = False
        ahead: deque[_Received | Exception] = deque()
        while not is_last and not self.is_done:
            if not ahead:
                ahead.append(self._receive())
            if self._landing.works_ahead and self._next_is_ready():
                try:
                    ahead.append(self._receive())
                except Exception as error:  # it is raised in its turn
                    ahead.append(error)
            is_last = self._handed_out + 1 == self._end  # after which the ring may serve another pass
            yield self._hand_out(ahead.popleft())

    def _next_station(self) -> _Station:
        if not self._stations:
            raise RuntimeError("The loader was closed during this epoch.")
        if os.getpid() != self._owner:
            raise RuntimeError("This iterator belongs to the process that started it. After a fork, start a new one.")
        return self._stations[self._round[self._taken % len(self._round)]]

    def _next_is_ready(self) -> bool:
        if self._taken == self._end:
            return False
        station = self._next_station()
        return bool(station.unpacked) or station.worker.has_answer()

    def _hand_out(self, received: _Received | Exception) -> Delivery:
        if isinstance(received, Exception):
            raise received
        delivery, hand_over = received
        if hand_over:
            hand_over()
        self._handed_out += 1
        return delivery

    def _receive(self) -> _Received:
        station = self._next_station()
        if not station.unpacked:
            self._unpack(station)
        self._taken += 1
        return station.unpacked.popleft()

    def _unpack(self, station: _Station) -> None:
        """Wait for its next slot."""
        filled: FilledSlot = station.worker.receive(self._timeout)
        station.together = _together_after(filled)
        self._recent_bytes.append(filled.used)
        slot = station.filling.popleft()
        self._landing.settle()
        station.reclaim(self._recent_bytes)
        if self._landing.pins_slots and len(station.lent) == station.most_lent:  # the other way is an unpinned copy
            self._landing.settle(wait=True)
            station.reclaim(self._recent_bytes)
        lend = len(station.lent) < station.most_lent
        if lend:  # order first, so that the worker is busy while the batch is unpacked
            station.lent.append(slot)
            self._order(station)
        descriptions = [made.description for made in filled.batches]
        unpack = partial(station.slots[slot].open, descriptions, filled.used, lend, self._landing.pins_slots)
        batches, hand_over = self._landing.receive(unpack)
        if not lend:
            station.free.append(slot)
            self._order(station)
        for batch, made in zip(batches, filled.batches, strict=True):
            station.unpacked.append((Delivery(batch, made.tally), hand_over))

    def rest(self, release: bool) -> None:
        """After an epoch, stop reading ahead. With ``release``, also unmap the files and forget cached shards."""
        for station in self._stations:
            station.worker.send(Task({}, release=release))
            station.worker.receive(self._timeout)

    def close(self) -> None:
        if not self._stations or os.getpid() != self._owner:  # closed at exit already, or a forked copy
            return
        stations, self._stations = self._stations, []
        self._landing.settle(wait=True)
        for station in stations:
            station.worker.close()
            for slot in station.slots:
                slot.close()
