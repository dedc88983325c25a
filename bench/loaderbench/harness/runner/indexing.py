"""One index for all ranks: rank 0 lists the folders, and every host checks that it sees the same."""

import copy
import dataclasses
import time
from pathlib import Path

from loaderbench.catalog.index_file import open_index, saved_index
from loaderbench.catalog.join import Index, build_index
from loaderbench.catalog.sharing import check_views, view_of
from loaderbench.errors import DataError, printable
from loaderbench.harness.case import Case
from loaderbench.harness.measure.ranks import Ranks
from loaderbench.harness.runner.console import Console
from loaderbench.io import remote
from loaderbench.results.schema import DatasetInfo
from loaderbench.stores.base import Store
from loaderbench.system import machine

_CHEAP_TO_LIST = 20_000  # samples; up to here each host lists them too, which also finds files that only it has


def mount_of(paths: list[str]) -> tuple[str, str]:
    """The file system and mount point of a sample's files. Through links they may have several."""
    if paths and remote.is_url(paths[0]):
        protocol, _, bucket = paths[0].split("/")[:3]
        return protocol.rstrip(":"), f"{protocol}//{bucket}"
    types, points = zip(*sorted({machine.mount(path) for path in paths[:8]}), strict=True)
    return "+".join(dict.fromkeys(types)), "+".join(points)


def _mapped(path: Path, samples: int, opened: list[Index]) -> bool:
    try:
        opened.append(open_index(path)[0])
    except (OSError, ValueError):
        return False
    return len(opened[0].source.keys) == samples


def _shared(ranks: Ranks, console: Console, case: Case, warnings: list[str]) -> Index:
    built: list[Index] = []

    def build() -> tuple[int, list[str], int]:
        said: list[str] = []
        with console.bar("Indexing", unit="files") as bar:

            def tick(files: int) -> None:
                bar.update(files)
                ranks.watchdog.beat()

            request = (case.data, case.annotations, case.missing, tick)
            built.append(saved_index(Path(case.index), *request, said.append) if case.index else build_index(*request))
        saved = Path(case.index) if case.index and not isinstance(built[0].source, Store) else None
        return len(built[0].source.keys), said, saved.stat().st_mtime_ns if saved else 0

    samples, said, written = ranks.first(f"listing {case.data}", build)
    warnings += said
    if written and case.index:
        path, opened = Path(case.index), list[Index]()
        same = ranks.together(
            "opening the index",
            lambda: path.exists() and path.stat().st_mtime_ns == written and _mapped(path, samples, opened),
        )
        if all(same):
            return opened[0]
    return ranks.first("sharing the index", lambda: built[0])


def _list_again(index: Index, case: Case, ranks: Ranks) -> None:
    keys = build_index(case.data, case.annotations, case.missing, ranks.watchdog.beat).source.keys
    if keys != index.source.keys:
        odd = min(set(keys) ^ set(index.source.keys))
        counts = f"{len(keys):,} samples in {case.data}, where {ranks.hosts[0]} sees {len(index.source.keys):,}"
        raise DataError(printable(f"It sees {counts}; only one has '{odd}'. Give every machine the same dataset."))


def index_for_all(ranks: Ranks, console: Console, case: Case, warnings: list[str]) -> tuple[Index, DatasetInfo]:
    began = time.perf_counter()
    index = _shared(ranks, console, case, warnings)
    seconds, source = time.perf_counter() - began, copy.copy(index.source)
    source.root = remote.absolute(case.data)  # a host may have it mounted elsewhere
    index, samples = dataclasses.replace(index, source=source, folder_times={}), len(source.keys)
    views = ranks.together(f"looking at {case.data}", lambda: view_of(index, ranks.hosts[ranks.rank]))
    check_views(views)
    if len(set(ranks.hosts)) > 1 and samples <= _CHEAP_TO_LIST and not remote.is_url(source.root):
        ranks.together(
            f"listing {case.data}", lambda: _list_again(index, case, ranks) if ranks.rank and ranks.leads_host else None
        )
    file_system, mount_point = mount_of([f"{source.root}/{name}" for name in views[0].sizes])
    sampled = sum(filter(None, views[0].sizes.values())) * samples // views[0].samples
    return index, DatasetInfo(
        data=case.data,
        samples=samples,
        annotations=index.found,
        estimated_bytes=source.manifest.bytes if isinstance(source, Store) else sampled,
        file_system=file_system,
        mount_point=mount_point,
        backend=source.backend,
        index_seconds=seconds,
        index_bytes=source.nbytes,
    )
