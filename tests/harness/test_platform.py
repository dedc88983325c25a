"""Forks that hang, the forkserver, the network, and a program that calls ``benchmark``."""

import gc
import os
import signal
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from torch.utils.data import DataLoader

import loaderbench
from helpers import LOADERBENCH, QUICK, launch, write
from loaderbench import DirectLoader, GenericDataset
from loaderbench.harness.measure import usage
from loaderbench.harness.measure.ranks import RankLost, Ranks
from loaderbench.system import machine, network

STALLING = """
import sys, transforms
from loaderbench.cli import main
transforms.plant_stall()
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_worker_that_hangs_in_its_fork_is_started_again_under_every_engine(data):
    flags = ("--engine", "torch", "direct", "accelerate", "--loader", "transforms:loader", "--num-workers", 2)
    command = (sys.executable, "-c", STALLING, data, *QUICK, *flags, "--start-method", "fork", "--epochs", 1)
    status, result, output = launch(*command)
    assert status == 0 and [case["epochs"][1]["samples"] for case in result["cases"]] == [21, 21, 21, 400], output
    assert len(Path("stalls").read_text()) >= 4


def test_the_cpu_time_of_a_forkservers_workers_is_counted(data):
    flags = ("--engine", "accelerate", "--num-workers", 1, "--batch-size", 1, "--transform", "transforms:busy")
    result = launch(*LOADERBENCH, data, *QUICK, *flags, "--max-seconds", 0, "--start-method", "forkserver")[1]
    runs = [epoch["ranks"][0] for epoch in result["cases"][0]["epochs"]]
    assert all(run["cpu_cores"] * run["seconds"] > 0.1 for run in runs)  # of the 0.21 s that it burns


def test_the_interface_is_that_of_the_route_to_the_main_machine(tmp_path, monkeypatch):
    routes = write(tmp_path, {"route": b"Iface Destination\nib0 0000000A x\neth7 00000000 x\n"}) / "route"
    assert network.interface_towards("127.0.0.1", routes) == "lo"
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, port, real=socket.getaddrinfo, **k: real("127.0.1.1", port, **k)
    )
    assert network.interface_towards("node1", routes) == "eth7"


def test_ranks_that_cannot_connect_are_told_of_the_interface(monkeypatch):
    def refuse(**_):
        raise RuntimeError("connection refused")

    for name, value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", object)
    monkeypatch.setattr(torch.distributed, "new_group", refuse)
    with pytest.raises(RankLost, match="GLOO_SOCKET_IFNAME"):
        Ranks(torch.device("cpu"), 1)


def test_only_our_own_shared_memory_is_counted():
    before, shared = usage.shm_in_use([os.getpid()]), torch.ones(2**20).share_memory_()
    script = "import sys, torch; kept = torch.ones(2**22).share_memory_(); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert usage.shm_in_use([os.getpid()]) - before == pytest.approx(shared.nbytes, rel=0.01)


def test_the_cache_state_on_zfs_is_unknown(run, data, monkeypatch):
    monkeypatch.setattr(machine, "mount", lambda path: ("zfs", "/tank"))
    _, result, output = run(data, *QUICK, "--cache", "warm", "cold")
    assert [case["summary"]["cache_state"] for case in result["cases"]] == ["unknown"] * 2 and "primarycache" in output


def test_benchmark_leaves_a_direct_loader_as_it_found_it(data):
    timed, fresh = (DirectLoader(GenericDataset(data, ["wavs"]), 4, True, num_workers=0) for _ in range(2))
    loaderbench.benchmark(timed, epochs=2, quiet=True)
    assert [[batch["key"] for batch in timed] for _ in range(2)] == [
        [batch["key"] for batch in fresh] for _ in range(2)
    ]


def test_benchmark_leaves_its_program_as_it_found_it():
    heard = []

    def batches():
        os.kill(os.getpid(), signal.SIGUSR2)
        yield from DataLoader(torch.ones(8), 2)

    previous = signal.signal(signal.SIGUSR2, lambda *_: heard.append(True))
    gc.freeze()
    try:
        loaderbench.benchmark(batches(), quiet=True)
        assert heard and gc.get_freeze_count()
    finally:
        gc.unfreeze()
        signal.signal(signal.SIGUSR2, previous)
    script = "import tqdm; lock = tqdm.tqdm.get_lock(); from loaderbench import benchmark; benchmark([[1]] * 3); "
    script += "assert tqdm.tqdm.get_lock() is lock and tqdm.tqdm.monitor_interval"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_loaders_in_files_of_the_same_name_are_told_apart(run, tmp_path):
    build = b"import its_helper\ndef build(case, rank, world_size): return [[0] * its_helper.SIZE] * %d"
    for folder, size in (("a", 2), ("b", 3)):
        write(tmp_path / folder, {"mine.py": build % (10 * size), "its_helper.py": b"SIZE = %d" % size})
    result = run("--loader", "a/mine.py:build", "b/mine.py:build", "--epochs", 2)[1]
    assert [case["epochs"][2]["samples"] for case in result["cases"]] == [40, 90]
    write(tmp_path, {"json.py": build % 1})
    assert "Rename your file" in run("--loader", "json.py:build")[2]


def test_no_extra_needs_a_newer_torch_than_the_package_does():
    for wanted in map(Requirement, metadata.requires("loaderbench")):
        try:
            needs = [Requirement(text) for text in metadata.requires(wanted.name) or ()]
        except metadata.PackageNotFoundError:
            continue
        for need in needs:
            if need.name in ("torch", "torchvision") and (not need.marker or need.marker.evaluate({"extra": ""})):
                assert need.name == "torch" and need.specifier.contains("2.6.0"), f"{wanted} needs {need}"
