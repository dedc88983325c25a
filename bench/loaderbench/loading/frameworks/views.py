"""A DirectLoader as training frameworks look for it."""

from collections.abc import Iterator
from typing import Any, Self

from loaderbench.errors import UsageError


class EpochSetter:
    """It stands where a DataLoader has its sampler and its batch sampler, and passes the epoch on to the loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @property
    def sampler(self) -> Self:
        return self

    def set_epoch(self, epoch: int) -> None:
        self._loader._schedule.set_epoch(epoch)  # which also holds for an iterator that has not started

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        raise UsageError(
            "A DirectLoader cannot be rebuilt as a DataLoader. To skip batches, call accelerator.skip_first_batches."
        )


class Skipping:
    """What accelerate's ``skip_first_batches`` gives: the loader less the first batches, which are not read."""

    def __init__(self, loader: Any, batches: int) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        self._loader._skip = self._batches
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def __len__(self) -> int:
        return max(len(self._loader) - self._batches, 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
