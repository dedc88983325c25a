"""DirectLoader: a DataLoader for training that is faster, shards itself, and resumes."""

import contextlib
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from loaderbench.errors import WorkerError
from loaderbench.loading.dataset import Warner
from loaderbench.loading.frameworks import accelerate as accelerate_hooks
from loaderbench.loading.frameworks.views import EpochSetter, Skipping
from loaderbench.loading.order.batching import Batching
from loaderbench.loading.order.plan import Plan
from loaderbench.loading.order.samplers import UsersSampler
from loaderbench.loading.order.schedule import Pass, Schedule, Settings
from loaderbench.loading.ranks import this_rank, warn_if_ranks_are_unknown
from loaderbench.loading.stages.assemble import load_kernel
from loaderbench.loading.stages.builder import BatchBuilder, Collation
from loaderbench.loading.stages.collate import autocollate
from loaderbench.loading.transport.device import landing_for
from loaderbench.loading.transport.pool import Ring
from loaderbench.loading.transport.rings import Rings
from loaderbench.loading.transport.slot import NO_BATCH
from loaderbench.loading.transport.worker import WorkerOptions
from loaderbench.observer import Delivery
from loaderbench.system import machine
from loaderbench.system.workers import worker_context

# The training process can receive the batches of twenty or more workers that decode FLAC, and each has its own
# buffers. On shards, workers beyond the plan's eight lanes would read the same ones twice.
_MOST_DEFAULT_WORKERS, _MOST_ON_SHARDS = 16, 8

accelerate_hooks.install()


def default_workers(cpus: int, may_have_shards: bool = True) -> int:
    """One for each CPU: unlike with a DataLoader, the training process has little to do to receive a batch."""
    return min(max(cpus, 1), _MOST_ON_SHARDS if may_have_shards else _MOST_DEFAULT_WORKERS)


def _collation(collate_fn: Any, pad_value: float | Mapping[str, float], left: bool) -> Collation:
    if collate_fn in (None, autocollate):
        return Collation(pad_value, left)
    if not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function from a list of samples to a batch, not {collate_fn!r}")
    if pad_value or left:
        raise ValueError("pad_value and left are arguments of autocollate. With a collate_fn, pad in that.")
    if isinstance(collate_fn, functools.partial) and collate_fn.func is autocollate:
        return Collation(**collate_fn.keywords)
    return Collation(function=collate_fn)


