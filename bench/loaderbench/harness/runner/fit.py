"""Whether a case fits the machine's limits. One that does not would hang or crash, so it is skipped."""

from loaderbench.errors import Skipped
from loaderbench.harness.measure import limits
from loaderbench.harness.runner.session import Session
from loaderbench.reports import units
from loaderbench.results.schema import Limits

_FEWER = "or use fewer workers or a lower --prefetch-factor"


def require(session: Session, needs: list[limits.Needs], headroom: int = 0, borrowed: int = 0) -> Limits:
    """Return the limits that a case needs, given each rank's ``needs``, or raise Skipped if they cannot be met.

    The soft limit on open files is raised to the need and ``headroom`` more, if it can be. ``borrowed`` descriptors are
    held by the run's other cases: they must fit too, but are no need of this one.
    """
    machines = session.machines
    files = max(need.open_files for need in needs) + borrowed
    on_host = [sum(n.shm_bytes for n, m in zip(needs, machines, strict=True) if m.host == own.host) for own in machines]
    for machine, shm in zip(machines, on_host, strict=True):
        where = f" on {machine.host}" if len({each.host for each in machines}) > 1 else ""
        if files > machine.open_files_hard:
            wanted = limits.advised_open_files(files)
            raise Skipped(
                f"It may need {files} open files, and the hard limit{where} is {machine.open_files_hard}. Raise that "
                f"(ulimit -n {wanted} as root, or docker run --ulimit nofile={wanted}), {_FEWER}."
            )
        if machine.shm_bytes is not None and shm > machine.shm_bytes:
            raise Skipped(
                f"It may need {units.size(shm)} of shared memory, and /dev/shm{where} has "
                f"{units.size(machine.shm_bytes)} free. Enlarge that (docker run "
                f"--shm-size={limits.advised_shm(shm) // 2**20}m), {_FEWER}."
            )
    if raised := limits.raise_open_files(limits.advised_open_files(files + headroom)):
        session.warn(f"Raised the soft open-file limit from {raised[0]} to {raised[1]} (ulimit -n {raised[1]}).")
    return Limits(open_files=files - borrowed, shm_bytes=max(on_host))
