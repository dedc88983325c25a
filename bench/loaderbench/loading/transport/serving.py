"""What a worker does: become what a DataLoader's worker is, and answer each request in the buffer that it came in."""

import contextlib
import gc
import pickle
import random
import signal
import socket
import struct
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from loaderbench.errors import DataError, WorkerError, describe
from loaderbench.loading.transport.buffer import SharedBuffer, SharedFlag
from loaderbench.loading.transport.packing import allocate_in, pack
from loaderbench.loading.transport.source import BatchSource
from loaderbench.observer import Observer, Tally, observing
from loaderbench.system import libc, workers

# Every message is two numbers. To a worker: a buffer or one of these orders, and the length of the request.
# From a worker: the offset and the length of the answer in that buffer.
MESSAGE = struct.Struct("qq")
BEGIN, REST, EXIT = -1, -2, -3


class WorkerOptions(NamedTuple):
    workers: int
    prefetch: int
    start_method: str
    init: Callable[[int], object] | None
    timeout: float
    device: torch.device | None
    pin: bool
    observer: Observer


class PackedBatch(NamedTuple):
    description: bytes  # of the batch, or else of the error that took its place
    tally: Tally
    is_error: bool = False
    is_quick: bool = False


class _Rebuilt(NamedTuple):
    """Stands for an error that does not survive pickling. It is built anew from its text, as a DataLoader does."""

    kind: type[Exception]
    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return self.kind, (self.text,)


def _pickled_error(error: Exception) -> bytes:
    trace = "" if isinstance(error, DataError) else "".join(traceback.format_exception(error))
    for stand_in in (error, _Rebuilt(type(error), str(error))):
        with contextlib.suppress(Exception):
            pickled = pickle.dumps((stand_in, trace))
            pickle.loads(pickled)
            return pickled
    return pickle.dumps((WorkerError(describe(error)), trace))


class Server:
    """Answers the requests of one worker. The last of its buffers is for tasks."""

    def __init__(self, source: BatchSource, options: WorkerOptions, buffers: list[SharedBuffer], cancelled: SharedFlag):
        self.source, self._observer, self._is_moved = source, options.observer, options.device is not None
        self._buffers, self._cancelled = buffers, cancelled
        self.failure: Exception | None = None  # in starting up, which is the answer to every request
        self._task_failure: Exception | None = None

    def answer(self, order: int, length: int) -> tuple[int, int] | None:
        if order == REST:
            self.source.rest(release=False)
            return 0, 0
        buffer = self._buffers[order]
        pickled = buffer.read_request(length)
        if order == BEGIN:
            self._task_failure = None
            try:
                self._observer.run("sampler", self.source.begin, pickle.loads(pickled))
            except Exception as error:
                self._task_failure = error
            return None
        requests = [] if self._cancelled.is_set() else pickle.loads(pickled)
        answer = msgspec.msgpack.encode([self._packed(request, buffer) for request in requests])
        memory, offset = buffer.take(len(answer))
        memory[offset : offset + len(answer)] = answer
        return offset, len(answer)

    def _packed(self, request: Any, buffer: SharedBuffer) -> PackedBatch:
        with observing() as tally:
            try:
                if failure := self.failure or self._task_failure:
                    raise failure
                description = self._observer.run("dataset", self._made, request, buffer)
            except Exception as error:
                return PackedBatch(_pickled_error(error), tally, is_error=True)
        return PackedBatch(description, tally, is_quick=self.source.is_quick)

    def _made(self, request: Any, buffer: SharedBuffer) -> bytes:
        batch = self.source.make(request, partial(allocate_in, buffer), self._cancelled.is_set)
        description: bytes = self._observer.run("collate", pack, batch, buffer, self._is_moved)
        return description


class Identity(NamedTuple):
    """What a worker process is told about itself."""

    number: int
    workers: int
    init: Callable[[int], object] | None
    base_seed: int
    owner: int | None  # the training process, if the kernel cannot end the worker with that


def _stack(tensors: list[torch.Tensor], **options: Any) -> torch.Tensor:
    """``default_collate``'s rule for tensors, less the shared memory that a DataLoader's worker stacks them in."""
    if tensors[0].layout == torch.strided and not tensors[0].is_nested:
        return torch.stack(tensors)
    return torch_collate.collate_tensor_fn(tensors, **options)  # type: ignore[no-any-return]


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _introduce(identity: Identity, source: BatchSource) -> None:
    """Seed and set up this process exactly as a DataLoader would its worker."""
    seed = identity.base_seed + identity.number
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(identity.base_seed, identity.number))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=identity.number, num_workers=identity.workers, seed=seed, dataset=source.dataset
    )
    if torch_collate.default_collate_fn_map[torch.Tensor] is torch_collate.collate_tensor_fn:
        torch_collate.default_collate_fn_map[torch.Tensor] = _stack
    if identity.init:
        before = _generator_states()
        identity.init(identity.number)
        source.keeps_seeds = _generator_states() != before


def serve(server: Server, end: socket.socket, other_end: socket.socket | None, identity: Identity) -> None:
    """The life of a worker process."""
    gc.freeze()  # a collection over the inherited objects would stall a batch, and copy their pages
    if other_end:
        other_end.close()  # a forked copy would keep the socket open after the training process has gone
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the training process's to handle
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)
    workers.set_up_worker(die_with_parent=identity.owner is None)
    if identity.owner:
        workers.end_with(identity.owner)
    workers.is_direct_worker = True
    libc.keep_freed_memory()
    end.setblocking(True)  # whatever the program's default timeout is
    try:
        _introduce(identity, server.source)
    except Exception as error:
        server.failure = error
    with contextlib.suppress(ConnectionError):
        while len(message := end.recv(MESSAGE.size, socket.MSG_WAITALL)) == MESSAGE.size:
            order, length = MESSAGE.unpack(message)
            if order == EXIT:
                return
            if answer := server.answer(order, length):
                end.sendall(MESSAGE.pack(*answer))
