"""Conversions: of a whole dataset for ``convert``, and of the measured samples for a run."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from loaderbench.catalog.files import FileSource
from loaderbench.catalog.index_file import saved_index
from loaderbench.catalog.join import Index, build_index, concerns
from loaderbench.codecs.options import Options
from loaderbench.errors import DataError, UsageError, printable
from loaderbench.harness.case import Case, changed
from loaderbench.harness.runner.console import Console
from loaderbench.harness.runner.indexing import mount_of
from loaderbench.io import remote
from loaderbench.io.local import stamps
from loaderbench.loading.dataset import GenericDataset
from loaderbench.reports import units
from loaderbench.stores import manifest as manifests
from loaderbench.stores import not_remote, staging, upload
from loaderbench.stores.convert import Conversion, refuse_inside
from loaderbench.stores.manifest import Manifest
from loaderbench.stores.verify import verify
from loaderbench.system import machine
from loaderbench.tally import Array

_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


def store_dir(case: Case) -> str:
    """Where a run's repacked copies go: a folder or a URL."""
    return remote.absolute(case.work_dir or user_cache_path("loaderbench") / "stores")


def work_dir(case: Case) -> Path:
    """The same, for what has to be on a disk."""
    return Path(store_dir(changed(case, work_dir=None) if remote.is_url(case.work_dir) else case))


def folders_of(index: Index) -> FileSource:
    if not isinstance(index.source, FileSource):
        raise UsageError(
            f"{printable(index.source.root)} is a {index.source.backend} store already. "
            "To convert to another backend, give the folders that it was made from."
        )
    return index.source


def _jobs(source: FileSource) -> int:
    return max(machine.usable_cpus(), 16 if remote.is_url(source.root) else 1)


def _write(
    conversion: Conversion,
    case: Case,
    target: str,
    fingerprint: str,
    jobs: int | None,
    console: Console,
    beat: Callable[[], object],
) -> Manifest:
    estimate, jobs, is_url = conversion.estimated_bytes(), jobs or _jobs(conversion.source), remote.is_url(target)
    console.remark(
        f"Writing about {units.size(estimate)} to {target}" + ("" if is_url else f" ({machine.file_system(target)})")
    )
    with console.bar(f"Converting to {conversion.backend}", len(conversion.rows), "samples") as bar:

        def tick(samples: int) -> None:
            bar.update(samples)
            beat()

        if is_url:
            return upload.write(conversion, target, fingerprint, jobs, tick, work_dir(case))
        return conversion.write(Path(target), fingerprint, estimate, jobs, tick)


@contextlib.contextmanager
def _existing(target: str, waiting: Callable[[], object] | None = None) -> Iterator[Manifest | None]:
    """Hold the target, as far as its storage allows, and give the store that is there already."""
    if remote.is_url(target):
        yield manifests.read(target) if stamps([f"{target}/{manifests.NAME}"]) != [None] else None
    else:
        with staging.claimed(Path(target), waiting):
            yield manifests.read(target)


def index_folders(case: Case, console: Console) -> Index:
    with console.bar("Indexing", unit="files") as bar:
        request = (case.data, case.annotations, case.missing, bar.update)
        index = saved_index(Path(case.index), *request, console.remark) if case.index else build_index(*request)
    for concern in concerns(index.found, case.missing):
        console.remark(f"Warning: {concern}")
    return index


def convert_all(index: Index, case: Case, folder: str, jobs: int | None, check: bool, console: Console) -> Manifest:
    source = folders_of(index)
    refuse_inside(folder, source.root, "--to")
    options = Options("fast", case.sample_rate, case.channels, case.max_sample_bytes)
    conversion = Conversion(source, np.arange(len(source.keys)), case.backend, options, case.on_error, case.shard_bytes)
    if remote.is_url(folder) and (problem := not_remote(case.backend)):
        raise UsageError(f"Cannot write {case.backend} to {printable(folder)}. {problem}")
    if os.path.exists(folder) and not {manifests.NAME, manifests.STAGING} & set(os.listdir(folder)):
        staging.require_empty(Path(folder))  # before even a lock file is put there
    with _existing(folder) as manifest:
        with console.bar("Checking the source", len(source.keys), "samples") as bar:
            fingerprint = conversion.fingerprint(bar.update)
        if manifest is None:
            manifest = _write(conversion, case, folder, fingerprint, jobs, console, lambda: None)
        elif manifest.fingerprint == fingerprint:
            console.remark(f"{folder} is up to date.")
        else:
            raise UsageError(
                f"{printable(folder)} holds a store of other data or settings. Remove it, or give another folder."
            )
    store = build_index(folder, (), "keep")
    if check:
        exact = options if case.sample_rate else Options(channels="keep", max_sample_bytes=case.max_sample_bytes)
        with console.bar("Verifying", manifest.samples, "samples") as bar:
            verify(GenericDataset._over(store, exact), GenericDataset._over(index, exact), bar.update)
    return manifest


def convert_subset(index: Index, rows: Array, case: Case, console: Console, beat: Callable[..., object]) -> str:
    """The folder of a store that holds ``rows``. One from an earlier run is reused if its source is unchanged."""
    source = folders_of(index)
    options = Options(max_sample_bytes=case.max_sample_bytes)  # not resampled: every row does that as it reads
    conversion = Conversion(source, np.sort(rows), case.backend, options, case.on_error, case.shard_bytes)
    # Hosts with copies of their own get different fingerprints, and must not take each other's for outdated.
    device = socket.gethostname() if mount_of([source.root])[0] in _LOCAL_DISKS else ""
    subject = (
        device,
        source.root,
        case.annotations,
        case.missing,
        case.on_error,
        case.shard_bytes,
        case.seed,
        len(rows),
    )
    family = f"{case.backend}-{hashlib.sha256(ascii(subject).encode()).hexdigest()[:10]}"
    fingerprint = conversion.fingerprint(beat)
    folder = f"{store_dir(case)}/{family}-{fingerprint[:10]}"
    with _existing(folder, beat) as manifest:
        if manifest:
            console.remark(f"Reusing {folder}")
        else:
            _write(conversion, case, folder, fingerprint, None, console, beat)
    if not remote.is_url(folder):
        for outdated in set(work_dir(case).glob(f"{family}-*")) - {Path(folder)}:
            _remove_store(outdated)
    return folder


def _remove_store(folder: Path) -> None:
    """Remove what the manifest lists. Anything else that is found there stays."""
    with contextlib.suppress(OSError, DataError):
        if manifest := manifests.read(folder):
            store = build_index(folder, (), "keep").source
            names = [*manifest.sizes, manifests.NAME, staging.LOCK]
            for path in {*store.files(np.arange(manifest.samples)), *(str(folder / name) for name in names)}:
                Path(path).unlink(missing_ok=True)
            for parent, _, _ in os.walk(folder, topdown=False):
                os.rmdir(parent)
