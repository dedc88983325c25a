"""Which loader settings to probe, until a few finalists are left or the time for searching is up.

It measures nothing and reads no clock: its caller does both.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

NEAR_BEST = 0.95
_LUCK = 0.2  # by how much one short probe may understate a setting; more probes narrow it
_FIRST_PROBES, _MOST_PROBES = 2, 4  # of one setting: before the gaps are halved, and in the end
_CLOSE_RIVALS = 3  # the cheapest of the close settings, which are probed again beside the leader
_FINEST_STEP = 1 / 8  # of the workers: counts that are closer than this cannot be told apart
_PREFETCH_FACTORS = (1, 2, 4)
_FLAT_STEPS = 2  # doublings in a row that do not help, since one may be bad luck
_FORK_SECONDS = 0.03  # to fork a process with torch in it, and to end it
SEARCH_SHARE = 0.6  # of the budget; the rest confirms
LEAST_ROUNDS = 3  # to confirm with: a warm-up, and the two epochs that an interval needs


class Goal(NamedTuple):
    budget: float
    utilization: float
    max_workers: int
    needs_workers: bool = False  # without a step, none could win although training would then wait for every batch


class WorkerSetting(NamedTuple):
    """The loader options that ``tune`` chooses. Settings sort from cheap to dear."""

    workers: int
    prefetch: int
    pinned: bool

    @property
    def in_flight(self) -> int:
        return max(self.workers * (self.prefetch + 1), 1)


class Score(NamedTuple):
    """What all probes of a setting have shown. A setting that failed has a rate of 0."""

    rate: float
    probes: int
    utilization: float = 0.0
    steady: bool = True  # False where there are too few samples for so many workers
    batch_seconds: float = 0.0  # from one batch to the next
    workers_wanted: int = 1  # of a probe without workers: as many as what a sample cost there calls for


def _good_enough(scores: dict[WorkerSetting, Score], utilization: float, luck: float = 0) -> list[WorkerSetting]:
    """The settings that feed the step, or else those near the best rate, cheapest first.

    With ``luck``, also those that more probes may yet bring near the best.
    """
    measured = {setting: score for setting, score in sorted(scores.items()) if score.rate}
    if feeding := [setting for setting, score in measured.items() if score.utilization >= utilization]:
        return feeding
    best = max((score.rate for score in measured.values()), default=0)
    return [each for each, score in measured.items() if score.rate * (1 + luck / score.probes**0.5) >= NEAR_BEST * best]


class Search:
    def __init__(
        self,
        goal: Goal,
        probe_seconds: float,
        probe: Callable[[WorkerSetting], Score],
        seconds_left: Callable[[], float],
    ) -> None:
        """Set a search up. ``probe`` times a setting once more, for ``probe_seconds`` after its workers start."""
        self.goal, self.probe_seconds = goal, probe_seconds
        self._measure, self._seconds_left = probe, seconds_left
        self.scores: dict[WorkerSetting, Score] = {}
        self.cut_short = False  # the time ran out while more workers still helped
        self._took: dict[WorkerSetting, float] = {}  # each one's last probe, from starting its workers to ending them

    def run(self, prefetch: int, pinned: bool) -> list[WorkerSetting]:
        """Search, and return the finalists: first the pick, then the rivals that may yet deserve its place."""
        self._climb(prefetch, pinned)
        self._refine()
        if not (good := self._good()):
            return []
        return list(dict.fromkeys([good[0], self.best(), self._good(_LUCK)[0]]))

    def best(self) -> WorkerSetting:
        return max(self._eligible() or self.scores, key=lambda setting: self.scores[setting].rate)

    def _eligible(self) -> dict[WorkerSetting, Score]:
        return {each: score for each, score in self.scores.items() if each.workers or not self.goal.needs_workers}

    def feeds_step(self, score: Score) -> bool:
        return score.utilization >= self.goal.utilization

    def overhead(self, setting: WorkerSetting) -> float:
        """Return the seconds that an epoch takes beyond its cap, to start workers and finish what they prefetched."""
        like = min(self._took, key=lambda other: abs(other.in_flight - setting.in_flight))
        # Workers start side by side, so a slow start is paid once however many they are.
        more_batches = max(setting.in_flight - like.in_flight, 0) * self.scores[like].batch_seconds
        more_forks = max(setting.workers - like.workers, 0) * _FORK_SECONDS
        return max(self._took[like] - self.probe_seconds, 0) + more_batches + more_forks

    def seconds_to_confirm(self, settings: list[WorkerSetting]) -> float:
        return LEAST_ROUNDS * sum(self.overhead(setting) + self.probe_seconds for setting in settings)

    def _good(self, luck: float = 0) -> list[WorkerSetting]:
        return _good_enough(self._eligible(), self.goal.utilization, luck)

    def _reserve(self, setting: WorkerSetting, climbing: bool) -> float:
        """The time that must be left after probing ``setting``."""
        if climbing:  # doubling the workers can double the rate, which is worth more than any check of rivals
            return self.seconds_to_confirm([setting])
        return max(self.seconds_to_confirm([self.best()] * 2), (1 - SEARCH_SHARE) * self.goal.budget)

    def _probe(self, setting: WorkerSetting, climbing: bool = False) -> bool:
        """Probe a setting once more if the budget allows.

        The first two always run: one point is nothing to advise from.
        """
        left = self._seconds_left()
        required = climbing and len(self.scores) < 2
        if not required and left - self.overhead(setting) - self.probe_seconds < self._reserve(setting, climbing):
            return False
        self.scores[setting] = self._measure(setting)
        self._took[setting] = left - self._seconds_left()
        return True

    def _climb(self, prefetch: int, pinned: bool) -> None:
        """Jump to the workers that a sample's cost calls for, then double them until that stops helping.

        Going past the CPUs pays where they mostly wait.
        """
        workers = flat_steps = 0
        while True:
            before = max((score.rate for score in self._eligible().values()), default=0)
            setting = WorkerSetting(workers, prefetch, pinned)
            if not self._probe(setting, climbing=True):
                self.cut_short = not flat_steps
                return
            score = self.scores[setting]
            flat_steps = flat_steps + 1 if score.rate * NEAR_BEST <= before and workers > 1 else 0
            fed_twice = sum(map(self.feeds_step, self.scores.values())) >= 2  # once may have been luck
            if not score.rate or (workers and not score.steady) or fed_twice or flat_steps >= _FLAT_STEPS:
                return
            if workers == self.goal.max_workers:
                return
            workers = min(2 * workers or max(score.workers_wanted, 1), self.goal.max_workers)

    def _try_all(self, settings: Iterable[WorkerSetting]) -> None:
        for setting in settings:
            if setting not in self.scores:
                self._probe(setting)

    def _settle(self, probes: int) -> None:
        """Time the close settings again, in turn. The leader is one of them, since it may only have been lucky."""
        while close := self._good(_LUCK):
            if self.feeds_step(self.scores[close[0]]):
                rivals = close[:1]
            elif len(close) > 1:
                rivals = [self.best(), *close[:_CLOSE_RIVALS]]
            else:
                return
            setting = min(rivals, key=lambda rival: self.scores[rival].probes)
            if self.scores[setting].probes >= probes or not self._probe(setting):
                return

    def _counts_between(self, pick: WorkerSetting, best: WorkerSetting) -> list[int]:
        """The middle of the gap below the pick, and of the gap above the best unless the pick feeds the step."""
        counts = sorted({setting.workers for setting in self.scores})
        fewer = max((count for count in counts if count < pick.workers), default=pick.workers)
        more = min((count for count in counts if count > best.workers), default=best.workers)
        gaps = (
            [(fewer, pick.workers)]
            if self.feeds_step(self.scores[pick])
            else [(fewer, pick.workers), (best.workers, more)]
        )
        return [(low + high) // 2 for low, high in gaps if high - low > max(1, _FINEST_STEP * high)]

    def _refine(self) -> None:
        """Halve the gaps around the pick, then vary its other options."""
        while True:
            self._settle(_FIRST_PROBES)
            if not (good := self._good()):  # the good settings failed when they were timed again
                return
            tried = len(self.scores)
            self._try_all(good[0]._replace(workers=count) for count in self._counts_between(good[0], self.best()))
            if len(self.scores) == tried:
                break
        if (pick := self._good()[0]).workers:
            self._try_all(pick._replace(prefetch=factor) for factor in _PREFETCH_FACTORS)
        self._try_all([self._good()[0]._replace(pinned=False)])
        self._settle(_MOST_PROBES)
