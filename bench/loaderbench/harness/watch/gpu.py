"""How long a GPU stands idle for a batch. The host runs ahead of it, so a wait on the host may cost nothing.

An event is recorded when the loop asks for a batch, and another when it has it. If the GPU is still at work on the
step before, it passes both at once. The events are only ever polled.
"""

from collections import deque
from typing import Any

import torch

from loaderbench.results.watched import RankWatch

_MOST_PENDING = 64  # steps; with the host further ahead than that, some go unmeasured


def mark() -> Any:
    """Record an event on the current stream, or return None where that would disturb, such as by making a context."""
    if not torch.cuda.is_initialized():
        return None
    if not torch._C._cuda_hasPrimaryContext(torch.cuda.current_device()):  # type: ignore[attr-defined]
        return None
    if torch.cuda.is_current_stream_capturing():
        return None
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class GpuClock:
    def __init__(self, figures: RankWatch) -> None:
        self._figures = figures
        self._pending: deque[tuple[Any, Any, Any]] = deque(maxlen=_MOST_PENDING)

    def add(self, asked: Any, received: Any, asked_again: Any) -> None:
        """Take the events around one wait and at the end of the next step, and count those that the GPU has passed."""
        if asked_again is None:
            return
        if asked is not None and received is not None and asked.device == received.device == asked_again.device:
            self._pending.append((asked, received, asked_again))
        while self._pending and all(event.query() for event in self._pending[0]):
            asked, received, asked_again = self._pending.popleft()
            self._figures.gpu_idle_seconds += asked.elapsed_time(received) / 1e3
            self._figures.gpu_busy_seconds += received.elapsed_time(asked_again) / 1e3
            self._figures.gpu_steps += 1
