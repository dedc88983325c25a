"""Sharing out the lanes of a pass over our datasets among the workers."""

import math
from collections import defaultdict
from itertools import cycle
from typing import NamedTuple

import numpy as np

from loaderbench.columns import Array
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.seeds import EpochSeeds
from loaderbench.loading.transport.source import Assignment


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


class LaneTask(NamedTuple):
    """One worker's part of a pass. Each request then names the lane whose next batch is due."""

    batches: dict[int, Batches]  # by lane
    seeds: EpochSeeds
    spares: Array | None


def assign_lanes(
    batches: Batches, first_step: int, workers: int, seeds: EpochSeeds, spares: Array | None
) -> Assignment:
    owners, tasks = round_of(batches.turns, workers), [LaneTask({}, seeds, spares) for _ in range(workers)]
    places = defaultdict(list)
    for place, (owner, lane) in enumerate(zip(owners, cycle(batches.turns))):
        places[owner, lane].append(place)
    for (owner, lane), own in places.items():
        numbers = np.add.outer(np.arange(0, len(batches), len(owners)), own).ravel()
        if len(numbers := numbers[numbers < len(batches)]):
            tasks[owner].batches[lane] = batches if len(numbers) == len(batches) else batches.take(numbers)
    return Assignment(tasks, zip(range(first_step, first_step + len(batches)), cycle(batches.turns)), owners)
