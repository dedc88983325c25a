"""What stands in a DirectLoader where a DataLoader has the sampler and the batch sampler that it made itself."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, dataloader

from loaderbench.loading.order.plan import Cursor
from loaderbench.loading.order.schedule import is_users_iterable

if TYPE_CHECKING:
    from loaderbench.loading.loader import DirectLoader


class _OfLoader:
    def __init__(self, loader: "DirectLoader") -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def _planned_batches(self) -> list[list[int]] | None:
        """This rank's batches of the next epoch. None where the indices are drawn as a DataLoader draws them."""
        loader = self._loader
        schedule, settings = loader._schedule, loader._settings()
        if settings.sampler or is_users_iterable(loader.dataset) or schedule.follows_torch(settings):
            return None
        batches = schedule.plan(settings).batches(Cursor(loader.epoch), settings.rank)
        return list(batches.as_lists(schedule.inventory.samples))


class _SamplerView(_OfLoader):
    data_source: Any
    generator: Any
    replacement: bool
    _num_samples: int | None

    def __init__(self, loader: "DirectLoader") -> None:
        super().__init__(loader)
        self.data_source, self.generator = loader.dataset, loader.generator
        self.replacement, self._num_samples = False, None

    def __iter__(self) -> Iterator[int]:
        batches = self._planned_batches()
        return super().__iter__() if batches is None else chain.from_iterable(batches)  # type: ignore[misc]

    def __len__(self) -> int:
        batches = self._planned_batches() if self._loader.world_size > 1 else None
        return len(self.data_source) if batches is None else sum(map(len, batches))


class _RandomView(_SamplerView, RandomSampler):
    pass


class _SequentialView(_SamplerView, SequentialSampler):
    pass


def sampler_view(loader: "DirectLoader") -> Any:
    if is_users_iterable(loader.dataset):
        return dataloader._InfiniteConstantSampler()
    return _RandomView(loader) if loader.shuffle else _SequentialView(loader)


def _of_the_loader(name: str) -> Any:
    return property(lambda view: getattr(view._loader, name), lambda view, value: setattr(view._loader, name, value))


class BatchSamplerView(_OfLoader, BatchSampler):
    """Assigning to ``batch_size`` or ``drop_last`` here changes the loader's, as it does under a DataLoader."""

    sampler, batch_size, drop_last = map(_of_the_loader, ("sampler", "batch_size", "drop_last"))

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._planned_batches()
        return super().__iter__() if batches is None else iter(batches)

    def __len__(self) -> int:
        return len(self._loader)
