"""Converting into object storage, which has no locks and no renames.

A marker object claims the prefix for one fingerprint. Conversions with that same fingerprint write the same
objects, so they may race or repeat; any other is refused. The manifest goes last, and only the marker is ever
deleted.
"""

import contextlib
import tempfile
from pathlib import Path

from loaderbench.catalog.base import Tick
from loaderbench.errors import UsageError, printable, some
from loaderbench.io import remote
from loaderbench.stores import manifest as manifests
from loaderbench.stores import staging
from loaderbench.stores.convert import Conversion, Written, written
from loaderbench.stores.manifest import Manifest
from loaderbench.system.threads import in_parallel

_SAMPLES_BETWEEN_UPLOADS = 64  # looking for finished shards lists the folder, which is too slow for every sample
_UPLOAD_THREADS = 8


def claim(url: str, fingerprint: str) -> None:
    marker = f"{url}/{manifests.STAGING}"
    try:
        names = [entry.name for entry in next(remote.listing(url))]
    except FileNotFoundError:
        names = []
    if names and manifests.STAGING not in names:
        raise UsageError(f"{printable(url)} already holds {some(names)}. Give a prefix that is not in use.")
    if not names:
        with contextlib.suppress(FileExistsError):
            remote.create(marker, fingerprint.encode())
    if remote.read(marker) != fingerprint.encode():
        raise UsageError(f"A conversion of other data or settings has begun in {printable(url)}. Give another prefix.")


class _Uploader:
    """An uploader sends each shard as soon as the next has begun, so the local disk holds only a few."""

    def __init__(self, folder: Path, url: str, tick: Tick) -> None:
        self._folder, self._url, self._tick, self._samples = folder, url, tick, 0
        self.sent: list[Written] = []

    def send(self, paths: list[Path]) -> None:
        def upload(path: Path) -> None:
            remote.upload(path, f"{self._url}/{path.relative_to(self._folder)}")
            path.unlink()

        for _ in in_parallel(upload, paths, _UPLOAD_THREADS):
            self._tick(0)

    def tick(self, samples: int) -> None:
        self._tick(samples)
        self._samples += samples
        if self._samples % _SAMPLES_BETWEEN_UPLOADS == 0:
            finished = sorted([*self._folder.glob("shard-*"), *self._folder.glob("samples/*/*")])[:-1]
            self.sent += map(written, finished)
            self.send(finished)


def write(conversion: Conversion, url: str, fingerprint: str, jobs: int, tick: Tick, scratch: Path) -> Manifest:
    claim(url, fingerprint)
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="upload-", dir=scratch) as name:
        uploader = _Uploader(folder := Path(name), url, tick)
        manifest = conversion.stage(folder, fingerprint, jobs, uploader.tick, uploader.sent)
        uploader.send([path for path in staging.files_below(folder) if path.name != manifests.NAME])
        uploader.send([folder / manifests.NAME])
    with contextlib.suppress(FileNotFoundError):
        remote.remove(f"{url}/{manifests.STAGING}")
    return manifest
