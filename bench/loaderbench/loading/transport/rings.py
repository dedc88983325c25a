"""A loader's rings: one for each pass that is under way, and at most one that is kept for the next pass."""

import weakref
from collections.abc import Callable

import torch

from loaderbench.loading.transport.pool import Ring


def _close_all(rings: list[Ring]) -> None:
    while rings:
        rings.pop().close()


class Rings:
    """They are closed when this is collected."""

    def __init__(self) -> None:
        self._idle: list[Ring] = []
        self._busy: list[Ring] = []
        for rings in (self._idle, self._busy):
            weakref.finalize(self, _close_all, rings)

    def take(self, device: torch.device | None, make: Callable[[], Ring]) -> Ring:
        if self._idle and not self._idle[-1].suits(device):
            self.close_idle()
        ring = self._idle.pop() if self._idle else make()
        ring.device = device
        self._busy.append(ring)
        return ring

    def keep(self, ring: Ring) -> bool:
        """For the next pass, unless it has been closed or another is kept already."""
        if ring not in self._busy or self._idle:
            return False
        self._busy.remove(ring)
        self._idle.append(ring)
        return True

    def discard(self, ring: Ring) -> None:
        if ring in self._busy:
            self._busy.remove(ring)
        ring.close()

    def close_idle(self) -> None:
        _close_all(self._idle)

    def close(self) -> None:
        _close_all(self._idle)
        _close_all(self._busy)
