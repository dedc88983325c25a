"""A real Slurm of two nodes on this host, in a network namespace that has nothing but loopback."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers import wait_for
from loaderbench.system import machine

NODES = ("gpu01", "gpu02")
_PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "ip", "unshare", "nsenter")
_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0
LaunchParameters=use_interactive_step
MailProg=/bin/true
MpiDefault=none
NodeName=gpu01 Port=7001 {hardware}
NodeName=gpu02 Port=7002 {hardware}
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def cluster(folder):
    """Start the daemons, and give the words that run a command on the cluster's login node."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}: apt-get install slurmctld slurmd slurm-client munge iproute2")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, and the right to make namespaces, to run Slurm")
    if machine.usable_cpus() != os.cpu_count() or os.cpu_count() < 2:
        pytest.skip("needs all of the machine's CPUs, and two or more, for Slurm to bind tasks to")
    hardware = f"NodeAddr=127.0.0.1 Sockets=1 CoresPerSocket={os.cpu_count()} ThreadsPerCore=1"
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, hardware=hardware))
    (folder / "hosts").write_text(Path("/etc/hosts").read_text() + f"\n127.0.0.1 {' '.join(NODES)}\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    with contextlib.ExitStack() as running:
        log = running.enter_context(open(folder / "daemons.log", "w"))

        def start(*command):
            daemon = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
            running.callback(_end, daemon)
            return daemon

        files = " ".join(f"--{name}-file munge.{name}" for name in ("key", "pid", "seed"))
        munged = f"munged --foreground --force --socket $PWD/munge.socket {files}"
        # Slurm resolves no name on a machine whose only address is 127.0.0.1.
        setup = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && mount --bind hosts /etc/hosts"
        munge = start("unshare", "--net", "--mount", "sh", "-c", f"{setup} && exec {munged}")
        wait_for((folder / "munge.socket").exists, munge)
        login = ["nsenter", f"--target={munge.pid}", "--net", "--mount", "--wd=.", "env"]
        login.append(f"SLURM_CONF={folder}/slurm.conf")
        controller = start(*login, "slurmctld", "-D")
        for node in NODES:
            (folder / node).mkdir()
            start(*login, "unshare", "--uts", "sh", "-c", f"hostname {node} && exec slurmd -D -N {node}")
        states = [*login, "sinfo", "--noheader", "--format=%t"]
        wait_for(lambda: subprocess.run(states, capture_output=True, text=True).stdout == "idle\n", controller)
        yield login


def _end(daemon):
    for process in (*psutil.Process(daemon.pid).children(recursive=True), daemon) if daemon.poll() is None else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    daemon.wait()
