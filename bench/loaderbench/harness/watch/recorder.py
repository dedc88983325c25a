"""The records of one process, the thread that hears its workers, and saving the result."""

import contextlib
import hashlib
import multiprocessing.util
import os
import random
import select
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from loaderbench.harness.measure.environment import environment, this_machine
from loaderbench.harness.measure.launch import launched_ranks, srun_task
from loaderbench.harness.watch.record import LoaderRecord, description_of
from loaderbench.harness.watch.safety import safe, say
from loaderbench.harness.watch.settings import WatchSettings
from loaderbench.harness.watch.worker import MOST_REPORT_BYTES, WorkerReport
from loaderbench.io.files import write_atomically
from loaderbench.reports import trace
from loaderbench.reports.report import document
from loaderbench.results import merging
from loaderbench.results.schema import Result
from loaderbench.results.storage import save_result
from loaderbench.results.waiting import conclude
from loaderbench.results.watched import Watch
from loaderbench.system import machine

_MOST_RECORDS = 16
_FIRST_SAVE_SECONDS, _MOST_SAVE_SECONDS = 1.0, 15.0  # the gap doubles from the one to the other
_OTHER_RANKS_SECONDS = 5.0  # rank 0 waits so long at the end for the other ranks' files
_RECORDING_RANK = "LOADERBENCH_WATCH_RANK"  # tells a program that the script starts that its rank's file is taken


def _rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if task := srun_task():
        return task.rank, task.size
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
    rank = next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0)
    return rank, max(launched_ranks(), rank + 1)


def _launch_name() -> str:
    """Return a name that the ranks of a launch share, so that they find each other's files without talking."""
    parts = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")]
    if task := srun_task():  # a job may run several steps at once
        parts.append(str(task.step))
    if parts[0] in ("127.0.0.1", "localhost"):
        parts.append(socket.gethostname())
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _likeness(loader: Any) -> tuple[object, ...]:
    """Return the traits by which a loader that is made anew for each epoch is known again."""
    sampler = type(getattr(loader, "sampler", None)).__name__
    return *msgspec.structs.astuple(description_of(loader)), sampler, torch.is_grad_enabled()


def _sampler_of(loader: Any) -> Any:
    """Return the object that picks a loader's samples.

    A loader's own ``sampler`` is a sequential one whenever it was given a batch sampler.
    """
    if not isinstance(loader, DataLoader):
        return loader
    picker: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while hasattr(picker, "batch_sampler"):  # accelerate's wrappers
        picker = picker.batch_sampler
    return picker.sampler if type(picker) is BatchSampler else picker


def _have_same_samples(one: Any, other: Any) -> bool:
    dataset = getattr(one, "dataset", None)
    if dataset is None or dataset is not getattr(other, "dataset", None) or isinstance(dataset, IterableDataset):
        return False
    return _sampler_of(one) is _sampler_of(other) or all(
        type(_sampler_of(e)) is SequentialSampler for e in (one, other)
    )


