"""How far a DirectLoader has come, and the plain dict in which that is saved.

A later release must load every state that this one writes, and give the batches that this one would. So keep each
field, give new ones a default, and change no order in ``plan.py`` without a new version.
"""

from typing import Annotated, Any

import msgspec

from loaderbench.errors import DataError, describe_briefly
from loaderbench.loading.order.batching import Batching

FORMAT_VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0)]


class Stretch(msgspec.Struct):
    """Some steps of an epoch. It has several if it was resumed with other ranks or other batches."""

    batching: Batching
    steps: Count = 0
    lengths: int | None = None  # a checksum of the lengths that a budget went by


class Progress(msgspec.Struct):
    epoch: Count
    stretches: list[Stretch] = []
    finished: bool = False  # the loop over the epoch has come to its end
    sampler_epoch: int | None = None  # that a user's sampler had
    sampler_order: int | None = None  # a checksum of its indices, or of its seed where ranks have their own

    @property
    def steps(self) -> int:
        return sum(stretch.steps for stretch in self.stretches)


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


class State(msgspec.Struct):
    data: Data
    order: Order
    global_seed: Count
    progress: Progress
    format_version: int = FORMAT_VERSION

    def plain(self) -> dict[str, Any]:
        """It equals itself after a round through JSON."""
        saved: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return saved


def parse(saved: Any) -> State:
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if not isinstance(version, int):
        raise DataError("This is not the state of a DirectLoader. Give what its state_dict() returned.")
    if version > FORMAT_VERSION:
        raise DataError(f"This loader state is of a newer release (format {version}). Upgrade loaderbench.")
    try:
        return msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise DataError(f"This loader state is damaged ({describe_briefly(error)}). Load an earlier one.") from None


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
