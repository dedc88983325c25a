"""Reading and writing whole files."""

import errno
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from loaderbench.errors import Refused, check_size, unreadable


def write_atomically(path: Path, content: bytes) -> None:
    """Replace ``path``, so that a reader or a crash finds either the old content or the new."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():  # such as /dev/null, which a rename would destroy
        path.write_bytes(content)
        return
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_whole(path: str, limit: int, opened: Callable[[], object] | None = None) -> bytes:
    """Read a sample's file in four system calls, half of what ``open().read()`` makes."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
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
