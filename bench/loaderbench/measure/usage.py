"""The CPU time and memory of a rank and its workers."""

import contextlib
import time

import psutil


class Usage:
    """Create it once the workers run. Reading PSS takes milliseconds, so do that off the clock."""

    def __init__(self, workers: list[int]) -> None:
        self._processes = [psutil.Process(), *(psutil.Process(pid) for pid in workers if psutil.pid_exists(pid))]
        self.peak_pss: int | None = None
        self.restart()

    def restart(self) -> None:
        self._cpu, self._began = self._cpu_seconds(), time.perf_counter()

    def _cpu_seconds(self) -> dict[int, float]:
        seconds = {0: time.process_time()}
        for process in self._processes[1:]:
            with contextlib.suppress(psutil.Error):
                seconds[process.pid] = sum(process.cpu_times()[:2])
        return seconds

    def cores(self) -> float:
        """How many cores were busy, on average, since the last restart."""
        used = sum(seconds - self._cpu.get(pid, 0) for pid, seconds in self._cpu_seconds().items())
        return used / (time.perf_counter() - self._began)

    def disk_bytes(self) -> dict[int, int]:
        """What each process has fetched from a disk so far, the kernel's read-ahead included."""
        counts = {}
        for process in self._processes:
            with contextlib.suppress(psutil.Error, AttributeError):
                counts[process.pid] = process.io_counters().read_bytes
        return counts

    def sample_memory(self) -> None:
        """PSS splits each shared page among its users, where summed RSS would count it for each."""
        total = 0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                total += getattr(process.memory_full_info(), "pss", 0)
        self.peak_pss = max(self.peak_pss or 0, total) or None
