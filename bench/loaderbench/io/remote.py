"""Files behind a URL, through fsspec. Clients are opened in the process that uses them.

No message from here quotes a library's own, which could hold the endpoint or a credential.
"""

import errno
import io
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from loaderbench.errors import Refused, StorageError, UsageError, printable
from loaderbench.io import s3
from loaderbench.tally import Tally

T = TypeVar("T")

_ATTEMPTS = 8  # the pauses between them add up to about 3 s
_FIRST_PAUSE, _LONGEST_PAUSE = 0.04, 1.5  # seconds; each pause is twice the last
THREADS = 16  # for many small requests: enough to hide a server's latency
_BAD_SETTINGS = ("ParamValidationError", "ProfileNotFound", "InvalidRegionError", "ValueError")
_clients: dict[tuple[int, str], Any] = {}


class Entry(NamedTuple):
    name: str  # below the folder that was listed; that of a folder ends in "/"
    size: int


def is_url(root: object) -> bool:
    return isinstance(root, str) and not root.startswith("/") and bool(re.match(r"[A-Za-z][\w+.-]+://", root))


def absolute(root: str | os.PathLike[str]) -> str:
    root = os.fspath(root)
    if not is_url(root):
        return os.path.abspath(os.path.expanduser(root))
    if re.match(r"[^/]*//([^/]*|[^/]*:.*)@", root) or "?" in root:
        raise UsageError("A URL must not hold credentials or a query, since results record it. Use the AWS settings.")
    return root.rstrip("/")


def _client(url: str) -> tuple[Any, str]:
    """The file system, and the path that it knows the URL by."""
    protocol, _, path = url.partition("://")
    if (key := (os.getpid(), protocol)) not in _clients:
        try:
            import fsspec

            parents = _clients.get((os.getppid(), protocol))
            _clients.setdefault(key, s3.file_system(parents) if protocol == "s3" else fsspec.filesystem(protocol))
        except (ImportError, ValueError) as error:
            remedy = "Install the extra loaderbench[s3]: pip install s3fs" if protocol == "s3" else str(error)
            raise UsageError(f"Cannot open {printable(protocol)}:// URLs. {remedy}") from None
    return _clients[key], path if protocol == "s3" else _clients[key]._strip_protocol(url)


def _lacks_descriptors(error: BaseException | None) -> bool:
    return error is not None and (getattr(error, "errno", None) == errno.EMFILE or _lacks_descriptors(error.__cause__))


def _request(url: str, send: Callable[[Any, str], T], tally: Tally | None = None) -> T:
    """Send a request until it is answered, a bounded number of times."""
    system, path = _client(url)
    for attempt in range(_ATTEMPTS):
        if attempt:
            time.sleep(random.SystemRandom().uniform(0.5, 1) * min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))
        began = time.perf_counter()
        try:
            if url.startswith("s3://"):
                system.getter.prepare(system)
                began = time.perf_counter()  # the first preparation would distort this request's latency
            return send(system, path)
        except Refused:
            raise
        except (FileNotFoundError, FileExistsError, IsADirectoryError) as error:
            code = errno.EEXIST if isinstance(error, FileExistsError) else errno.ENOENT
            raise OSError(code, os.strerror(code), url) from None
        except Exception as error:
            cause = f"HTTP {error.status}" if isinstance(error, s3.BadStatus) else type(error).__name__
            if _lacks_descriptors(error):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from None
            if cause in _BAD_SETTINGS:
                raise StorageError(
                    f"Cannot ask for {printable(url)} ({cause}). Check the bucket's name, AWS_PROFILE, the region "
                    "and AWS_ENDPOINT_URL."
                ) from None
            if isinstance(error, PermissionError) or "Credential" in cause:
                raise StorageError(
                    f"Access to {printable(url)} is denied ({cause}). Check your credentials: AWS_PROFILE, or "
                    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                ) from None
        finally:
            if tally:
                tally.request_seconds.append(time.perf_counter() - began)
                if attempt:
                    tally.retries += 1
    raise StorageError(
        f"No answer for {printable(url)} in {_ATTEMPTS} attempts ({cause}). Check that the server is up, and that "
        "AWS_ENDPOINT_URL names it."
    )


def read(url: str, tally: Tally | None = None, span: tuple[int, int] | None = None, limit: int | None = None) -> bytes:
    """An object, or the ``span`` of its bytes. S3 refuses one over ``limit`` before fetching it."""

    def send(system: Any, path: str) -> bytes:
        content = system.getter.get(path, span, limit) if url.startswith("s3://") else None
        return bytes(system.cat_file(path, *(span or ()))) if content is None else content

    return _request(url, send, tally)


def listing(url: str, recursive: bool = False) -> Iterator[list[Entry]]:
    """What is below ``url``, a page at a time."""
    if url.startswith("s3://"):
        token: str | None = ""
        while token is not None:
            entries, token = _request(url, partial(s3.page, recursive=recursive, token=token))
            yield [Entry(*entry) for entry in entries]
        return

    def send(system: Any, path: str) -> list[Entry]:
        found = system.find(path, detail=True).values() if recursive else system.ls(path, detail=True)
        entries = []
        for each in found:
            name = each["name"][len(path) :].strip("/")
            entries.append(Entry(f"{name}/" if each["type"] == "directory" else name, each.get("size") or 0))
        return entries

    yield _request(url, send)


def names_after(places: list[tuple[str, str]], count: int) -> list[list[str]]:
    """For each folder's URL and a name in it, the ``count`` names that follow. Only S3 can list from the middle."""

    def names(place: tuple[str, str]) -> list[str]:
        return _request(place[0], partial(s3.names_after, after=place[1], count=count))

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(names, places))


def stamps(urls: list[str]) -> list[tuple[int, str] | None]:
    """Each object's size and a mark of its version; None for one that is not there."""

    def stamp(url: str) -> tuple[int, str] | None:
        try:
            info = _request(url, lambda system, path: system.info(path))
        except OSError:
            return None
        return info["size"], str(
            next((info[name] for name in ("ETag", "etag", "mtime", "created") if name in info), "")
        )

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(stamp, urls))


def _with_parent(system: Any, path: str) -> str:
    if "s3" not in system.protocol:  # there, this would make the bucket
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
    return path


def upload(file: Path, url: str) -> None:
    _request(url, lambda system, path: system.put_file(str(file), _with_parent(system, path)))


def create(url: str, content: bytes) -> None:
    """Write an object, or raise FileExistsError."""
    _request(url, lambda system, path: system.pipe_file(_with_parent(system, path), content, mode="create"))


def remove(url: str) -> None:
    _request(url, lambda system, path: system.rm_file(path))


class RangeReader(io.RawIOBase):
    """An object as a seekable file. Every read is a request, so wrap it in a buffer."""

    def __init__(self, url: str, size: int, tally: Tally) -> None:
        self._url, self._size, self._tally, self._at = url, size, tally, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = int(offset) + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        end = min(self._at + len(buffer), self._size)
        content = read(self._url, self._tally, (self._at, end)) if end > self._at else b""
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)
