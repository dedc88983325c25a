"""FTP and SFTP, where a file system is one connection: it serves one thread at a time, and stays broken once lost."""

import contextlib
import ftplib
import math
import threading
from collections.abc import Iterator
from typing import Any

from loaderbench.errors import Refused, check_size
from loaderbench.io.client import READ_SECONDS, Client, Entry, Page, Span, timed
from loaderbench.io.failures import failure_of

_CONNECTIONS = 4  # for each process, since servers allow few


class Sessions(Client):
    has_timeouts = True

    def __init__(self, url: str, parent: Client | None) -> None:
        super().__init__(url, parent)
        self._free = threading.Semaphore(_CONNECTIONS)
        self._idle: list[Any] = []

    def _close(self, system: Any) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _system(self) -> Iterator[Any]:
        with self._free:
            try:
                system = self._idle.pop()
            except IndexError:
                system = self._open()
            try:
                yield system
            except BaseException as error:
                if isinstance(error, Refused) or (isinstance(error, Exception) and failure_of(error).kind == "missing"):
                    self._idle.append(system)
                else:
                    self._close(system)
                raise
            self._idle.append(system)


class Sftp(Sessions):
    access_advice = "Check the URL's user, and that your SSH agent or ~/.ssh has a key that the server accepts."

    def _open(self, **defaults: Any) -> Any:
        system = super()._open(timeout=READ_SECONDS, banner_timeout=READ_SECONDS, auth_timeout=READ_SECONDS)
        system.ftp.get_channel().settimeout(READ_SECONDS)
        return system

    def _close(self, system: Any) -> None:
        system.client.close()


class Ftp(Sessions):
    """Reads with ftplib itself: fsspec lists a folder to open a file in it, and calls any error a missing file."""

    access_advice = 'Check the URL\'s user. Give a password as FSSPEC_FTP=\'{"password": "..."}\'.'

    def _open(self, **defaults: Any) -> Any:
        return super()._open(timeout=READ_SECONDS)

    def _close(self, system: Any) -> None:
        system.ftp.close()

    def _size(self, system: Any, path: str) -> int:
        system.ftp.voidcmd("TYPE I")
        return int(system.ftp.size(path))

    def _read(self, system: Any, path: str, span: Span | None, limit: int | None) -> bytes:
        size = self._size(system, path)
        start, end = span or (0, math.inf)
        if (wanted := int(min(end, size)) - start) <= 0:
            return b""
        if limit is not None:
            check_size(wanted, limit)
        try:
            connection = system.ftp.transfercmd(f"RETR {path}", start or None)
        except ftplib.error_perm as error:
            raise (PermissionError() if str(error).startswith("550") else error) from None  # the file has a size
        with connection, connection.makefile("rb") as stream:
            content: bytes = stream.read(wanted + (start + wanted == size))  # at the file's end, let the server close
        with contextlib.suppress(ftplib.error_temp):  # FTP has no end of a range, so the transfer was broken off
            system.ftp.voidresp()
        if len(content) < wanted:
            raise EOFError
        return content[:wanted]

    def stamp(self, url: str) -> tuple[int, str]:
        with self._system() as system, timed():
            size = self._size(system, path := self._path(url))
            try:
                return size, system.ftp.sendcmd(f"MDTM {path}")
            except ftplib.error_perm:  # the server lacks the command
                return size, ""

    def page(self, url: str, recursive: bool, token: str) -> Page:
        with self._system() as system:
            system.ftp.cwd(self._path(url))  # some servers give an empty listing of a missing folder
            try:
                found = list(system.ftp.mlsd())
            except ftplib.error_perm:  # the server lacks the command
                from fsspec.implementations.ftp import _mlsd2

                found = _mlsd2(system.ftp)
        return Page(
            [
                Entry(f"{name}/", 0) if facts["type"] == "dir" else Entry(name, int(facts.get("size", 0)))
                for name, facts in found
                if facts["type"] not in ("cdir", "pdir") and name not in (".", "..")
            ]
        )
