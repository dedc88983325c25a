"""A file server with known limits and a cache of its own, as a read-only FUSE mount of a made-up corpus.

MOUNT/wavs has WAV files that take no disk. Each first read of one waits, and is added to a log. It needs libfuse 2.
"""

import argparse
import contextlib
import errno
import os
import re
import stat
import struct
import subprocess
import sys
import threading
import time
import zlib

_RATE = 16000


@contextlib.contextmanager
def mounted(folder, script=__file__, **options):
    """``options`` are the flags below, which another ``script`` must share."""
    folder.mkdir(exist_ok=True)
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    with subprocess.Popen([sys.executable, script, folder, *flags]) as process:
        try:
            while not os.path.ismount(folder):
                assert process.poll() is None, "the file server did not start"
                time.sleep(0.05)
            yield folder
        finally:
            subprocess.run(["fusermount", "-uz", folder], check=False)
            process.kill()


class Turnstile:
    """Lets so many units pass in a second, over all threads."""

    def __init__(self, rate):
        self._rate, self._busy_until, self._lock = rate, 0.0, threading.Lock()

    def seconds_to_wait(self, units):
        if not self._rate:
            return 0
        with self._lock:
            now = time.monotonic()
            self._busy_until = max(self._busy_until, now) + units / self._rate
            return self._busy_until - now


def _serve(options):
    import fuse

    opens, transfer, cached = Turnstile(options.opens_per_s), Turnstile(options.mb_per_s * 1e6), set()
    log = os.open(options.log or os.devnull, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def size_of(path):
        if not (found := re.fullmatch(r"/wavs/(\d{7})\.wav", path)) or int(found[1]) >= options.files:
            raise fuse.FuseOSError(errno.ENOENT)
        stretch = 1 + options.spread * (zlib.crc32(path.encode()) / 2**31 - 1)
        return 44 + 2 * int(options.seconds * stretch * _RATE)

    class Corpus(fuse.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            if path in ("/", "/wavs"):
                return {"st_mode": stat.S_IFDIR | 0o555}
            return {"st_mode": stat.S_IFREG | 0o444, "st_size": size_of(path), "st_nlink": 1}

        def readdir(self, path, fh):
            if path == "/":
                return ["wavs"]
            return ((f"{number:07d}.wav", {"st_mode": stat.S_IFREG}, 0) for number in range(options.files))

        def open(self, path, flags):
            os.write(log, f"open {path}\n".encode())
            time.sleep(opens.seconds_to_wait(1))
            return 0

        def read(self, path, size, offset, fh):
            total = size_of(path)
            header = struct.pack(
                "<4sI8sIHHIIHH4sI",
                b"RIFF",
                total - 8,
                b"WAVEfmt ",
                16,
                1,
                1,
                _RATE,
                2 * _RATE,
                2,
                16,
                b"data",
                total - 44,
            )
            content = header[offset : offset + size].ljust(max(min(size, total - offset), 0), b"\1")
            if path not in cached:
                cached.add(path)
                os.write(log, f"miss {path}\n".encode())
                time.sleep(options.miss_ms / 1000)
            time.sleep(transfer.seconds_to_wait(len(content)))
            return content

    fuse.FUSE(Corpus(), options.mount, foreground=True, ro=True, kernel_cache=True, attr_timeout=60, entry_timeout=60)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mount")
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, default=4, help="of a clip, on average")
    parser.add_argument("--spread", type=float, default=0, help="the share by which clips are longer or shorter")
    parser.add_argument("--miss-ms", type=float, default=0)
    parser.add_argument("--opens-per-s", type=float, default=0)
    parser.add_argument("--mb-per-s", type=float, default=0)
    parser.add_argument("--log")
    _serve(parser.parse_args())
