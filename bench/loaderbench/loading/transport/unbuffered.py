"""The stand-in for a pool where batches need not leave the process that makes them."""

from loaderbench.loading.transport.packing import allocate_privately
from loaderbench.loading.transport.source import Arrival, Assignment, BatchSource, Gap
from loaderbench.observer import Observer, observing


class Unbuffered:
    """Makes each batch when it is asked for, and hands over the very object that the collate function returned."""

    is_waiting = False

    def __init__(self, source: BatchSource, observer: Observer) -> None:
        self._source, self._observer = source, observer
        self.is_usable, self.is_drained = True, False

    def begin(self, assignment: Assignment) -> None:
        self._requests, self.is_drained = assignment.requests, False
        self._ahead: Arrival | None = None
        self._observer.run("sampler", self._source.begin, assignment.tasks[0])

    def take(self) -> Arrival | None:
        self.has_more()
        arrival, self._ahead = self._ahead, None
        return arrival

    def has_more(self) -> bool:
        if not self.is_usable:
            raise RuntimeError("This pass cannot go on: the loader was closed or interrupted. Start a new one.")
        if self._ahead is None and not self.is_drained:
            self._ahead = self._make()
            self.is_drained = self._ahead is None
        return self._ahead is not None

    def _make(self) -> Arrival | None:
        if (drawn := next(self._requests, None)) is None:
            return None
        step, request = drawn
        with observing() as tally:
            try:
                batch = self._observer.run("dataset", self._source.make, request, allocate_privately, bool)
            except Exception as error:
                return Arrival(step, None, tally, error)
        return None if batch is Gap.END else Arrival(step, batch, tally)

    def cancel(self) -> None:
        self._source.rest(release=False)

    def close(self, waits: bool = True) -> None:
        self.is_usable = False
        self._source.rest(release=True)
