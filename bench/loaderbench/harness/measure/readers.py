"""A load on the storage: many readers at once that fetch samples and decode nothing."""

import contextlib
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.errors import DataError, StorageError, WorkerError, describe
from loaderbench.harness.measure.consume import Consumer
from loaderbench.io import remote
from loaderbench.loading.stages.pipeline import Pipeline
from loaderbench.observer import Tally, observing
from loaderbench.system.workers import set_up_worker, worker_context

_SETTLING_SHARE = 0.3  # of the time: connections are opened in it, and a throttle spends what it had saved up
_READS_FOR_A_WINDOW = 3  # a reader; with fewer, where the window starts would decide the rate

Fetch = Callable[[Pipeline, Array], Iterator[Tally]]  # one reader's work on its rows, with a tally for each read


class Fetched(NamedTuple):
    """What one rank's readers got in so many seconds."""

    seconds: float
    samples: float
    bytes_read: float
    requests: float  # to a URL, and answered
    cpu_share: float  # of the time that their processes could have had
    queued_share: float  # of their time, spent waiting for a CPU that others had


def whole_samples(pipeline: Pipeline, rows: Array) -> Iterator[Tally]:
    """Fetch each sample as a loader does. Samples that are fetched in bulk are one read."""
    catalog, touch = pipeline.catalog, Consumer(torch.device("cpu"))  # a view of a memory map has not been read yet
    units = catalog.sharding.units if catalog.sharding else None
    unit_ends = set() if units is None else set(units.tolist())
    with contextlib.closing(pipeline.reader()) as reader:
        reader.expect(rows)
        tally = Tally()
        for row in rows.tolist():
            try:
                with observing() as counts:
                    touch(reader.read(row, catalog.keys[row]))
            except DataError as error:
                if pipeline.on_error == "fail" or isinstance(error, StorageError):
                    raise
                continue
            finally:
                tally.add(counts)
            tally.samples += 1
            if not (tally.cache_misses or tally.cache_hits) or row + 1 in unit_ends:
                yield tally
                tally = Tally()


def single_bytes(pipeline: Pipeline, rows: Array) -> Iterator[Tally]:
    """Ask for one byte of each of the samples' files. A limit on bandwidth does not slow that; one on requests does."""
    catalog = pipeline.catalog
    for path in (path for row in rows for path in catalog.files(row[None])):
        try:
            with observing() as tally:
                if remote.is_url(path):
                    remote.read(path, (0, 1))
                else:
                    with open(path, "rb", buffering=0) as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # or the kernel would read ahead
                        size = os.fstat(file.fileno()).st_size if catalog.shared_files else 0
                        os.pread(file.fileno(), 1, random.randrange(size or 1))
        except OSError:
            continue  # fetching whole samples has said what is wrong with such files, or was told to skip them
        tally.samples = 1
        yield tally


def _queued_seconds() -> float:
    """How long this thread has waited for a CPU, where the kernel keeps count."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def _log(reads: Iterator[Tally], began: float, seconds: float) -> tuple[list[tuple[float, ...]], float]:
    """Return when each read ended and what it fetched, and the time that the reader waited for a CPU."""
    log, queued = list[tuple[float, ...]](), _queued_seconds()
    for tally in reads:
        now = time.monotonic() - began
        log.append((now, tally.samples, tally.bytes_read, len(tally.request_seconds) - tally.retries))
        if now > seconds:
            break
    return log, _queued_seconds() - queued


def _serve(pipe: Connection, work: Callable[[Array], Iterator[Tally]], shares: list[Array], seconds: float) -> None:
    """Run one reader process, with a thread for each share, and send its logs back."""
    set_up_worker()
    try:
        pipe.send(None)
        began, cpu = pipe.recv(), time.process_time()
        with ThreadPoolExecutor(len(shares)) as pool:
            logs = list(pool.map(lambda rows: _log(work(rows), began, seconds), shares))
        pipe.send(([log for log, _ in logs], time.process_time() - cpu, sum(queued for _, queued in logs)))
    except Exception as error:
        pipe.send(WorkerError(describe(error)))


def _reduce(logs: list[Array], seconds: float, on_cpu: float, queued: float, in_bulk: bool) -> Fetched:
    """Count the reads that ended while all readers were at work, or where those are few or come in bulk, all.

    ``on_cpu`` is the seconds for each CPU, and ``queued`` for each process.
    """
    logs = [log for log in logs if len(log)]
    if not logs:
        raise DataError("No sample could be read. loaderbench inspect --check says what is wrong with the files.")
    every = np.concatenate(logs)
    elapsed, end = every[:, 0].max(), min(seconds, *(log[-1, 0] for log in logs))
    counted, length = every[(every[:, 0] > _SETTLING_SHARE * end) & (every[:, 0] <= end)], (1 - _SETTLING_SHARE) * end
    if in_bulk or len(counted) < _READS_FOR_A_WINDOW * len(logs):
        counted, length = every, elapsed
    samples, size, requests = counted[:, 1:].sum(axis=0).tolist()
    return Fetched(float(length), samples, size, requests, float(on_cpu / elapsed), float(queued / elapsed))


def run_readers(
    fetch: Fetch,
    pipeline: Pipeline,
    shares: list[Array],
    seconds: float,
    cpus: float,
    start_method: str | None,
    wait_for_ranks: Callable[[], object],
) -> Fetched:
    """Have a reader go through each of ``shares`` for ``seconds`` at most.

    They are threads of a process for each CPU, or where the reader is not made for threads, processes.
    """
    count = min(len(shares), max(int(cpus), 1)) if pipeline.reader().concurrent else len(shares)
    context, pipes = worker_context(start_method), []

    def answer(pipe: Connection) -> tuple[list[list[tuple[float, ...]]], float, float]:
        try:
            message = pipe.recv()
        except EOFError:
            raise WorkerError("A reader died. Look for an out-of-memory kill.") from None
        if isinstance(message, WorkerError):
            raise message
        return message  # type: ignore[no-any-return]

    with contextlib.ExitStack() as cleanup:
        try:
            for number in range(count):
                ours, theirs = context.Pipe()
                arguments = (theirs, partial(fetch, pipeline), shares[number::count], seconds)
                with theirs:
                    (process := context.Process(target=_serve, args=arguments, daemon=True)).start()
                cleanup.callback(process.join)
                cleanup.callback(process.kill)
                pipes.append(cleanup.enter_context(ours))
            for pipe in pipes:
                answer(pipe)
        finally:
            wait_for_ranks()  # also after a failure, or the others would wait here
        began = time.monotonic()
        for pipe in pipes:
            pipe.send(began)
        answers = [answer(pipe) for pipe in pipes]
    logs = [np.array(log) for each, _, _ in answers for log in each]
    on_cpu, queued = sum(each[1] for each in answers) / min(count, cpus), sum(each[2] for each in answers) / count
    return _reduce(logs, seconds, on_cpu, queued, in_bulk=pipeline.catalog.blocks is not None)
