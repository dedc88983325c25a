"""Keeping a study within its time."""

import time
from collections.abc import Callable

from loaderbench.harness.runner.session import Session


class TimeBudget:
    """The seconds that a study may take, from now on. All ranks go by rank 0's clock, so that they decide alike."""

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
