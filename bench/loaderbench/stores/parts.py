"""A store of shards that is written in parts, so that ranks can share the work and a rerun can keep what is done.

A part is a fixed stretch of rows, about one shard's worth, converted as a small store of its own. Its shards go
straight to their place, and then a receipt says that it is done. The receipts also hold its keys, sizes and
checksums, which are put together at the end. The manifest comes last, so the store opens only when it is whole.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from loaderbench.catalog.base import Tick
from loaderbench.errors import UsageError, WriteError, printable
from loaderbench.io import remote
from loaderbench.io.files import exists, read_bytes, stamps, write_atomically
from loaderbench.stores import lookup, staging, upload
from loaderbench.stores import manifest as manifests
from loaderbench.stores.convert import Conversion, NothingRead, written
from loaderbench.stores.manifest import Manifest
from loaderbench.system.threads import in_parallel

_FOLDER = f"{manifests.DRAFTS}/.parts"
_WORTHWHILE_BYTES = 2**30  # a smaller store is quickly written again
_SHARD_SLACK = 2  # a part's size is estimated; it is split only if it comes to this many times a shard's


class Division(msgspec.Struct):
    """How a conversion is divided into parts. A rerun keeps the division, however many ranks it has."""

    target: str
    fingerprint: str
    rows: int
    rows_a_part: int
    began: float

    @property
    def parts(self) -> range:
        return range(-(-self.rows // self.rows_a_part))

    def receipt(self, part: int) -> str:
        return f"{self.target}/{_FOLDER}/{part:06d}"


class _Receipt(msgspec.Struct):
    manifest: Manifest  # with the names that its shards have in the store; of no samples, if none could be read
    small_files: dict[str, bytes]


def _division_file(target: str) -> str:
    return f"{target}/{_FOLDER}/plan.json"


def are_worthwhile(conversion: Conversion, target: str, estimate: int) -> bool:
    return lookup(conversion.backend).sharded and (estimate > _WORTHWHILE_BYTES or exists(_division_file(target)))


def _put(file: Path, path: str) -> None:
    if remote.is_url(path):
        remote.upload(file, path)
    else:
        file.replace(path)


@contextlib.contextmanager
def _draft(target: str, scratch: Path) -> Iterator[Path]:
    """A folder for a draft, on the target's disk if it has one, so that its files can be renamed into place."""
    folder = scratch if remote.is_url(target) else Path(target, _FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="draft-", dir=folder) as name:
        yield Path(name)


def begin(conversion: Conversion, target: str, fingerprint: str, estimate: int) -> Division:
    """Divide a conversion into parts, or take up an earlier division. Only the process that holds the target may."""
    if remote.is_url(target):
        upload.claim(target, fingerprint)
    if exists(path := _division_file(target)):
        division = msgspec.json.decode(read_bytes(path), type=Division)
        if division.fingerprint != fingerprint:
            raise UsageError(
                f"{printable(target)} holds an unfinished store of other data or settings. Remove it, or give another."
            )
        for draft in Path(target, _FOLDER).glob("draft-*"):  # of a run that was killed
            shutil.rmtree(draft, ignore_errors=True)
        return msgspec.structs.replace(division, target=target, began=time.time())
    rows = len(conversion.source)
    division = Division(
        target, fingerprint, rows, max(1, conversion.shard_bytes * rows // max(estimate, 1)), time.time()
    )
    if remote.is_url(target):
        remote.create(path, msgspec.json.encode(division))
    else:
        conversion.require_room(Path(target), estimate)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(path), msgspec.json.encode(division))
    return division


def _read_receipt(division: Division, part: int) -> _Receipt | None:
    try:
        return msgspec.msgpack.decode(read_bytes(division.receipt(part)), type=_Receipt)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _is_done(division: Division, part: int) -> bool:
    if (receipt := _read_receipt(division, part)) is None:
        return False
    sizes = receipt.manifest.sizes
    return [stamp and stamp.size for stamp in stamps([f"{division.target}/{name}" for name in sizes])] == [
        *sizes.values()
    ]


