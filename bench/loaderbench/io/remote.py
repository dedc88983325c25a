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

from loaderbench.errors import Refused, StorageError, UsageError, lacks_descriptors, printable
from loaderbench.io import s3
from loaderbench.tally import Tally

T = TypeVar("T")

_ATTEMPTS = 8  # the pauses between them add up to about 3 s
_CREDENTIAL_ATTEMPTS = 4
PATIENCE, _USUAL_PATIENCE = "LOADERBENCH_THROTTLE_SECONDS", 120  # a variable, so that spawned workers get it too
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


def _is_throttling(error: Exception) -> bool:
    """s3fs reports a server that asks us to slow down as busy."""
    return (
        error.status in (429, 503) if isinstance(error, s3.BadStatus) else getattr(error, "errno", None) == errno.EBUSY
    )


def _pause(attempt: int) -> None:
    longest = min(_FIRST_PAUSE * 2 ** min(attempt, _ATTEMPTS), _LONGEST_PAUSE)
    time.sleep(random.SystemRandom().uniform(0.5, 1) * longest)  # at random, or all workers would come back together


def _attempt(url: str, send: Callable[[Any, str], T], tally: Tally | None) -> T:
    system, path = _client(url)
    if url.startswith("s3://"):
        system.getter.prepare(system)  # before the clock, since the first time would distort a request's latency
    began = time.perf_counter()
    try:
        return send(system, path)
    finally:
        if tally:
            tally.request_seconds.append(time.perf_counter() - began)


def _final_error(url: str, error: Exception, failures: int) -> Exception | None:
    """What to raise for a request that has failed so many times; None if it is worth sending again."""
    cause = f"HTTP {error.status}" if isinstance(error, s3.BadStatus) else type(error).__name__
    if isinstance(error, Refused | UsageError):
        return error
    if isinstance(error, FileNotFoundError | FileExistsError | IsADirectoryError):
        code = errno.EEXIST if isinstance(error, FileExistsError) else errno.ENOENT
        return OSError(code, os.strerror(code), url)
    if lacks_descriptors(error):
        return OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if cause in _BAD_SETTINGS:
        return StorageError(
            f"Cannot ask for {printable(url)} ({cause}). Check the bucket's name, AWS_PROFILE, the region "
            "and AWS_ENDPOINT_URL."
        )
    if "SSL" in cause or "Certificate" in cause:
        advice = "If the server's certificate is your own, name it in AWS_CA_BUNDLE or REQUESTS_CA_BUNDLE."
    else:
        advice = "Check that the server is up, and that AWS_ENDPOINT_URL names it."
    if isinstance(error, PermissionError) or "Credential" in cause:
        # A metadata service that did not answer in time looks the same as having no credentials, so ask it again.
        anonymous = url.startswith("s3://") and _client(url)[0].getter.is_anonymous
        if anonymous:
            _clients.pop((os.getpid(), "s3"), None)
        if failures < _CREDENTIAL_ATTEMPTS and (anonymous or "Credential" in cause):
            return None
        return StorageError(
            f"Access to {printable(url)} is denied ({'no credentials were found' if anonymous else cause}). Check your "
            "credentials: AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if failures < _ATTEMPTS:
        return None
    return StorageError(f"No answer for {printable(url)} in {_ATTEMPTS} attempts ({cause}). {advice}")


def _request(url: str, send: Callable[[Any, str], T], tally: Tally | None = None) -> T:
    """Send a request until it is answered: a few times, or for as long as the patience with throttling lasts."""
    began, attempt, failures = time.monotonic(), 0, 0
    while True:
        try:
            return _attempt(url, send, tally)
        except Exception as error:
            if not _is_throttling(error):
                failures += 1
                if final := _final_error(url, error, failures):
                    raise final from None
            elif (waited := time.monotonic() - began) + _LONGEST_PAUSE > float(
                os.environ.get(PATIENCE, _USUAL_PATIENCE)
            ):
                raise StorageError(
                    f"The server is throttling requests: it has put off {printable(url)} for {waited:.0f} s. "
                    "Use fewer workers, or a store of shards, which needs fewer requests. "
                    "In a run, --timeout is how long to wait."
                ) from None
        _pause(attempt)
        attempt += 1
        if tally:
            tally.retries += 1


def read(url: str, tally: Tally | None = None, span: tuple[int, int] | None = None, limit: int | None = None) -> bytes:
    """An object, or the ``span`` of its bytes. S3 refuses one over ``limit`` before fetching it."""

    def send(system: Any, path: str) -> bytes:
        is_s3 = url.startswith("s3://")
        if is_s3 and (content := system.getter.get(path, span, limit)) is not None:
            return bytes(content)
        start, end = span or (None, None)
        content = system.cat_file(path, start=start, end=end)
        if is_s3 and tally:
            tally.slow_requests += 1
        return bytes(content)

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