def _reference(loader: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(loader)
    except TypeError:  # such as a list, which is then known by its likeness alone
        return lambda: None


def as_text(result: Result) -> str:
    """Render a result's report. rich is imported late, and with care: it draws from the script's random numbers."""
    state = random.getstate()
    from loaderbench.reports import terminal

    random.setstate(state)
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        # Any eval, as in that import, makes CPython forget that it is to die of SIGINT. This one reminds it.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
    return terminal.render(document(result))


class Recorder:
    def __init__(self, settings: WatchSettings) -> None:
        self.settings, self.records = settings, list[LoaderRecord]()
        self._loaders: list[tuple[Callable[[], Any], tuple[object, ...]]] = []  # for each record
        self._rank, self._size, self._launch = *_rank_and_size(), _launch_name()
        self._is_second = os.environ.get(_RECORDING_RANK) == str(self._rank)
        if settings.output:
            os.environ[_RECORDING_RANK] = str(self._rank)
        self._began = psutil.Process().create_time()
        self._saved_to: Path | None = None
        self._cpu_set, self._quota = sorted(machine.cpu_set()), min(machine.cpu_quota(), os.cpu_count() or 1)
        self._has_left_out = False
        self._environment = environment([this_machine(0, socket.gethostname(), torch.device("cpu"), self._quota)])
        self._address = f"\0loaderbench-{os.urandom(8).hex()}"  # which is no file, so nothing is left behind
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._line.bind(self._address)
        self._line.setblocking(False)
        self._lock, self._is_finished = threading.RLock(), False
        threading.Thread(target=self._listen, name="loaderbench recorder", daemon=True).start()
        # Unlike atexit, this also runs at the end of a rank that multiprocessing forked.
        self._at_exit = multiprocessing.util.Finalize(None, self.finish, exitpriority=100)

    def record_of(self, loader: Any) -> LoaderRecord | None:
        if dist.is_available() and dist.is_initialized():
            self._rank, self._size, self._launch = *_rank_and_size(), _launch_name()
        likeness = _likeness(loader)
        same = [at for at, (reference, _) in enumerate(self._loaders) if reference() is loader]
        alike = [at for at, (_, other) in enumerate(self._loaders) if other == likeness]
        # accelerate keeps the old ones alive, so they are also known by having the very same samples.
        same = same or [at for at in alike if _have_same_samples(self._loaders[at][0](), loader)]
        is_full = len(self.records) == _MOST_RECORDS
        if found := same or [at for at in alike if is_full or self._loaders[at][0]() is None]:
            self._loaders[found[-1]] = _reference(loader), self._loaders[found[-1]][1]
            return self.records[found[-1]]
        if is_full:
            if not self._has_left_out:
                self._has_left_out = True
                say(f"Warning: only the first {_MOST_RECORDS} loaders are watched.")
            return None
        self._loaders.append((_reference(loader), likeness))
        self.records.append(LoaderRecord(loader, self.records, self._address, self.settings))
        return self.records[-1]

    def _take_reports(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            while not self._is_finished:
                report = msgspec.msgpack.decode(self._line.recv(MOST_REPORT_BYTES), type=WorkerReport)
                self.records[report.loader].take_report(report)

    @safe
    def _listen(self) -> None:
        gap, poll = _FIRST_SAVE_SECONDS, select.poll()
        poll.register(self._line, select.POLLIN)
        while not self._is_finished:
            due = time.monotonic() + gap
            while (left := due - time.monotonic()) > 0 and not self._is_finished:
                poll.poll(1000 * left)
                self._take_reports()
            with self._lock:
                if not self._is_finished:
                    self._save(self.result())
            gap = min(2 * gap, _MOST_SAVE_SECONDS)

    def result(self) -> Result:
        """Return what this rank has recorded so far."""
        with self._lock:
            self._take_reports()
            for record in self.records:
                record.resources.look(record.description)
            loaders = [record.snapshot(self._rank) for record in self.records if record.figures.batches]
        own = self._environment.ranks[0]
        on_gpu = any(loader.ranks[0].gpu_steps for loader in loaders)
        own = msgspec.structs.replace(own, rank=self._rank, device="cuda" if on_gpu else "cpu")
        watch = Watch(run=self._launch, began=self._began, saved=time.time(), loaders=loaders)
        watch.cpu_sets, watch.cpu_quota = {self._rank: self._cpu_set}, self._quota
        result = Result(
            command="watch",
            created=datetime.fromtimestamp(self._began, UTC).isoformat(timespec="seconds"),
            environment=msgspec.structs.replace(self._environment, world_size=self._size, ranks=[own]),
            watch=watch,
        )
        conclude(result)
        return result

    def _save(self, result: Result) -> None:
        if self.settings.output is None:
            return
        path = Path(self.settings.output)
        if self._is_second:
            path = path.with_stem(f"{path.stem}-{os.getpid()}")
        elif self._rank:
            path = merging.rank_file(path, self._rank)
        # A disk that is full now may not be at the end, and the report is printed either way.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_result(result, path)
            self._saved_to = path
        except OSError as error:
            if result.complete:
                self._saved_to = None
                say(f"Warning: cannot write {path}: {error.strerror}.")

    def _with_other_ranks(self, own: Result, path: Path) -> Result:
        deadline = time.monotonic() + _OTHER_RANKS_SECONDS
        while True:
            others = merging.neighbours(own, path)
            is_all = len(others) == self._size - 1 and all(other.complete for other in others.values())
            if is_all or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        self._save(merged := merging.merge([own, *others.values()]))
        if is_all and self._saved_to:
            for file in others:
                file.unlink(missing_ok=True)
        return merged

    def close(self) -> Result:
        """Stop recording and return the result, without saving or printing it."""
        with self._lock:
            result = self.result()
            result.complete = self._is_finished = True
        self._at_exit.cancel()
        self._line.close()
        return result

    @safe
    def finish(self) -> None:
        self._save(result := self.close())
        if self._rank:
            return
        if self._size > 1 and self._saved_to:
            result = self._with_other_ranks(result, self._saved_to)
        if not self.settings.quiet:
            print("\n" + as_text(result), end="", file=sys.stderr, flush=True)
        if self._saved_to and self._saved_to.is_file():
            write_atomically(self._saved_to.with_suffix(".trace"), trace.render(result).encode())
            if not self.settings.quiet:
                say(f"Saved {self._saved_to}, and beside it a .trace file for ui.perfetto.dev.")


_recorders: dict[int, Recorder] = {}  # by pid, since a forked process needs its own


def the_recorder(settings: WatchSettings | None = None) -> Recorder:
    """Return this process's recorder. The command's settings come first, then those of the first call."""
    if os.getpid() not in _recorders:
        _recorders[os.getpid()] = Recorder(WatchSettings.inherited() or settings or WatchSettings(None))
    return _recorders[os.getpid()]
