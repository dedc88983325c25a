"""Reading and writing whole files."""

import errno
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from loaderbench.errors import Refused, check_size, unreadable
from loaderbench.io import remote
from loaderbench.tally import Tally


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    """Replace ``path``, so that a reader or a crash finds either the old content or the new."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():  # such as /dev/null, which a rename would destroy
        path.write_bytes(b"".join(parts))
        return
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_whole(
    path: str,
    limit: int,
    tally: Tally | None = None,
    opened: Callable[[], object] | None = None,
    descriptor: int | None = None,
) -> bytes:
    """Read a sample's file in four system calls, half of what ``open().read()`` makes. It closes ``descriptor``."""
    try:
        if path[0] != "/" and remote.is_url(path):
            return remote.read(path, tally, limit=2 * limit + 2**16)
        descriptor = os.open(path, os.O_RDONLY) if descriptor is None else descriptor
        try:
            size = os.fstat(descriptor).st_size
            # A double-precision WAV is twice its decoded size; the decoders apply the exact limit.
            check_size((size - 2**16) // 2, limit)
            if opened:
                opened()
            content = os.read(descriptor, size)
            while len(content) < size and (more := os.read(descriptor, size - len(content))):
                content += more
            return content
        finally:
            os.close(descriptor)
    except Refused as error:
        raise unreadable(path, error) from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # no fault of the file, so never to be skipped
            raise
        raise unreadable(path, error.strerror) from None


def read_bytes(path: str) -> bytes:
    """A local file or an object; OSError if it is not there."""
    return remote.read(path) if remote.is_url(path) else Path(path).read_bytes()


def stamps(paths: list[str]) -> list[tuple[int, str] | None]:
    """Each file's size and a mark that changes when it does; None for one that is not there."""

    def stamp(path: str) -> tuple[int, str] | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}"

    return remote.stamps(paths) if paths and remote.is_url(paths[0]) else list(map(stamp, paths))


def sizes_in(folder: str) -> dict[str, int]:
    """The size of each file directly in a folder or below a URL."""
    if remote.is_url(folder):
        return {name: size for page in remote.listing(folder) for name, size in page}
    with os.scandir(folder) as entries:
        return {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
