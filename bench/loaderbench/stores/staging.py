"""Making a store appear whole or not at all, without touching anything that we did not write.

Each conversion writes into a draft folder of its own, and then renames that to STAGING. Only one rename can succeed,
so conversions may race even where a lock holds only for one host. From STAGING the files move into place, the manifest
last. Anyone may finish that.
"""

import contextlib
import errno
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from loaderbench.errors import UsageError, printable, some
from loaderbench.stores.manifest import DRAFTS, NAME, STAGING
from loaderbench.system import libc

LOCK = ".loaderbench-lock"
_FILES_SYNCED_SINGLY = 100  # for more, syncing the whole file system is faster
_RETRY_SECONDS = 0.5


def _own_drafts(folder: Path) -> Path:
    """The folder of this host's drafts. Another host's drafts may be alive, whatever the lock says."""
    return folder / DRAFTS / socket.gethostname()


def _tidy(folder: Path) -> None:
    shutil.rmtree(_own_drafts(folder), ignore_errors=True)
    with contextlib.suppress(OSError):
        (folder / DRAFTS).rmdir()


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
        _tidy(folder)
        _move_into_place(folder)  # if the last was killed while it did that
        yield
    finally:
        _tidy(folder)
        lock.release()


def require_empty(folder: Path) -> None:
    if others := sorted(set(os.listdir(folder)) - {LOCK, STAGING, DRAFTS, "lost+found"}):
        raise UsageError(f"{printable(folder)} already holds {some(others)}. Give a new or empty folder.")


def new_draft(folder: Path) -> Path:
    draft = _own_drafts(folder) / uuid.uuid4().hex
    draft.mkdir(parents=True)
    return draft


def files_below(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)


def flush(draft: Path, file_count: int) -> None:
    """Put a draft's data on disk, which must happen before the manifest says that it is there."""
    singly = file_count <= _FILES_SYNCED_SINGLY
    for path in files_below(draft) if singly else [draft]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if singly:
                os.fsync(descriptor)
            else:
                libc.sync_file_system(descriptor)
        finally:
            os.close(descriptor)


def publish(folder: Path, draft: Path) -> None:
    """Afterwards ``folder`` holds a whole store: this draft, unless another conversion was first."""
    try:
        draft.rename(folder / STAGING)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    try:
        names = os.listdir(folder / STAGING)
    except FileNotFoundError:
        return
    if NAME in names and not (folder / NAME).exists():
        for name in sorted(names, key=lambda name: name == NAME):
            if os.path.lexists(folder / name) and os.path.lexists(folder / STAGING / name):
                raise UsageError(f"{printable(folder / name)} is in the way. Move it, and convert again.")
            with contextlib.suppress(FileNotFoundError):  # another conversion has just moved it
                (folder / STAGING / name).rename(folder / name)
    shutil.rmtree(folder / STAGING, ignore_errors=True)
