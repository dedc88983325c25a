"""A loader's memory, descriptors, shared memory and threads. The recorder's thread looks now and then."""

import contextlib
import os

import msgspec
import psutil
import torch

from loaderbench.harness.measure import limits
from loaderbench.harness.measure.usage import footprint, shm_in_use
from loaderbench.results.watched import LoaderWatch, Resources

_OUR_THREADS = 1  # the profiler's


class ResourceWatch:
    def __init__(self) -> None:
        self._peaks = Resources(torch_threads=torch.get_num_threads())
        self._already_open = limits.open_now()
        self._tensors = self._batch_bytes = 0
        self._first_heaps: dict[int, int | None] = {}  # of each worker that may still live

    def note_batch(self, sizes: list[int]) -> None:
        self._tensors, self._batch_bytes = max(self._tensors, len(sizes)), max(self._batch_bytes, sum(sizes))

    def note_worker(self, pid: int) -> None:
        self._first_heaps.setdefault(pid, None)

    def look(self, loader: LoaderWatch) -> None:
        peaks, total = self._peaks, 0
        for pid in [os.getpid(), *self._first_heaps]:
            if (memory := footprint(pid)) is None:
                self._first_heaps.pop(pid, None)
                continue
            total += memory.pss
            with contextlib.suppress(psutil.Error):
                peaks.open_files = max(peaks.open_files, psutil.Process(pid).num_fds())
                if pid in self._first_heaps:
                    peaks.worker_threads = max(peaks.worker_threads, psutil.Process(pid).num_threads() - _OUR_THREADS)
                    first = self._first_heaps[pid] = self._first_heaps[pid] or memory.heap
                    peaks.worker_growth_bytes = max(peaks.worker_growth_bytes, memory.heap - first)
        peaks.pss_bytes = max(peaks.pss_bytes, total)
        peaks.shm_bytes = max(peaks.shm_bytes, shm_in_use([os.getpid(), *self._first_heaps]))
        sharing = "buffers" if loader.kind == "DirectLoader" else torch.multiprocessing.get_sharing_strategy()
        setup = limits.WorkerSetup(loader.num_workers, loader.prefetch_factor, sharing)
        needs = limits.needs(setup, self._tensors, self._batch_bytes, self._already_open)
        peaks.open_files_needed = limits.advised_open_files(max(needs.open_files, peaks.open_files))
        peaks.shm_bytes_needed = max(needs.shm_bytes, peaks.shm_bytes)

    def peaks(self) -> Resources:
        return msgspec.structs.replace(self._peaks)
