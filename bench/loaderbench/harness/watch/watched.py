"""``loaderbench.watch``: the recorder, for one loader."""

import copy
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import wrapt
from torch.utils.data import DataLoader

from loaderbench.harness.watch import hooks
from loaderbench.harness.watch.record import LoaderRecord
from loaderbench.harness.watch.recorder import Recorder, as_text, the_recorder
from loaderbench.harness.watch.safety import safe
from loaderbench.harness.watch.settings import WatchSettings, default_output
from loaderbench.harness.watch.stopwatch import this_thread
from loaderbench.loading.loader import DirectLoader
from loaderbench.results.schema import Result


class Watched(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A loader that is watched. All of the loader's own attributes work on it, and so does ``len``."""

    def __init__(self, loader: Iterable[Any], recorder: Recorder | None) -> None:
        super().__init__(loader)
        self._self_recorder = recorder
        self._self_record: LoaderRecord | None = None
        self._self_iterator: Iterator[Any] | None = None
        self._self_logged = (0, 0.0, 0, 0.0, 0.0, 0.0)

    def __iter__(self) -> Iterator[Any]:
        loader: Iterable[Any] = self.__wrapped__
        recorder = self._self_recorder  # None once watching has failed
        if this_thread.stopwatch or not recorder or not (record := safe(recorder.record_of)(loader)):
            return iter(loader)
        self._self_record = record
        stage = "waiting" if isinstance(loader, DataLoader | DirectLoader) else "dataset"
        return record.iterate(lambda: iter(loader), "device" if hasattr(loader, "base_dataloader") else stage)

    def __next__(self) -> Any:
        """Return the next batch, where what was wrapped is an iterator and not a loader."""
        if not isinstance(self.__wrapped__, Iterator):
            raise TypeError(f"'{type(self.__wrapped__).__name__}' object is not an iterator")
        if self._self_iterator is None:
            self._self_iterator = self.__iter__()
        return next(self._self_iterator)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle the loader so that its copy, as in a spawned rank, is watched too."""
        settings = self._self_recorder.settings if self._self_recorder else WatchSettings(None, quiet=True)
        return partial(watch, output=settings.output, quiet=settings.quiet), (self.__wrapped__,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watched":
        return Watched(copy.deepcopy(self.__wrapped__, memo), self._self_recorder)

    def figures(self) -> dict[str, float]:
        """Return ``wait_share``, and the mean ``wait_seconds`` and ``step_seconds``, since the last call, for a logger.

        On a GPU there is ``gpu_idle_share`` too. The dict is empty if no step has ended since the last call.
        """
        if self._self_record is None:
            return {}
        own = self._self_record.figures
        now = own.waits, own.wait_seconds, own.steps, own.step_spent.wall, own.gpu_idle_seconds, own.gpu_busy_seconds
        waits, waited, steps, stepped, idle, busy = (a - b for a, b in zip(now, self._self_logged, strict=True))
        if not (waits and steps):
            return {}
        self._self_logged, wait, step = now, waited / waits, stepped / steps
        figures = {"wait_share": wait / (wait + step), "wait_seconds": wait, "step_seconds": step}
        return figures | ({"gpu_idle_share": idle / (idle + busy)} if busy else {})

    def result(self) -> Result | None:
        """Return all that this rank has recorded so far, as ``load_result`` would, or None if watching has failed."""
        return safe(self._self_recorder.result)() if self._self_recorder else None

    def report(self) -> str:
        return as_text(result) if (result := self.result()) else "Watching has stopped.\n"


def watch(loader: Iterable[Any], *, output: str | os.PathLike[str] | None = None, quiet: bool = False) -> Any:
    """Observe a loader or any iterable while you train on it, as ``loaderbench watch`` does. Its batches are unchanged.

    Wrap it last, after ``accelerator.prepare``. A process has one report for all its loaders, which is printed at exit.

    Example:
        loader = loaderbench.watch(loader)
        for step, batch in enumerate(loader):
            train_on(batch)
            if step % 100 == 0:
                wandb.log(loader.figures())

    Args:
        output: Where the result is saved as it grows; by default ``results/watch-TIME-ID.json``.
        quiet: Print no report, and save none unless ``output`` is given. The first call decides both.
    """
    if isinstance(loader, Watched):
        return loader
    path = output or (None if quiet else default_output())
    hooks.install()
    recorder = safe(the_recorder)(WatchSettings(os.path.abspath(path) if path else None, quiet=quiet))
    return Watched(loader, recorder)
