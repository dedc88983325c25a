"""Having the kernel fetch a sample before it is read, wherever its reader locates it."""

import os

from loaderbench.catalog.reader import Reader, close_all


def announce(reader: Reader, row: int, key: str) -> dict[str, int]:
    """Start the fetching without waiting for it. The result is for ``Reader.read_opened``, or else for ``close_all``.

    A file that is all of a field stays open, so that reading it need not find it again.
    """
    opened: dict[str, int] = {}
    try:
        for name, path, start, size in reader.locate(row, key):
            descriptor = opened[name] = os.open(path, os.O_RDONLY)
            if size != 0:  # to the kernel, 0 means the rest of the file
                os.posix_fadvise(descriptor, start, size or 0, os.POSIX_FADV_WILLNEED)
            if size is not None:
                os.close(opened.pop(name))
    except OSError:
        close_all(opened)  # reading the sample will say what is wrong
    return opened
