"""A loader's pools: one for each pass that is under way, and at most one that is kept for the next pass."""

import atexit
import multiprocessing.util  # noqa: F401  # whose exit hook must be registered before ours, to run after it
import weakref

from loaderbench.errors import WorkerError
from loaderbench.loading.transport.pool import Pool
from loaderbench.loading.transport.serving import WorkerOptions
from loaderbench.loading.transport.source import BatchSource
from loaderbench.loading.transport.unbuffered import Unbuffered

AnyPool = Pool | Unbuffered


class Pools:
    """Holds each pool with what the pool was made for. All pools are closed when this is collected, and at exit."""

    def __init__(self) -> None:
        self._idle: dict[AnyPool, object] = {}
        self._busy: dict[AnyPool, object] = {}
        _all_pools.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a loader starts its own workers, with their own buffers."""
        return Pools, ()

    def take(self, source: BatchSource, options: WorkerOptions, base_seed: int) -> AnyPool:
        """The pool that was kept, if it has an equal source and equal options, or else a new one."""
        if any(pool.is_usable and made_for == (source, options) for pool, made_for in self._idle.items()):
            pool, _ = self._idle.popitem()
        else:
            while self._idle:
                self._idle.popitem()[0].close()
            needs_buffers = options.workers or options.device  # for a device, the buffers are pinned
            pool = Pool(source, options, base_seed) if needs_buffers else Unbuffered(source, options.observer)
        self._busy[pool] = source, options
        return pool

    def keep(self, pool: AnyPool, is_finished: bool) -> None:
        """Keep a pool for the next pass, unless another is kept already or its workers do not come to rest."""
        try:
            if pool.is_usable and not self._idle:
                if not is_finished:
                    pool.cancel()
                self._idle[pool] = self._busy.pop(pool)
                return
        except (WorkerError, TimeoutError):
            pool.close(waits=False)
        self.discard(pool)

    def discard(self, pool: AnyPool, waits: bool = True) -> None:
        self._busy.pop(pool, None)
        pool.close(waits)

    def close(self) -> None:
        for pools in (self._idle, self._busy):
            while pools:
                pools.popitem()[0].close()

    __del__ = close  # a finalizer would hold the user's collate_fn, and through that perhaps the loader itself


_all_pools: weakref.WeakSet[Pools] = weakref.WeakSet()


@atexit.register
def _close_at_exit() -> None:
    """Close all pools before multiprocessing ends their workers in the middle of a sample."""
    for pools in list(_all_pools):
        pools.close()
