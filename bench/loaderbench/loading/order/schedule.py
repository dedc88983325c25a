"""Which batches a DirectLoader's next pass has: its epoch, its rank's share, and what a saved state has had already."""

import copy
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from loaderbench.columns import Array
from loaderbench.loading.order import state as states
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.batching import Batching
from loaderbench.loading.order.plan import Cursor, Plan
from loaderbench.loading.order.samplers import UsersSampler, share_of
from loaderbench.loading.order.seeds import SampleSeeds, global_seed
from loaderbench.loading.order.state import Data, Order, Progress, State, Stretch, refusal
from loaderbench.loading.ranks import this_rank
from loaderbench.loading.source import Source

_SPARES = 256  # samples that may fill an empty batch: if all of these are unreadable, so is the dataset


class Settings(NamedTuple):
    """The loader's arguments as they are now: its rank may be known only late, and users assign to the others."""

    batching: Batching
    shuffle: bool
    seed: int
    rank: int


class Pass(NamedTuple):
    batches: Batches
    seeds: SampleSeeds
    spares: Array
    progress: Progress  # whoever hands out the batches counts them in its last stretch
    ends_in_a_repeat: bool


class Schedule:
    def __init__(self, dataset: Any, weights: Sequence[float] | None, sampler: UsersSampler | None) -> None:
        self.source, self.sampler = Source.of(dataset), sampler
        self._weights = None if weights is None else [float(weight) for weight in weights]
        if self._weights is not None:
            self.source.check_weights(self._weights)
        self.epoch, self._counts_epochs = 0, True  # that of the next pass
        self.shards_sampler = False
        self._plans: dict[tuple[Batching, bool, int], tuple[Plan, int | None]] = {}
        self._global_seed: int | None = None
        self._latest: Progress | None = None
        self._loaded: Progress | None = None  # until a pass has taken it up
        self._resumed_length = (-1, 0)  # an epoch that went on with other batches, and all its steps
        self._resumed_pass: tuple[Progress, int] | None = None  # the latest, if it took up a state; and its last step
        self._sampler_passes = 0
        self._has_warned = False

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._latest, twin._plans = copy.deepcopy(self._latest), dict(self._plans)
        return twin

    def follow(self, dataset: Any) -> bool:
        """Whether its items have changed since the last look."""
        source = Source.of(dataset)
        if changed := not source.has_same_items(self.source):
            self.source, self._plans = source, {}
        return changed

    def plan(self, settings: Settings) -> Plan:
        return self._planned(settings)[0]

    def _planned(self, settings: Settings) -> tuple[Plan, int | None]:
        """The plan, and a checksum of the lengths that its budget goes by."""
        batching, shuffle, seed, _ = settings
        if self.sampler:
            batching = batching._replace(world_size=1)
        if (key := (batching, shuffle, seed)) not in self._plans:
            plan = self.source.plan(*key, self._weights)
            self._plans[key] = plan, zlib.crc32(plan.budget.lengths.data) if plan.budget else None
        return self._plans[key]

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._counts_epochs = epoch, False
        if self._latest and (self._latest.finished or self._latest.epoch != epoch):
            self._latest = None
        if self.sampler:
            self.sampler.set_epoch(epoch)

    def steps(self, settings: Settings) -> int:
        """Those of a whole epoch, also where a state has had some. A framework stops there, so it is never too few."""
        plan, (batching, *_, rank) = self.plan(settings), settings
        if not self.sampler:
            return max(plan.steps(rank), self._resumed_steps(settings))
        steps = self.sampler.steps(plan)
        if not self.shards_sampler:
            return steps
        return len(range(0 if batching.equal_steps else rank, steps, batching.world_size))

    def _resumed_steps(self, settings: Settings) -> int:
        loaded = self._loaded
        if loaded and loaded.epoch == self.epoch and self._resumed_length[0] != self.epoch:
            progress = self._continued(loaded, settings)
            if len(progress.stretches) > 1:
                self._resumed_length = self.epoch, progress.steps + len(self._planned_batches(progress, settings))
        epoch = self._latest.epoch if self._latest and not self._latest.finished else self.epoch
        return self._resumed_length[1] if self._resumed_length[0] == epoch else 0

    def _seed(self, settings: Settings) -> int:
        """Ranks often have their own ``torch.manual_seed``, which a state that they share could not restore."""
        if self._global_seed is not None:
            return self._global_seed
        return global_seed() if settings.batching.world_size == 1 else 0

    # A pass.

    def begin(self, settings: Settings, skip: int | None = None) -> Pass:
        """``skip`` counts from the epoch's start, so it may say again what a loaded state says."""
        loaded = self._loaded
        start = self._starting_point(skip, settings)
        progress = self._continued(start, settings)
        if self._counts_epochs:
            self.epoch = progress.epoch + 1
        self._global_seed = self._seed(settings)
        seeds, plan = SampleSeeds(self._global_seed, settings.seed, progress.epoch), self.plan(settings)
        if self.sampler:
            whole = self._sampled_batches(self.sampler, progress, settings, seeds)
            batches, spares = whole.from_step(progress.steps), whole.rows[:: len(whole.rows) // _SPARES + 1]
        else:
            batches, spares = self._planned_batches(progress, settings), plan.spares(_SPARES)
        if progress.finished:
            batches = batches.from_step(len(batches))
        if len(progress.stretches) > 1:
            self._resumed_length = progress.epoch, progress.steps + len(batches)
        if plan.budget and not self._has_warned:
            self._has_warned = True
            self.source.warn_of_long_samples(plan.budget, settings.batching.batch_seconds is not None)
        self._latest = progress
        self._resumed_pass = (progress, progress.steps + len(batches)) if start is loaded and start.steps else None
        if self._counts_epochs and start is loaded and start.steps and not len(batches):
            warnings.warn(
                f"The state is from the last step of epoch {progress.epoch}, so this pass is empty. If your loop has "
                "gone on to the next epoch, tell the loader with set_epoch.",
                stacklevel=2,
            )
        is_plain = not self.sampler and len(progress.stretches) == 1
        return Pass(batches, seeds, spares, progress, is_plain and bool(plan.repeats(Cursor(0), settings.rank)))

    def _starting_point(self, skip: int | None, settings: Settings) -> Progress:
        loaded, self._loaded = self._loaded, None
        if self._resumed_pass and not loaded and (left := self._resumed_pass[1] - self._resumed_pass[0].steps):
            warnings.warn(
                f"The resumed epoch was left {left} batches before its end, and this pass starts afresh. "
                "To go on where that one stopped, load its state_dict() first.",
                stacklevel=2,
            )
        if loaded and self.epoch < loaded.epoch:
            warnings.warn(
                f"The loaded state is in epoch {loaded.epoch}, but set_epoch went back to {self.epoch}, so samples are "
                "repeated. Start your loop at loader.epoch.",
                stacklevel=2,
            )
        if loaded and loaded.epoch == self.epoch:
            if skip in (None, loaded.steps):
                return loaded
            if skip == 0 and self._counts_epochs and loaded.steps >= self.steps(settings):
                self.epoch += 1  # it was saved at an epoch's last step, and the caller is at the next epoch's first
            elif loaded.steps:
                raise refusal(f"has had {loaded.steps} batches of its epoch, but {skip} are to be skipped.")
        return Progress(self.epoch, [Stretch(settings.batching, skip or 0, self._planned(settings)[1])])

    def _continued(self, progress: Progress, settings: Settings) -> Progress:
        """A copy whose last stretch has today's settings."""
        progress = copy.deepcopy(progress)
        progress.stretches = [stretch for stretch in progress.stretches if stretch.steps]
        for stretch in progress.stretches:
            if stretch.lengths != self._planned(settings._replace(batching=stretch.batching))[1]:
                raise refusal("is of other data: the samples had other lengths, or another crop.")
        if not progress.stretches or progress.stretches[-1].batching != settings.batching:
            if progress.stretches and self.sampler:
                raise refusal("was saved with other ranks or other batches, which a sampler cannot make up for.")
            progress.stretches.append(Stretch(settings.batching, 0, self._planned(settings)[1]))
        return progress

    def _planned_batches(self, progress: Progress, settings: Settings) -> Batches:
        *before, last = progress.stretches
        earlier = tuple((self.plan(settings._replace(batching=each.batching)), each.steps) for each in before)
        return self.plan(settings).batches(Cursor(progress.epoch, last.steps, earlier), settings.rank)

    def _sampled_batches(
        self, sampler: UsersSampler, progress: Progress, settings: Settings, seeds: SampleSeeds
    ) -> Batches:
        plan, batching = self.plan(settings), settings.batching
        while sampler.has_own_generator and self._sampler_passes < progress.epoch:  # as the unbroken run had
            sampler.batches(plan, seeds)
            self._sampler_passes += 1
        batches = sampler.batches(plan, seeds)
        self._sampler_passes += 1
        progress.sampler_epoch = sampler.number("epoch")
        # Where each rank has its own indices, only the sampler's seed is the same on all.
        is_shared = self.shards_sampler or batching.world_size == this_rank()[1] == 1
        order = zlib.crc32(batches.rows.data if is_shared else ascii(sampler.number("seed")).encode())
        if progress.steps and progress.sampler_order not in (None, order):
            raise refusal("was saved while the sampler gave another order. Seed it, and give it a set_epoch.")
        progress.sampler_order = order
        if self.shards_sampler:
            return share_of(batches, settings.rank, batching.world_size, batching.equal_steps)
        return batches

    # Saving and loading.

    def _about(self, settings: Settings) -> tuple[Data, Order]:
        data = Data(self.source.samples, self.source.checksum, self.source.some_sizes)
        return data, Order(bool(settings.shuffle), int(settings.seed), self._weights, self.sampler is not None)

    def state(self, settings: Settings) -> dict[str, Any]:
        progress = self._latest or Progress(self.epoch)
        if self._loaded and self.epoch in (self._loaded.epoch, self._loaded.epoch + self._loaded.finished):
            progress = self._loaded
        if progress.finished:  # without equal_steps, the ranks have made different numbers of steps
            progress = Progress(progress.epoch, finished=True)
        return State(*self._about(settings), self._seed(settings), progress).plain()

    def load(self, saved: dict[str, Any], settings: Settings) -> None:
        state = states.parse(saved)
        states.check_fits(state, *self._about(settings))
        progress = state.progress
        self._loaded, self._latest, self._resumed_length = progress, None, (-1, 0)
        self._global_seed, self.epoch = state.global_seed, progress.epoch + progress.finished
        if self.sampler:
            self.sampler.set_epoch(self.epoch if progress.sampler_epoch is None else progress.sampler_epoch)
