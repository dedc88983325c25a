"""Conversions: of a whole dataset for ``convert``, and of the measured samples for a run."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from loaderbench import machine
from loaderbench.backends import manifest as manifests
from loaderbench.backends.files import FileSource
from loaderbench.backends.manifest import Manifest
from loaderbench.case import Case
from loaderbench.data import staging
from loaderbench.data.convert import Conversion, refuse_inside
from loaderbench.data.dataset import GenericDataset
from loaderbench.data.index import Index, build_index, concerns
from loaderbench.data.verify import verify
from loaderbench.decoders.options import Options
from loaderbench.errors import DataError, UsageError, printable
from loaderbench.payload import Array
from loaderbench.results import units
from loaderbench.studies.console import Console


def work_dir(case: Case) -> Path:
    return Path(case.work_dir).expanduser().absolute() if case.work_dir else user_cache_path("loaderbench") / "stores"


def folders_of(index: Index) -> FileSource:
    if not isinstance(index.source, FileSource):
        raise UsageError(
            f"{printable(index.source.root)} is a {index.source.backend} store already. "
            "To convert to another backend, give the folders that it was made from."
        )
    return index.source


def _write(
    conversion: Conversion, folder: Path, fingerprint: str, jobs: int, console: Console, beat: Callable[[], object]
) -> Manifest:
    estimate = conversion.estimated_bytes()
    console.remark(f"Writing about {units.size(estimate)} to {folder} ({machine.file_system(str(folder))})")
    with console.bar(f"Converting to {conversion.backend}", len(conversion.rows), "samples") as bar:
        return conversion.write(folder, fingerprint, estimate, jobs, lambda samples: (bar.update(samples), beat()))


def index_folders(case: Case, console: Console) -> Index:
    with console.bar("Indexing", unit="files") as bar:
        index = build_index(case.data, case.annotations, case.missing, bar.update)
    for concern in concerns(index.found, case.missing):
        console.remark(f"Warning: {concern}")
    return index


def convert_all(index: Index, case: Case, folder: Path, jobs: int, check: bool, console: Console) -> Manifest:
    source = folders_of(index)
    refuse_inside(folder, source.root, "--to")
    options = Options("fast", case.sample_rate, case.channels, case.max_sample_bytes)
    conversion = Conversion(source, np.arange(len(source.keys)), case.backend, options, case.on_error, case.shard_bytes)
    if folder.exists() and not {manifests.NAME, manifests.STAGING} & set(os.listdir(folder)):
        staging.require_empty(folder)  # before even a lock file is put there
    with staging.claimed(folder):
        with console.bar("Checking the source", len(source.keys), "samples") as bar:
            fingerprint = conversion.fingerprint(bar.update)
        manifest = manifests.read(folder)
        if manifest is None:
            manifest = _write(conversion, folder, fingerprint, jobs, console, lambda: None)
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
    subject = (source.root, case.annotations, case.missing, case.on_error, case.shard_bytes, case.seed, len(rows))
    family = f"{case.backend}-{hashlib.sha256(ascii(subject).encode()).hexdigest()[:10]}"
    fingerprint = conversion.fingerprint(beat)
    folder = work_dir(case) / f"{family}-{fingerprint[:10]}"
    with staging.claimed(folder, beat):
        if manifests.KEYS in os.listdir(folder):
            try:
                build_index(folder, (), "keep")
            except DataError as error:
                raise DataError(f"{error} To do so, remove that folder.") from None
            console.remark(f"Reusing {folder}")
        else:
            _write(conversion, folder, fingerprint, machine.usable_cpus(), console, beat)
    for outdated in set(folder.parent.glob(f"{family}-*")) - {folder}:
        _remove_store(outdated)
    return str(folder)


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
