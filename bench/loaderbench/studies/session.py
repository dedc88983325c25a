"""What the cases of a run share: the ranks, the indexes, and the result as it grows."""

import multiprocessing
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil
import torch

from loaderbench import machine
from loaderbench.backends.store import Store
from loaderbench.case import Case, changed
from loaderbench.data.index import Index, build_index, concerns
from loaderbench.data.sharing import check_views, view_of
from loaderbench.errors import UsageError, WriteError, printable
from loaderbench.measure.environment import environment, this_machine
from loaderbench.measure.launch import ranks_asked_of_accelerate
from loaderbench.measure.ranks import Failure, Ranks
from loaderbench.results.report import describe_dataset
from loaderbench.results.schema import DatasetInfo, Result
from loaderbench.results.storage import save_result
from loaderbench.studies.console import Console


@dataclass(frozen=True)
class Data:
    index: Index
    info: DatasetInfo


def mount_of(paths: list[str]) -> tuple[str, str]:
    """The file system and mount point of a sample's files. Through links they may have several."""
    types, points = zip(*sorted({machine.mount(path) for path in paths[:8]}), strict=True)
    return "+".join(dict.fromkeys(types)), "+".join(points)


class Session:
    def __init__(self, ranks: Ranks, output: Path | None, command: str) -> None:
        self.ranks, self.output = ranks, output
        self.console = Console(ranks.rank == 0)
        self._data: dict[tuple[object, ...], Data] = {}
        cpu_sets = ranks.gather(machine.cpu_set())
        cpus = machine.cpu_share(
            cpu_sets[ranks.rank], [cpu_sets[rank] for rank in ranks.neighbours], machine.cpu_quota()
        )
        machines = ranks.gather(this_machine(ranks.rank, ranks.hosts[ranks.rank], ranks.device, cpus))
        self.cpus = min(each.cpus for each in machines)
        self.memory_available = min(ranks.gather(machine.memory().available))
        self.result = Result(
            command=command,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            startup_seconds=max(0.0, time.time() - psutil.Process().create_time()),
            environment=environment(machines),
        )
        if ranks.size == 1 and (asked := ranks_asked_of_accelerate()) > 1:
            self.warn(
                f"accelerate started 1 process, not {asked}. For several CPU ranks, launch with --multi_gpu "
                f"in place of --cpu, or add --ranks {asked}."
            )

    def warn(self, message: str) -> None:
        if message not in self.result.warnings:
            self.result.warnings.append(message)
            self.console.remark(f"Warning: {message}")

    def resolve(self, case: Case) -> Case:
        """Fill in what a case leaves to the machine."""
        if case.ranks not in (None, self.ranks.size):
            raise UsageError(
                f"--ranks {case.ranks} was asked for, but the launcher started {self.ranks.size}. "
                "Change one of the two, or leave --ranks out."
            )
        workers = machine.default_workers(case.engine, self.cpus)
        return changed(
            case,
            ranks=self.ranks.size,
            num_workers=workers if case.num_workers is None else case.num_workers,
            start_method=case.start_method or multiprocessing.get_start_method(),
            sharing_strategy=case.sharing_strategy or torch.multiprocessing.get_sharing_strategy(),
            device=self.ranks.device.type,
            pin_memory=case.pin_memory and self.ranks.device.type == "cuda",
        )

    def data(self, case: Case) -> Data:
        """The index of a case's dataset. Rank 0 lists the folders, once, for all."""
        key = (case.data, case.annotations, case.missing)
        if key not in self._data:
            index, seconds = self.ranks.first(f"listing {case.data}", lambda: self._index(case))
            views = self.ranks.together(f"looking at {case.data}", lambda: view_of(index))
            check_views(views)
            samples, sizes = len(index.source.keys), sum(filter(None, views[0].sizes.values()))
            file_system, mount_point = mount_of(list(views[0].sizes))
            info = DatasetInfo(
                data=case.data,
                samples=samples,
                annotations=index.found,
                estimated_bytes=index.source.manifest.bytes
                if isinstance(index.source, Store)
                else sizes * samples // views[0].samples,
                file_system=file_system,
                mount_point=mount_point,
                backend=index.source.backend,
                index_seconds=seconds,
                index_bytes=index.source.nbytes,
            )
            self._data[key] = Data(index, info)
            self.result.datasets.append(info)
            for line in describe_dataset(info):
                self.console.say(line)
            for concern in concerns(index.found, case.missing):
                self.warn(concern)
        return self._data[key]

    def _index(self, case: Case) -> tuple[Index, float]:
        began = time.perf_counter()
        with self.console.bar("Indexing", unit="files") as bar:

            def tick(files: int) -> None:
                bar.update(files)
                self.ranks.watchdog.beat()

            return build_index(case.data, case.annotations, case.missing, tick), time.perf_counter() - began

    def save(self) -> None:
        if (output := self.output) is None:
            return

        def write() -> None:
            try:
                save_result(self.result, output)
            except OSError as error:
                raise UsageError(
                    f"Cannot write {printable(output)}: {error.strerror}. Make room, or give -o another file."
                ) from None

        try:
            self.ranks.first("saving the result", write)
        except Failure as failure:
            raise WriteError(str(failure)) from None
