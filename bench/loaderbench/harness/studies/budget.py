"""Keeping a study within its time."""

import math
import time
from collections.abc import Callable

from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.runner.session import Session
from loaderbench.results import stats
from loaderbench.results.schema import CaseResult, Remedy
from loaderbench.results.summary import epoch_rate, is_noisy, rates

_PLANNED_SHARE = 0.9  # the rest is for ending the workers, and the report
_LEAST_EPOCHS = 2  # which give an interval


class Budget:
    """Seconds that count from when it is made. All ranks go by rank 0's clock, so that they decide alike."""

    def __init__(self, session: Session, seconds: float) -> None:
        self._session, self.seconds, self._began = session, seconds, time.monotonic()

    def spent(self) -> float:
        return self._session.ranks.gather(time.monotonic() - self._began)[0]

    def left(self) -> float:
        return self.seconds - self.spent()

    def rounds(self, least_epochs: int) -> Callable[[int], bool]:
        """A ``has_time`` for ``Runner.interleave``: after so many epochs, a round runs only if it fits."""
        round_began = 0.0

        def has_time(number: int) -> bool:
            nonlocal round_began
            now = self.spent()
            last_round, round_began = now - round_began, now
            return number <= least_epochs or now + last_round < self.seconds

        return has_time

    def measure(self, runner: Runner, records: list[CaseResult]) -> None:
        """The cases of ``diagnose``, side by side, with more epochs while they are noisy.

        When time is short it does fewer epochs, and then leaves out the least promising remedies. The direct engine is
        never one of those: its warm-up, in which its buffers are new, says little.
        """
        planned = _PLANNED_SHARE * self.seconds - (began := self.spent())
        fits = Budget(self._session, planned).rounds(_LEAST_EPOCHS)
        remedies = [each for each in records if each.role == "remedy"]

        def has_time(number: int) -> bool:
            warm_up = self.spent() - began
            if number == 1 and (needed := min(_LEAST_EPOCHS, records[0].config.epochs) * warm_up) > planned - warm_up:
                ranked = sorted(filter(runner.can_run, remedies), key=lambda each: epoch_rate(each.epochs[0]))
                expendable = [each for each in ranked[:-1] if each.config.engine != "direct"]
                for record in expendable[: math.ceil(len(records) * (1 - (planned - warm_up) / needed))]:
                    runner.skip(record, "There was no time for it. Give a larger --budget.")
            return fits(number)

        runner.interleave(records, has_time=has_time, wants_more=lambda: any(map(is_noisy, [records[0], *remedies])))
        runner.contrast(records[:1])
        if (spent := self.spent()) > self.seconds + 1:
            self._session.warn(f"It took {spent:.0f} s, over the budget, which is too short for a useful run.")


def measured_remedy(session: Session, record: CaseResult, given: CaseResult, how: str) -> Remedy:
    gain = stats.ratio(rates(record), rates(given), paired=True)
    return Remedy(record.stage, how, *gain, case=session.result.cases.index(record))
