"""What a worker does: follow its plan for the epoch, a batch for each slot that it is offered."""

import copy
import ctypes
import dataclasses
import pickle
import random
import signal
import traceback
from collections import deque
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.catalog.base import RandomAccess
from loaderbench.codecs.base import decode_lazily
from loaderbench.errors import DataError, WorkerError, describe
from loaderbench.loading.dataset import GenericDataset, StreamedDataset
from loaderbench.loading.direct.assemble import SlotJoiner
from loaderbench.loading.direct.kernel import scale_and_pad
from loaderbench.loading.direct.readahead import ReadAhead, waits
from loaderbench.loading.direct.slot import Slot
from loaderbench.stores import memmap
from loaderbench.stores.blocks import BlockStore
from loaderbench.system.workers import settle_in
from loaderbench.tally import Array, Sound, Tally

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Plan(NamedTuple):
    """One worker's part of an epoch."""

    batches: list[Array]
    seed: int = 0  # for the random numbers of a transform
    buffer_seed: int | None = None
    let_go: bool = False  # first unmap the dataset's files, and forget its cached shards


class Made(NamedTuple):
    message: bytes
    used: int
    tally: Tally


def is_plain(dataset: Any) -> bool:
    """Whether its items are its index's rows. Any other dataset must be asked for its length and its samples."""
    methods = [getattr(type(dataset), name, None) for name in ("__getitem__", "__len__")]
    return any(methods == [kind.__getitem__, kind.__len__] for kind in (GenericDataset, StreamedDataset))


class Maker:
    def __init__(self, dataset: Any, pad_value: float | Mapping[str, float], left: bool, workers: int) -> None:
        self._dataset, self._pad_value, self._left, self._workers = dataset, pad_value, left, workers
        self._ours = is_plain(dataset)
        self._ahead: ReadAhead | None = None
        if self._ours and not dataset.transform and "audio" in dataset.index.source.kinds.values():
            scale_and_pad()

    def follow(self, plan: Plan) -> None:
        self._plan, self._batches, self._load = plan, deque(plan.batches), None
        self._mapped = (
            self._ours and not self._dataset.transform and isinstance(self._dataset.index.source, memmap.Reader)
        )
        if self._ahead:
            self._ahead.close()
        if self._ours and plan.let_go:
            self._dataset.index.source.close()

    def _reader(self) -> Any:
        if not self._ours:
            return self._ask
        dataset, rows = copy.copy(self._dataset), np.concatenate(self._batches)
        source = dataset.index.source
        if isinstance(source, BlockStore):
            source.readers = self._workers
        source.open()
        if isinstance(source, RandomAccess) and source.blocks is None:
            self._ahead = ReadAhead(source, rows, len(self._batches[0]), self._ahead)
            dataset.index = dataclasses.replace(dataset.index, source=self._ahead)
        if not dataset.transform:
            dataset._decode = decode_lazily
        return dataset.reader(rows, self._plan.buffer_seed)

    def _ask(self, rows: Iterable[int], tally: Tally) -> list[Any]:
        samples = [sample for row in rows if (sample := self._dataset[row]) is not None]
        tally.samples += len(samples)
        return samples

    def _from_views(self, slot: Slot, rows: Array) -> Made | None:
        """From a cached memory map, fetching a sample at a time would cost as much as copying it."""
        source, options, tally, before = self._dataset.index.source, self._dataset.options, Tally(), waits()
        if (columns := source.views(rows, tally)) is None:
            return None
        keys = [source.keys._item(row) for row in rows.tolist()]
        try:
            for name, column in columns.items():
                if type(column[0]) is Sound:
                    columns[name] = [decode_lazily(sound, options, tally) for sound in column]
        except DataError:
            return None  # for the usual way to name or skip
        tally.samples = len(keys)
        samples = [
            dict(zip(("key", *columns), values, strict=True)) for values in zip(keys, *columns.values(), strict=True)
        ]
        made = self._filled(slot, samples, tally)
        self._mapped = waits() - before < len(keys) // 2 + 1  # else it is cold, and reading ahead pays more
        return made

    def _filled(self, slot: Slot, samples: list[Any], tally: Tally) -> Made:
        joiner = SlotJoiner(samples, tally, self._pad_value, self._left)
        joiner.lazy = self._ours and not self._dataset.transform
        return Made(joiner.fill(slot), slot.used, tally)

    def make(self, slot: Slot) -> Made:
        if self._mapped and (made := self._from_views(slot, self._batches[0])):
            self._batches.popleft()
            return made
        self._mapped = False
        load, tally = self._load or self._reader(), Tally()
        self._load = load
        return self._filled(slot, load(self._batches.popleft().tolist(), tally), tally)


def _sendable(error: Exception) -> Exception:
    if not isinstance(error, DataError):
        error.worker_traceback = "".join(traceback.format_exception(error))  # type: ignore[attr-defined]
    try:
        sent: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(describe(error))
    return sent


def serve(maker: Maker, slots: list[Slot], line: Connection, other_end: Connection | None, tied: bool) -> None:
    """A worker's life. A request is a Plan, which it confirms, or the number of a slot to fill."""
    if other_end:
        other_end.close()  # a forked copy would keep the line open after the training process has gone
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the training process's to handle
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)
    settle_in(tied)
    # By default glibc hands a batch's files back to the kernel, and each page is faulted in again for the next.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
    try:
        while (request := pickle.loads(line.recv_bytes())) is not None:
            answer: Made | Exception | None = None
            try:
                if isinstance(request, Plan):
                    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                        seed(request.seed)
                    maker.follow(request)
                else:
                    answer = maker.make(slots[request])
            except Exception as error:
                answer = _sendable(error)
            line.send_bytes(pickle.dumps(answer))
    except (EOFError, OSError):
        pass