def _write_part(conversion: Conversion, division: Division, part: int, draft: Path, jobs: int, tick: Tick) -> _Receipt:
    try:
        manifest = conversion.stage(draft, division.fingerprint, jobs, tick, [])
    except NothingRead as error:
        nothing = {"samples": 0, "annotations": {}, "layout": {}, "sizes": {}, "file_count": 0, "bytes": 0}
        empty = {"backend": conversion.backend, "fingerprint": "", "seconds": 0, "unreadable": error.unreadable}
        return _Receipt(msgspec.convert(nothing | empty, Manifest), {})
    shards = dict.fromkeys(shard["file"] for shard in manifest.layout["shards"])
    names = {old: f"shard-{part:06d}-{number}{Path(old).suffix}" for number, old in enumerate(shards)}
    small_files = {name: (draft / name).read_bytes() for name in manifest.sizes if name not in names}
    for old, new in names.items():
        _put(draft / old, f"{division.target}/{new}")
    for shard in manifest.layout["shards"]:
        shard["file"] = names[shard["file"]]
    manifest.sizes = {new: manifest.sizes[old] for old, new in names.items()}
    manifest.digests = {new: manifest.digests[old] for old, new in names.items()}
    return _Receipt(manifest, small_files)


def write(
    conversion: Conversion, division: Division, rank: int, ranks: int, jobs: int, tick: Tick, scratch: Path
) -> None:
    """Write one rank's parts, less those that are done."""
    if not exists(_division_file(division.target)):
        raise UsageError(
            f"This machine does not see {printable(division.target)} as rank 0 does. Give a shared folder."
        )
    for part in division.parts[rank::ranks]:
        rows = np.arange(part * division.rows_a_part, min((part + 1) * division.rows_a_part, division.rows))
        if _is_done(division, part):
            tick(len(rows))
            continue
        small = replace(
            conversion, source=conversion.source.take(rows), shard_bytes=_SHARD_SLACK * conversion.shard_bytes
        )
        with _draft(division.target, scratch) as draft:
            receipt = _write_part(small, division, part, draft, jobs, tick)
            write_atomically(draft / "receipt", msgspec.msgpack.encode(receipt))
            _put(draft / "receipt", division.receipt(part))


def _joined(division: Division, draft: Path, beat: Callable[[], object]) -> Manifest:
    """The manifest of all parts. Their small files are written end to end into ``draft``."""
    whole, unreadable = None, []
    for part, receipt in enumerate(
        in_parallel(lambda part: _read_receipt(division, part), division.parts, remote.THREADS)
    ):
        beat()
        if receipt is None:
            raise WriteError(
                f"Part {part} of {printable(division.target)} is lost. Convert again, which keeps the rest."
            )
        for name, content in receipt.small_files.items():
            with (draft / name).open("ab") as file:
                file.write(content)
        manifest = receipt.manifest
        unreadable += manifest.unreadable
        if whole is None:
            whole = manifest if manifest.samples else None
        elif manifest.samples:
            whole.samples += manifest.samples
            whole.layout["shards"] += manifest.layout["shards"]
            whole.sizes |= manifest.sizes
            whole.digests |= manifest.digests
            whole.repaired += manifest.repaired
    if whole is None:
        raise NothingRead(unreadable)
    whole.unreadable = unreadable
    return whole


def finish(division: Division, beat: Callable[[], object], scratch: Path) -> Manifest:
    """Join the parts into a store. One process calls this, once all parts are done."""
    with _draft(division.target, scratch) as draft:
        manifest = _joined(division, draft, beat)
        small_files = list(map(written, sorted(draft.iterdir())))
        staging.flush(draft, len(small_files))
        for file in small_files:
            manifest.sizes[file.path.name], manifest.digests[file.path.name] = file.size, file.digest
            _put(file.path, f"{division.target}/{file.path.name}")
        manifest.file_count, manifest.bytes = len(manifest.sizes) + 1, sum(manifest.sizes.values())
        manifest.seconds = time.time() - division.began
        write_atomically(draft / manifests.NAME, manifests.serialize(manifest))
        _put(draft / manifests.NAME, f"{division.target}/{manifests.NAME}")
    if remote.is_url(division.target):
        leftovers = [
            *map(division.receipt, division.parts),
            _division_file(division.target),
            f"{division.target}/{manifests.STAGING}",
        ]
        for _ in in_parallel(remote.remove, leftovers, remote.THREADS):
            beat()
    else:
        shutil.rmtree(os.path.join(division.target, _FOLDER), ignore_errors=True)
    return manifest
