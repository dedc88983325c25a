"""Making a store appear whole or not at all, without touching anything that we did not write."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from loaderbench.errors import UsageError, printable, some
from loaderbench.stores.manifest import NAME, STAGING
from loaderbench.system import libc

LOCK = ".loaderbench-lock"
_FILES_SYNCED_SINGLY = 100  # for more, syncing the whole file system is faster
_RETRY_SECONDS = 0.5


@contextlib.contextmanager
def claimed(folder: Path, waiting: Callable[[], object] | None = None) -> Iterator[None]:
    """Hold ``folder`` against other conversions. With ``waiting``, wait for one and call that meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    while True:
        try:
            lock.acquire(timeout=_RETRY_SECONDS)
            break
        except filelock.Timeout:
            if waiting is None:
                raise UsageError(f"Another conversion is writing to {printable(folder)}. Let it end first.") from None
            waiting()
    try:
        if (folder / STAGING / NAME).exists():  # killed while it was moving its finished files into place
            publish(folder)
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        yield
    finally:
        if not (folder / STAGING / NAME).exists():
            shutil.rmtree(folder / STAGING, ignore_errors=True)
        lock.release()


def require_empty(folder: Path) -> None:
    if others := sorted(set(os.listdir(folder)) - {LOCK, STAGING, "lost+found"}):
        raise UsageError(f"{printable(folder)} already holds {some(others)}. Give a new or empty folder.")


def files_below(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)


def flush(staging: Path, file_count: int) -> None:
    """The data must be on disk before the manifest says that it is."""
    singly = file_count <= _FILES_SYNCED_SINGLY
    for path in files_below(staging) if singly else [staging]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if singly:
                os.fsync(descriptor)
            else:
                libc.sync_file_system(descriptor)
        finally:
            os.close(descriptor)


def publish(folder: Path) -> None:
    """Move the staged files into place, the manifest last."""
    for path in sorted((folder / STAGING).iterdir(), key=lambda path: path.name == NAME):
        if os.path.lexists(folder / path.name):
            raise UsageError(f"{printable(folder / path.name)} is in the way. Move it, and convert again.")
        path.rename(folder / path.name)
    (folder / STAGING).rmdir()
