"""Where each case reads its samples from: the dataset itself, or a copy of them in another backend."""

from dataclasses import dataclass

import numpy as np

from loaderbench.catalog.files import FileSource
from loaderbench.catalog.join import Index, build_index
from loaderbench.columns import StringArray
from loaderbench.harness.case import Case
from loaderbench.harness.runner import repack
from loaderbench.harness.runner.indexing import mount_of
from loaderbench.harness.runner.session import Session
from loaderbench.io.local import stamps
from loaderbench.loading.plan import Order
from loaderbench.results.schema import Storage
from loaderbench.stores import lookup
from loaderbench.stores.base import Store
from loaderbench.tally import Array

_SAMPLES_SIZED = 256


@dataclass(frozen=True)
class Placement:
    index: Index
    rows: Array  # over all ranks
    copy: bool

    def order(self, case: Case) -> Order:
        return Order.of(self.index.source, case.shard_shuffle == "local", case.bucket and case.engine != "loader")

    def describe(self, case: Case) -> Storage:
        source = self.index.source
        paths = source.files(self.rows[:_SAMPLES_SIZED])
        file_system, mount_point = mount_of(paths)
        if isinstance(source, Store):
            size, files, seconds = source.manifest.bytes, source.manifest.file_count, source.manifest.seconds
            size = size * len(self.rows) // source.manifest.samples  # as for loose files: the measured samples' share
            files = files if len(self.rows) == source.manifest.samples else len(source.files(self.rows))
        else:
            scale, seconds = len(self.rows) / len(self.rows[:_SAMPLES_SIZED]), None
            size = sum(stamp[0] for stamp in stamps(paths) if stamp)
            size, files = round(size * scale), round(len(paths) * scale)
        return Storage(
            path=source.root,
            file_system=file_system,
            mount_point=mount_point,
            copy=self.copy,
            decoded=lookup(source.backend).decoded,
            shuffle=self.order(case).kind if case.shuffle else "none",
            bytes=size,
            files=files,
            shards=None if source.blocks is None else len(source.files(self.rows)),
            conversion_seconds=seconds,
        )


def place(session: Session, case: Case, rows: Array) -> Placement:
    """Each host converts once. Where the work folder is shared, the others find it done."""
    ranks, index = session.ranks, session.data(case).index
    if case.backend == index.source.backend:
        return Placement(index, rows, copy=False)

    def convert() -> str | None:
        return (
            repack.convert_subset(index, rows, case, session.console, ranks.watchdog.beat) if ranks.leads_host else None
        )

    folder = ranks.together(f"converting to {case.backend}", convert)[ranks.neighbours[0]]
    opened: list[Index] = []
    ranks.together(f"opening {folder}", lambda: opened.append(build_index(str(folder), (), "keep")))
    return Placement(opened[0], np.arange(len(opened[0].source.keys)), copy=True)


def unknown_placement(session: Session, case: Case) -> Placement:
    """A user's loader may read any sample of the dataset that was named for it, if one was."""
    index = session.data(case).index if case.indexed else Index(FileSource("", StringArray(), {}), {})
    return Placement(index, np.arange(len(index.source.keys)), copy=False)