class DirectLoader(accelerate_hooks.Preparable):
    """The batches that ``autocollate`` or your ``collate_fn`` makes, written by workers straight into reused buffers.

    A batch stays valid for as long as you hold it or any view of it. Workers stay between epochs, and end
    on ``close()``, when the loader is collected, or when an epoch is left early.

    Example:
        loader = DirectLoader(dataset, shuffle=True, batch_seconds=200, equal_steps=True, device="cuda")
        for epoch in range(loader.epoch, 10):
            loader.set_epoch(epoch)
            for batch in loader:
                ...

    Args:
        dataset: A GenericDataset, or any nesting of Subset and ConcatDataset over those. Another map-style dataset
            works too, without the single-pass decoding and without lengths.
        batch_size: Beside ``batch_seconds`` or ``batch_tokens``, the most samples in a batch; 1 then sets no limit.
        shuffle: A new order each epoch, which depends only on ``seed`` and the epoch.
        batch_seconds: The most audio in a batch, padding included. It puts samples of similar length together.
        batch_tokens: The same for the last axis of the first annotation of arrays.
        bucket: With ``batch_size``, put samples of similar length together, which saves padding.
        weights: For a ConcatDataset, each dataset's share of an epoch's samples.
        sampler, batch_sampler: As for a DataLoader: their indices are this rank's.
        collate_fn: It runs in the workers, and its tensors travel in the buffers.
        pad_value, left: As for ``autocollate``.
        rank, world_size: The share to deliver; by default that of torch.distributed as each epoch starts.
        equal_steps: Give all ranks the same number of batches, none of them empty, as DDP needs. A rank that is one
            short splits a batch, or repeats a sample if it cannot; with ``drop_last`` the others drop one.
        device: Where to deliver the tensors. To a GPU they are copied ahead of the step, on a stream of their own.
        pin_memory: On by default with a GPU as ``device``. Without one it costs a copy, and is off by default.
        num_workers: By default, this rank's share of the CPUs. With 0, batches are made when asked for.
        timeout: Raise TimeoutError after this many seconds without a batch; 0 waits on.
        prefetch_factor, drop_last, persistent_workers, multiprocessing_context, worker_init_fn: As for a DataLoader.

    Attributes:
        epoch: That of the next pass.
        filled_batches: How many batches have had only unreadable samples, and got another under ``equal_steps``.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        batch_seconds: float | None = None,
        batch_tokens: int | None = None,
        bucket: bool = False,
        weights: Sequence[float] | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        collate_fn: Any = autocollate,
        pad_value: float | Mapping[str, float] = 0,
        left: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        equal_steps: bool = False,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        num_workers: int | None = None,
        prefetch_factor: int | None = 2,
        persistent_workers: bool = True,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], object] | None = None,
        timeout: float = 0,
    ) -> None:
        has_budget = batch_seconds is not None or batch_tokens is not None
        if batch_sampler is not None and (batch_size not in (None, 1) or sampler is not None or drop_last or bucket):
            raise ValueError("batch_sampler makes the batches. Leave out batch_size, sampler, drop_last and bucket.")
        users = None if sampler is None else UsersSampler(sampler, gives_batches=False)
        users = users if batch_sampler is None else UsersSampler(batch_sampler, gives_batches=True)
        if users and (shuffle or has_budget or weights is not None):
            raise ValueError("A sampler sets the order. Leave out shuffle, weights, batch_seconds and batch_tokens.")
        if batch_size in (None, 1):
            batch_size = None if has_budget or batch_sampler is not None else 1
        self._schedule = Schedule(dataset, weights, users)
        pipelines = self._schedule.source.pipelines
        if num_workers is None:
            cpus = int(machine.rank_cpus())
            num_workers = default_workers(cpus, any(each.catalog.blocks is not None for each in pipelines))
        self.dataset, self.batch_size, self.shuffle, self.num_workers = dataset, batch_size, shuffle, num_workers
        self.batch_seconds, self.batch_tokens, self.bucket = batch_seconds, batch_tokens, bucket
        self.prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        self.drop_last, self.seed, self.equal_steps = drop_last, seed, equal_steps
        self.persistent_workers, self.timeout, self.worker_init_fn = persistent_workers, timeout, worker_init_fn
        self.collate_fn, self._collation = collate_fn, _collation(collate_fn, pad_value, left)
        self._rank, self._world_size, self._pin_memory = rank, world_size, pin_memory
        self.device = None if device is None else torch.device(device)
        if self.device and self.device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {self.device}, but torch sees no GPU. Leave it out.")
        if self.prefetch_factor < 1 or min(num_workers, seed) < 0:
            raise ValueError("prefetch_factor must be 1 or more, and num_workers and seed 0 or more")
        self._schedule.source.check(self._settings().batching, is_sampled=users is not None)
        if self._collation.function or any(pipeline.catalog.audio for pipeline in pipelines):
            load_kernel()  # here, so that forked workers do not each load their own
        for pipeline in pipelines:
            pipeline.reader().load_kernels()
        self._warner = Warner()
        self._start_method = worker_context(multiprocessing_context).get_start_method()
        self.filled_batches, self._is_prepared = 0, False
        self._skip: int | None = None
        self._own_no_rings()

    def _own_no_rings(self) -> None:
        self._rings = Rings()
        self._unstarted: weakref.WeakSet[Callable[[], Pass]] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its own place in the epoch, and starts its own workers with their own buffers."""
        return self.__dict__ | {"_rings": None, "_unstarted": None, "_schedule": self._schedule.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._own_no_rings()

    # What it delivers.

    @property
    def rank(self) -> int:
        return this_rank()[0] if self._rank is None else self._rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._rank = rank

    @property
    def world_size(self) -> int:
        return this_rank()[1] if self._world_size is None else self._world_size

    @world_size.setter
    def world_size(self, world_size: int) -> None:
        self._world_size = world_size

    @property
    def pin_memory(self) -> bool:
        if self.device and self.device.type == "cuda":
            return self._pin_memory is not False
        return bool(self._pin_memory) and torch.cuda.is_available()

    @pin_memory.setter
    def pin_memory(self, pin: bool) -> None:
        self._pin_memory = pin

    @property
    def epoch(self) -> int:
        return self._schedule.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._schedule.epoch = epoch

    @property
    def sampler(self) -> Any:
        """The user's, or else a stand-in: Lightning tells the epoch to this, and to ``batch_sampler.sampler``."""
        users = self._schedule.sampler
        return users.sampler if users and not users.gives_batches else EpochSetter(self)

    @property
    def batch_sampler(self) -> Any:
        users = self._schedule.sampler
        return users.sampler if users and users.gives_batches else EpochSetter(self)

    def _settings(self) -> Settings:
        rank, world_size = self.rank, self.world_size
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not one of world_size={world_size}")
        batching = Batching(
            None if self.batch_size is None else operator.index(self.batch_size),
            None if self.batch_seconds is None else float(self.batch_seconds),
            None if self.batch_tokens is None else int(self.batch_tokens),
            bool(self.bucket),
            operator.index(world_size),
            bool(self.drop_last),
            bool(self.equal_steps),
        )
        return Settings(batching, bool(self.shuffle), operator.index(self.seed), rank)

    @property
    def plan(self) -> Plan:
        return self._schedule.plan(self._settings())

    def __len__(self) -> int:
        """The batches of a whole epoch, which are as many in each."""
        if not self._schedule.source.is_one_dataset and len(self.dataset) != self._schedule.source.samples:
            self._follow_dataset()
        return self._schedule.steps(self._settings())

    def set_epoch(self, epoch: int) -> None:
        """Until this is first called, each pass counts as the next epoch."""
        if epoch != self.epoch:
            for planned in list(self._unstarted):  # an iterator keeps the epoch that it was made in
                planned()
        self._schedule.set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. It is plain JSON, and the same on all ranks at a step."""
        return self._schedule.state(self._settings())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next pass go on from there, on any number of ranks. A state of other data raises DataError."""
        self._schedule.load(state_dict, self._settings())

    # For accelerate_hooks.

    def _prepare(self, accelerator: Any) -> None:
        self._is_prepared = True
        self.equal_steps = self.equal_steps or accelerator.even_batches
        if self.device is None and accelerator.device_placement and accelerator.device.type != "cpu":
            self.device = accelerator.device
        if users := self._schedule.sampler:
            self._schedule.shards_sampler = not users.knows_its_rank
        parallel = getattr(accelerator, "parallelism_config", None)
        if self._rank is None and getattr(parallel, "non_data_parallel_size", 1) > 1:
            raise ValueError(
                "Ranks that share a model need the same batches. Give the data-parallel rank and world_size."
            )

    def _skipping(self, batches: int) -> Skipping:
        return Skipping(self, batches)

    # A pass. It is planned as late as can be, since Lightning makes the iterator first and then sets the epoch.

    def __iter__(self) -> Iterator[Any]:
        skip, self._skip = self._skip, None
        return self._batches(self.deliveries(skip=skip))

    def _batches(self, deliveries: Generator[Delivery, None, None]) -> Iterator[Any]:
        with contextlib.closing(deliveries):
            # A loop variable would keep each batch's buffer in use longer.
            yield from map(operator.itemgetter(0), filter(self._is_batch, deliveries))

    def _is_batch(self, delivery: Delivery) -> bool:
        self._warner.counted(delivery.tally)
        if delivery.tally.repeated:
            self.filled_batches += 1
            warnings.warn("A batch had no readable sample and got another; filled_batches counts these.", stacklevel=2)
        return delivery.batch is not NO_BATCH

    def deliveries(
        self, start: Callable[[Ring], object] = Ring.allow, skip: int | None = None
    ) -> Generator[Delivery, None, None]:
        """The next epoch, with a tally for each batch. This is internal: the benchmark times the loader through it.

        ``start`` is called when the workers are ready, and lets them make batches.
        """

        @functools.cache
        def planned() -> Pass:
            self._follow_dataset()
            self._warn_of_shared_samples()
            return self._schedule.begin(self._settings(), skip)

        self._unstarted.add(planned)
        return self._deliveries(planned, start)

    def _deliveries(
        self, planned: Callable[[], Pass], start: Callable[[Ring], object]
    ) -> Generator[Delivery, None, None]:
        self._unstarted.discard(planned)
        this_pass = planned()
        if len(this_pass.batches):
            sync = accelerate_hooks.GradientSync()
            with sync.active() if self._is_prepared else contextlib.nullcontext():
                yield from self._run(this_pass, start, sync)
        this_pass.progress.finished = True

    def _follow_dataset(self) -> None:
        if self._schedule.follow(self.dataset):
            self._rings.close_idle()

    def _warn_of_shared_samples(self) -> None:
        users = self._schedule.sampler
        if self._world_size is None and not users:
            warn_if_ranks_are_unknown()
        if users and self.world_size > 1 and not (users.knows_its_rank or self._schedule.shards_sampler):
            warnings.warn(
                "A sampler's indices are taken as this rank's share, and this one shows no sign of sharding. If it "
                "does shard, give it a world_size attribute; if not, every rank gets the same samples.",
                stacklevel=2,
            )

    def _new_ring(self) -> Ring:
        builder = BatchBuilder(self.dataset, self._schedule.source, self._collation, self.num_workers)
        seed = (torch.initial_seed() + self.seed + self.rank * self.num_workers) % 2**63
        options = WorkerOptions(self.num_workers, worker_context(self._start_method), self.worker_init_fn, seed)
        return Ring(builder, options, self.prefetch_factor, landing_for(self.device, self.pin_memory), self.timeout)

    def _run(
        self, this_pass: Pass, start: Callable[[Ring], object], sync: accelerate_hooks.GradientSync
    ) -> Generator[Delivery, None, None]:
        ring, is_kept = self._rings.take(self.device, self._new_ring), False

        def handed_out(delivery: Delivery) -> Delivery:
            nonlocal is_kept
            this_pass.progress.stretches[-1].steps += 1
            sync.end_of_dataloader = ring.is_done
            sync.is_repeat = ring.is_done and this_pass.ends_in_a_repeat
            # Now, since Lightning and the Trainer take len(loader) batches and never ask for the end.
            if ring.is_done and self.persistent_workers:
                is_kept = self._rings.keep(ring)
            return delivery

        try:
            ring.begin(this_pass.batches, this_pass.seeds, this_pass.spares if self.equal_steps else None)
            start(ring)
            yield from map(handed_out, ring)
        except WorkerError:
            for pipeline in self._schedule.source.pipelines:  # a worker dies of a bus error if a mapped file is cut
                pipeline.catalog.check_intact()
            raise
        finally:
            if not is_kept:
                self._rings.discard(ring)

    def close(self) -> None:
        """End the workers. The next epoch starts new ones."""
        self._rings.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
