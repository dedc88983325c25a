"""DirectLoader: a drop-in for ``DataLoader(GenericDataset, collate_fn=autocollate)``."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch

from loaderbench.errors import WorkerError
from loaderbench.loading.collate import autocollate
from loaderbench.loading.dataset import Warner, pipeline_of, this_rank
from loaderbench.loading.direct.builder import BatchBuilder
from loaderbench.loading.direct.kernel import compile_kernels
from loaderbench.loading.direct.ring import Ring
from loaderbench.loading.plan import Cursor, Lengths, Plan
from loaderbench.loading.seeds import SampleSeeds
from loaderbench.system import machine
from loaderbench.system.workers import worker_context
from loaderbench.tally import Delivery

_MOST_DEFAULT_WORKERS = 8  # each has its own buffers, and eight feed most models


def default_workers(cpus: int) -> int:
    """One for each CPU: unlike with a DataLoader, the training process has little to do to receive a batch."""
    return min(max(cpus, 1), _MOST_DEFAULT_WORKERS)


def _close_all(rings: list[Ring]) -> None:
    while rings:
        rings.pop().close()


class DirectLoader:
    """The batches that ``autocollate`` makes, written by workers straight into reused buffers.

    A batch stays valid for as long as you hold it or any view of it. Workers stay between epochs, and end
    on ``close()``, when the loader is collected, or when an epoch is left early.

    Example:
        loader = DirectLoader(GenericDataset("/data", ["wavs"]), batch_size=8, shuffle=True, equal_steps=True)
        for batch in loader:
            wavs = batch["wavs"].to(device, non_blocking=True)

    Args:
        dataset: A GenericDataset. Any other map-style dataset works too, without the single-pass decoding.
        shuffle: A new order each epoch, which depends only on ``seed`` and the epoch.
        batch_size, prefetch_factor, drop_last, persistent_workers, multiprocessing_context: As for a DataLoader.
        num_workers: By default, this rank's share of the CPUs. With 0, batches are made when asked for.
        rank, world_size: The share to deliver; by default that of torch.distributed. Each sample is in one.
        equal_steps: Give all ranks the same number of batches, as DDP needs. A rank that is one short splits
            a batch, or repeats a sample if it cannot; with ``drop_last`` the others drop one.
        bucket: Put samples of similar length together, which saves padding.
        pin_memory: By default, where there is a GPU.
        timeout: Raise TimeoutError after this many seconds without a batch; 0 waits on.
        pad_value, left: As for ``autocollate``.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        num_workers: int | None = None,
        prefetch_factor: int | None = 2,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        equal_steps: bool = False,
        bucket: bool = False,
        pin_memory: bool | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: Any = None,
        timeout: float = 0,
        pad_value: float | Mapping[str, float] = 0,
        left: bool = False,
        collate_fn: Any = autocollate,
    ) -> None:
        self.rank = this_rank()[0] if rank is None else rank
        self.world_size = this_rank()[1] if world_size is None else world_size
        if num_workers is None:
            num_workers = default_workers(machine.usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.dataset, self.batch_size, self.shuffle, self.num_workers = dataset, batch_size, shuffle, num_workers
        self.prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        self.drop_last, self.seed, self.equal_steps = drop_last, seed, equal_steps
        self.persistent_workers, self.timeout = persistent_workers, timeout
        self.pin_memory = pin_memory is not False and torch.cuda.is_available()
        if min(batch_size, self.prefetch_factor) < 1 or min(num_workers, seed) < 0:
            raise ValueError("batch_size and prefetch_factor must be 1 or more, and num_workers and seed 0 or more")
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is not one of world_size={self.world_size}")
        if collate_fn is not autocollate:
            raise ValueError("DirectLoader collates as autocollate does. Pass pad_value= and left=, not collate_fn=.")
        self._pipeline, self._padding = pipeline_of(dataset), (pad_value, left)
        self._lengths: Lengths | None = None
        if self._pipeline:
            compile_kernels(self._pipeline)
            self._lengths = self._pipeline.lengths() if bucket else None
        elif bucket:
            raise ValueError("bucket=True needs a GenericDataset, whose files tell the lengths.")
        self._warner = Warner(resampling=bool(self._pipeline and self._pipeline.options.sample_rate))
        self._context = worker_context(multiprocessing_context)
        self.epoch, self._counts_epochs = 0, True
        self._idle: list[Ring] = []
        self._busy: list[Ring] = []
        for rings in (self._idle, self._busy):
            weakref.finalize(self, _close_all, rings)

    def set_epoch(self, epoch: int) -> None:
        """Until this is first called, each pass counts as the next epoch."""
        self.epoch, self._counts_epochs = epoch, False

    @property
    def plan(self) -> Plan:
        plan = self._pipeline.plan() if self._pipeline else Plan(samples=len(self.dataset))
        return replace(
            plan,
            batch_size=self.batch_size,
            shuffle=self.shuffle,
            seed=self.seed,
            world_size=self.world_size,
            drop_last=self.drop_last,
            equal_steps=self.equal_steps,
            lengths=self._lengths,
        )

    def __len__(self) -> int:
        return self.plan.steps(self.rank)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.deliveries())

    def _batches(self, deliveries: Generator[Delivery, None, None]) -> Iterator[Any]:
        with contextlib.closing(deliveries):
            yield from map(self._unwrap, deliveries)  # a loop variable would keep each batch's buffer in use longer

    def _unwrap(self, delivery: Delivery) -> Any:
        self._warner(delivery.tally)
        return delivery.batch

    def deliveries(self, start: Callable[[Ring], object] = Ring.allow) -> Generator[Delivery, None, None]:
        """The next epoch, with a tally for each batch. This is internal: the benchmark times the loader through it.

        ``start`` is called when the workers are ready, and lets them make batches.
        """
        epoch = self.epoch
        if self._counts_epochs:
            self.epoch += 1
        return self._run(self.plan, Cursor(epoch), SampleSeeds(torch.initial_seed(), self.seed, epoch), start)

    def _new_ring(self) -> Ring:
        builder = BatchBuilder(self.dataset, *self._padding, self.num_workers)
        return Ring(builder, self.num_workers, self.prefetch_factor, self._context, self.pin_memory, self.timeout)

    def _run(
        self, plan: Plan, cursor: Cursor, seeds: SampleSeeds, start: Callable[[Ring], object]
    ) -> Generator[Delivery, None, None]:
        ring = self._idle.pop() if self._idle else self._new_ring()
        self._busy.append(ring)
        reusable = False
        try:
            ring.begin(plan.batches(cursor, self.rank), seeds)
            start(ring)
            yield from ring
            reusable = self.persistent_workers and ring in self._busy and not self._idle
        except WorkerError:
            if self._pipeline:  # a worker dies of a bus error if a file that it has mapped is cut short
                self._pipeline.catalog.check_intact()
            raise
        finally:
            if ring in self._busy:
                self._busy.remove(ring)
            if reusable:
                self._idle.append(ring)
            else:
                ring.close()

    def close(self) -> None:
        """End the workers. The next epoch starts new ones."""
        _close_all(self._idle)
        _close_all(self._busy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
