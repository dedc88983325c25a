"""What a saved result of ``capacity`` holds, and the arithmetic from its measurements to GPUs."""

import math
from typing import Literal

from msgspec import Struct

# SPDL's guide advises this much: on a busier host, the training process launches its kernels late.
LOADING_CPU_SHARE = 0.4

StorageLimit = Literal["requests", "bandwidth"]
Limit = Literal["requests", "bandwidth", "cpu", "none"]
Ending = Literal["flat", "readers", "cpus", "time", "samples"]  # the curve flattened, or else what ran out before that


class TrainingJob(Struct, kw_only=True):
    gpus: int
    gpus_per_node: int
    cpus_per_node: float
    memory_per_node: int
    step_seconds: float
    hours: float | None = None  # of audio in the whole corpus, where the dataset is only a part of that

    @property
    def nodes(self) -> int:
        return math.ceil(self.gpus / self.gpus_per_node)

    @property
    def cpus_per_gpu(self) -> float:
        return self.cpus_per_node / self.gpus_per_node


class SampleCost(Struct, kw_only=True):
    """What one sample takes."""

    bytes: float
    requests: float
    cpu_seconds: float


class JobNeed(Struct, kw_only=True):
    """What a training job needs to be fed. The rates are those of the whole job."""

    samples_per_s: float
    bytes_per_s: float
    requests_per_s: float
    loading_cpus_per_gpu: float
    cpus_per_gpu: float  # with room for the training itself


class Load(Struct, kw_only=True):
    """What the storage gave to so many readers, over all ranks."""

    readers: int
    samples_per_s: float
    bytes_per_s: float
    requests_per_s: float
    cpu_share: float  # of the CPU time that the readers could have had, on the busiest rank
    queued_share: float  # of their time, spent waiting for a CPU that others had
    draw: int | None = None  # the place in `draws` of its samples, if nothing had read them


class BackendNeed(Struct, kw_only=True):
    """What the job would need of the storage after a conversion. It is projected."""

    backend: str
    corpus_bytes: float
    bytes_per_s: float
    requests_per_s: float


class Capacity(Struct, kw_only=True):
    limit: Limit  # what runs out first, if anything does before the job is fed
    gpus_fed: float  # by the storage
    gpus_fed_ci95: tuple[float, float] | None
    need: JobNeed
    job: TrainingJob
    cost: SampleCost
    ending: Ending  # unless it is "flat", gpus_fed is a lower bound
    storage_limit: StorageLimit | None  # where the curve flattened
    curve: list[Load]
    repeats: list[Load]  # of the curve's best point, which gpus_fed comes from
    small_requests_per_s: float | None  # with one byte asked for in each
    gpus_fed_by_cpus: float
    direct_cpus_per_gpu: float | None  # under DirectLoader, with the same room
    corpus_bytes: float
    just_written: bool
    other_backends: list[BackendNeed]

    @property
    def is_first_read(self) -> bool:
        return not self.just_written and all(load.draw is not None for load in self.repeats)


def cpus_per_gpu(cpu_seconds: float, samples_per_gpu: float) -> float:
    """The CPUs that a GPU needs if it takes so many samples a second, with room for the training itself."""
    return cpu_seconds * samples_per_gpu / LOADING_CPU_SHARE


def need_of(job: TrainingJob, cost: SampleCost, samples_per_gpu: float) -> JobNeed:
    samples = job.gpus * samples_per_gpu
    return JobNeed(
        samples_per_s=samples,
        bytes_per_s=samples * cost.bytes,
        requests_per_s=samples * cost.requests,
        loading_cpus_per_gpu=cost.cpu_seconds * samples_per_gpu,
        cpus_per_gpu=cpus_per_gpu(cost.cpu_seconds, samples_per_gpu),
    )


def first_limit(job: TrainingJob, by_storage: float, storage_limit: StorageLimit | None, by_cpus: float) -> Limit:
    """Return what runs out first. A storage whose limit was not found is not blamed."""
    if storage_limit and by_storage < min(job.gpus, by_cpus):
        return storage_limit
    return "cpu" if by_cpus < job.gpus else "none"
