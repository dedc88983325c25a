"""How far a DirectLoader has come, and the plain dict in which that is saved.

A later release must load every state that this one writes, and finish its epoch with each sample once. So keep each
field, give new ones a default, and change no order in ``plan.py`` without a new version.
"""

from typing import Annotated, Any

import msgspec

from loaderbench.errors import DataError, describe_briefly
from loaderbench.loading.order.batching import Batching

FORMAT_VERSION = 2

Count = Annotated[int, msgspec.Meta(ge=0)]
GeneratorStates = dict[str, bytes]  # see generators.py


class Stretch(msgspec.Struct):
    """Some steps of an epoch. An epoch has several stretches if it was resumed with other ranks or other batches."""

    batching: Batching
    steps: Count = 0
    lengths: int | None = None  # a checksum of the lengths that a budget went by


class SampledSoFar(msgspec.Struct):
    """The batches that a user's sampler has given, by which a resumed one is checked."""

    batches: Count
    checksum: int
    rank: int | None  # None where all ranks have the same sampler


class Progress(msgspec.Struct, omit_defaults=True):
    """The place in one epoch, with all that is needed to make that epoch's batches again."""

    epoch: Count
    stretches: list[Stretch] = []
    early: list[int] = []  # steps that came before their turn, under ``in_order=False``
    has_last_batch: bool = False  # every rank has had its last batch
    finished: bool = False  # the loop over the epoch has come to its end
    order_version: int = FORMAT_VERSION  # the format in which the epoch was begun
    base_seed: int | None = None  # drawn from torch's generator, as a DataLoader draws it
    torch_seed: int | None = None  # of the permutation, where the order is a RandomSampler's or a DistributedSampler's
    sampler_epoch: int | None = None
    sampler_order: int | None = None  # a checksum of the sampler's seed, or in version 1 of a shared sampler's indices
    sampled: SampledSoFar | None = None
    sampler_generators: GeneratorStates = {}  # the generators that the sampler draws from, as the epoch began

    @property
    def steps(self) -> int:
        return self.stretches[0].steps if len(self.stretches) == 1 else sum(each.steps for each in self.stretches)

    @property
    def is_midway(self) -> bool:
        return bool(self.steps or self.early) and not (self.has_last_batch or self.finished)

    def count(self, step: int) -> None:
        """Note that the batch of this step has been handed out."""
        if step != self.steps:
            self.early.append(step)
            return
        self.stretches[-1].steps += 1
        while self.early and self.steps in self.early:
            self.early.remove(self.steps)
            self.stretches[-1].steps += 1


class Order(msgspec.Struct):
    """The arguments that must stay the same."""

    shuffle: bool
    seed: int
    weights: list[float] | None
    has_sampler: bool


class Data(msgspec.Struct):
    samples: int
    checksum: int
    sizes: list[int]  # of a few files


class Saver(msgspec.Struct):
    """The rank that saved a state in which something is that rank's alone."""

    rank: int
    seeds: list[int]  # a rank whose generators were seeded alike has drawn alike


class State(msgspec.Struct, omit_defaults=True):
    data: Data
    order: Order
    global_seed: Count | None  # None on several ranks, each of which has its own
    progress: Progress
    format_version: int
    generators: GeneratorStates = {}  # the generators that later epochs will draw from
    saver: Saver | None = None

    def plain(self) -> dict[str, Any]:
        """The state as a dict that equals itself after a round through JSON."""
        saved: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return saved


def parse(saved: Any) -> State:
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if not isinstance(version, int):
        raise DataError("This is not the state of a DirectLoader. Give what its state_dict() returned.")
    if version > FORMAT_VERSION:
        raise DataError(f"This loader state is of a newer release (format {version}). Upgrade loaderbench.")
    try:
        state = msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise DataError(f"This loader state is damaged ({describe_briefly(error)}). Load an earlier one.") from None
    if version == 1:
        state.progress.order_version = 1
    return state


def refusal(cause: str) -> DataError:
    return DataError(f"This loader state {cause} Build the loader as it was, or start the epoch without the state.")


def check_fits(state: State, data: Data, order: Order) -> None:
    if state.data.samples != data.samples:
        raise refusal(f"is of other data: {state.data.samples:,} samples, where this dataset has {data.samples:,}.")
    if state.data.checksum != data.checksum:
        raise refusal("is of other data: the keys, the shards or the subset differ. A random_split needs a seed.")
    # A file or two may have been mended.
    if sum(old != new for old, new in zip(state.data.sizes, data.sizes, strict=False)) > len(data.sizes) / 2:
        raise refusal("is of other data: the keys are the same, but the files have other sizes.")
    for name in Order.__struct_fields__:
        if (old := getattr(state.order, name)) != (new := getattr(order, name)):
            raise refusal(f"was saved with {name}={old}, and this loader has {name}={new}.")
