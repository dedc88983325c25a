"""The arguments that decide how an epoch's order is shared among the ranks and cut into batches."""

import math
from typing import NamedTuple

from loaderbench.errors import UsageError

DEALINGS = ("samples", "padded", "batches", "filled")


class Batching(NamedTuple):
    """``dealing`` says how the ranks share the order.

    "samples": each rank gets its share of the samples, and cuts that into batches.
    "padded": the same, once the order is filled up from its start to equal shares, as DistributedSampler does.
    "batches": the order is cut into batches, which go to the ranks in turn, so that gathering each step over the ranks
        gives the order back. The samples of an incomplete last step are split evenly among the ranks.
    "filled": as accelerate's BatchSamplerShard deals them. With ``equal_steps``, an incomplete last step is filled up
        from the start of the order.
    """

    batch_size: int | None = 1  # with a budget it is a further limit, or None
    batch_seconds: float | None = None
    batch_tokens: int | None = None
    bucket: bool = False
    world_size: int = 1
    drop_last: bool = False
    equal_steps: bool = False
    dealing: str = "samples"

    @property
    def limit(self) -> float | None:
        """The budget for a batch's padded size, in seconds or in tokens."""
        return self.batch_tokens if self.batch_seconds is None else self.batch_seconds

    def check(self) -> None:
        if self.batch_seconds is not None and self.batch_tokens is not None:
            raise UsageError("Give batch_seconds or batch_tokens, not both.")
        if self.limit is not None and not 0 < self.limit < math.inf:
            raise UsageError(f"batch_seconds and batch_tokens must be above 0, not {self.limit}.")
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"batch_size must be 1 or more, not {self.batch_size}")
        if self.dealing not in DEALINGS:
            raise UsageError(f"dealing must be one of {', '.join(DEALINGS)}, not {self.dealing!r}.")
