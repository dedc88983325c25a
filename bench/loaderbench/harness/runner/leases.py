"""Which repacked copies are being read, so that a run in a shared work folder removes none of another's.

A lease is an empty file beside the store, since a lock may hold only for one host.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_LONGEST_RUN_SECONDS = 7 * 86400  # an older lease was left by a run that was killed


@contextlib.contextmanager
def leased(store: Path) -> Iterator[None]:
    lease = store.with_name(f".{store.name}.in-use-{uuid.uuid4().hex}")
    lease.parent.mkdir(parents=True, exist_ok=True)
    lease.touch()
    try:
        yield
    finally:
        lease.unlink(missing_ok=True)


def is_leased(store: Path) -> bool:
    for lease in store.parent.glob(f".{store.name}.in-use-*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - lease.stat().st_mtime < _LONGEST_RUN_SECONDS:
                return True
            lease.unlink()
    return False
