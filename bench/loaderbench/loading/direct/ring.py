"""The workers and their slots. A slot is free, being filled, or lent to the caller as a batch."""

import math
import os
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from loaderbench.loading.direct.builder import BatchBuilder, FilledSlot, Task
from loaderbench.loading.direct.slot import Slot
from loaderbench.loading.direct.worker import LocalWorker, WorkerProcess
from loaderbench.loading.plan import Batches
from loaderbench.loading.seeds import SampleSeeds
from loaderbench.tally import Delivery

# The batch in use, the one before it until its name is rebound, and two that a wrapper may fetch ahead.
# A caller who keeps more gets copies, so memory stays bounded and nothing held is ever overwritten.
_MOST_LENT = 4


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


class _Station:
    """A worker with its slots."""

    def __init__(self, builder: BatchBuilder, prefetch: int, most_lent: int, context: Any | None) -> None:
        self.prefetch, self.most_lent = prefetch, most_lent
        self.slots = [Slot() for _ in range(prefetch + most_lent)]
        self.free = list(range(len(self.slots)))  # the last freed is used first, so spare ones stay unallocated
        self.filling: deque[int] = deque()
        self.lent: list[int] = []
        self.worker = WorkerProcess(builder, self.slots, context) if context else LocalWorker(builder, self.slots)

    def begin(self, batches: Batches, places: list[int], round_length: int, seeds: SampleSeeds) -> None:
        """``places`` are those in each round at which this worker makes the batch."""
        by_lane, own = defaultdict(list), {}
        for place in places:
            by_lane[batches.turns[place % len(batches.turns)]].append(place)
        for lane, lane_places in by_lane.items():
            numbers = np.add.outer(np.arange(0, len(batches), round_length), lane_places).ravel()
            if len(numbers := numbers[numbers < len(batches)]):
                own[lane] = batches if len(numbers) == len(batches) else batches.take(numbers)
        self.worker.send(Task(own, seeds))
        self.numbers = (start + place for start in count(0, round_length) for place in places)
        self.next_number = next(self.numbers)

    def reclaim(self, needed: bool) -> None:
        """Take back the slots that the caller is done with.

        If one is ``needed`` and all are out, wait for a GPU that still reads one: the other way is an unpinned copy.
        """
        for slot in list(self.lent):
            if self.slots[slot].is_free(wait=needed and len(self.lent) == self.most_lent):
                self.lent.remove(slot)
                self.free.append(slot)


class Ring:
    def __init__(
        self, builder: BatchBuilder, workers: int, prefetch: int, context: Any, pin: bool, timeout: float
    ) -> None:
        self._pin, self._timeout, self._owner = pin, timeout, os.getpid()
        self._stations = [] if workers else [_Station(builder, 1, _MOST_LENT, None)]
        try:
            for _ in range(workers):
                self._stations.append(_Station(builder, prefetch, math.ceil(_MOST_LENT / workers), context))
        except BaseException:
            self.close()
            raise

    def pids(self) -> list[int]:
        return [station.worker.pid for station in self._stations if station.worker.pid]

    def begin(self, batches: Batches, seeds: SampleSeeds) -> None:
        """Give each worker its part of an epoch. No batch is made until ``allow``."""
        self._turns, self._round = batches.turns, round_of(batches.turns, len(self._stations))
        self._taken, self._ordered, self._allowed, self._end = 0, 0, 0, len(batches)
        for number, station in enumerate(self._stations):
            places = [place for place, owner in enumerate(self._round) if owner == number]
            station.begin(batches, places, len(self._round), seeds)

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
            station.filling.append(station.free.pop())
            lane = self._turns[station.next_number % len(self._turns)]
            station.worker.send((lane, station.filling[-1]))
            self._ordered = max(self._ordered, station.next_number + 1)
            station.next_number = next(station.numbers)

    def __iter__(self) -> Iterator[Delivery]:
        for station in self._stations:  # each has confirmed its task, and gone straight on to its first batch
            station.worker.receive(self._timeout)
        while self._taken < self._end:
            yield self._receive()

    def _receive(self) -> Delivery:
        if not self._stations:
            raise RuntimeError("The loader was closed during this epoch.")
        station = self._stations[self._round[self._taken % len(self._round)]]
        filled: FilledSlot = station.worker.receive(self._timeout)
        self._taken += 1
        slot = station.filling.popleft()
        # A pinned slot is free only once the GPU has read it. Looking at all of them now gives it time to get there.
        for each in self._stations if self._pin else [station]:
            each.reclaim(needed=each is station)
        lend = len(station.lent) < station.most_lent
        if lend:  # order first, so that the worker is busy while the batch is unpacked
            station.lent.append(slot)
            self._order(station)
        batch = station.slots[slot].open(filled.description, filled.used, lend, self._pin)
        if not lend:
            station.free.append(slot)
            self._order(station)
        return Delivery(batch, filled.tally)

    def rest(self, release: bool) -> None:
        """After an epoch, stop reading ahead. With ``release``, also unmap the files and forget cached shards."""
        for station in self._stations:
            station.worker.send(Task({}, release=release))
            station.worker.receive(self._timeout)

    def close(self) -> None:
        if not self._stations or os.getpid() != self._owner:  # closed at exit already, or a forked copy
            return
        stations, self._stations = self._stations, []
        for station in stations:
            station.worker.close()
            for slot in station.slots:
                slot.close()
