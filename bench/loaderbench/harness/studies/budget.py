"""Keeping ``diagnose`` within its time."""

import math
import time

from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.runner.session import Session
from loaderbench.results import stats
from loaderbench.results.schema import CaseResult, Remedy
from loaderbench.results.summary import epoch_rate, rates

_PLANNED_SHARE = 0.9  # the rest is for ending the workers, and the report
_LEAST_EPOCHS = 2  # which give an interval


class Budget:
    """It counts from when it is made. All ranks go by rank 0's clock, so that they decide alike."""

    def __init__(self, session: Session, seconds: float) -> None:
        self._session, self._seconds, self._began = session, seconds, time.monotonic()

    def spent(self) -> float:
        return self._session.ranks.gather(time.monotonic() - self._began)[0]

    def measure(self, runner: Runner, records: list[CaseResult]) -> None:
        """Side by side. When time is short it does fewer epochs, and then leaves out the least promising remedies."""
        round_began = self.spent()

        def has_time(number: int) -> bool:
            nonlocal round_began
            now = self.spent()
            last_round, left, round_began = now - round_began, _PLANNED_SHARE * self._seconds - now, now
            if number == 1 and (needed := min(_LEAST_EPOCHS, records[0].config.epochs) * last_round) > left:
                remedies = [each for each in records if each.role == "remedy" and runner.can_run(each)]
                remedies.sort(key=lambda each: epoch_rate(each.epochs[0]))
                for record in remedies[:-1][: math.ceil(len(records) * (1 - left / needed))]:
                    runner.skip(record, "There was no time for it. Give a larger --budget.")
            return number <= _LEAST_EPOCHS or last_round < left

        runner.interleave(records, has_time=has_time)
        if (spent := self.spent()) > self._seconds + 1:
            self._session.warn(f"It took {spent:.0f} s, over the budget, which is too short for a useful run.")


def measured_remedy(session: Session, record: CaseResult, given: CaseResult, how: str) -> Remedy:
    gain = stats.ratio(rates(record), rates(given), paired=True)
    return Remedy(record.stage, how, *gain, case=session.result.cases.index(record))
