"""The tasks of srun as one job: first by Slurm's variables alone, then under a real Slurm."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import BOTH, LOADERBENCH, QUICK, ROOT, launch
from loaderbench import DirectLoader, GenericDataset
from loaderbench.errors import UsageError
from loaderbench.harness.measure.launch import adopt_srun_task, launched_ranks
from loaderbench.system import machine, slurm
from slurm_cluster import NODES, cluster

TASK = {  # the last of five tasks, of which the second node has two
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "5",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "gpu[07,11]",
    "SLURM_PROCID": "4",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
    "SLURM_GTIDS": "3,4",
}
BOUND = TASK | {"SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": "0xFF00,0x00FF"}
TORCHRUN = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}


@pytest.fixture
def given(monkeypatch):
    """Replace the whole environment, so that what the code sets in it is undone too."""
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a-1,b[1-2]", "a-1"), ("gpu[01-03,7],x", "gpu01"), ("r[2,4]n[008-100]-ib,r5n1", "r2n008-ib")],
)
def test_the_first_node_of_a_list(nodes, first):
    assert slurm.first_node(nodes) == first


@pytest.mark.parametrize("more", [{}, {"PMI_SIZE": "5", "PMI_RANK": "4"}, {"WORLD_SIZE": "5"}])
def test_a_task_gets_the_variables_of_a_rank(given, more):
    given(TASK | more)
    adopt_srun_task()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")
    assert [os.environ[name] for name in names] == ["4", "5", "1", "2", "1", "gpu07"]


def test_an_address_and_a_port_that_are_set_are_kept(given):
    given(TASK | {"MASTER_ADDR": "gpu07-ib", "MASTER_PORT": "1234"})
    adopt_srun_task()
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], launched_ranks()) == ("gpu07-ib", "1234", 5)


def test_jobs_and_steps_that_follow_each_other_have_different_ports():
    ports = {slurm.SlurmTask(0, 2, 0, 2, 0, 60_000_000 + job, step).port for job in range(80) for step in range(100)}
    assert len(ports) == 8000 and min(ports) >= 20000 and max(ports) < 29000


def test_task_zero_on_a_later_node_needs_an_address(given):
    given(TASK | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"})
    with pytest.raises(UsageError, match="Set MASTER_ADDR"):
        adopt_srun_task()


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        pytest.param({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, 1, id="sbatch"),
        pytest.param(TASK | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"}, 1, id="salloc"),
        pytest.param(TASK | TORCHRUN, 4, id="torchrun"),
        pytest.param(TASK | {"ACCELERATE_MIXED_PRECISION": "no"}, 1, id="accelerate with one process"),
        pytest.param(TASK | {"OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_SIZE": "10"}, 10, id="mpirun"),
        pytest.param(TASK | {"PMI_RANK": "9", "PMI_SIZE": "10"}, 10, id="mpiexec"),
    ],
)
def test_other_launches_are_left_as_they_are(given, variables, ranks):
    given(variables)
    adopt_srun_task()
    assert os.environ == variables and launched_ranks() == ranks


@pytest.mark.parametrize(
    ("variables", "workers", "neighbours"),
    [
        pytest.param({}, 8, 1, id="alone"),
        pytest.param(TORCHRUN, 2, 4, id="torchrun"),
        pytest.param(TASK, 4, 2, id="unbound"),
        pytest.param(BOUND, 8, 2, id="bound"),
        pytest.param(BOUND | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, 8, 2, id="bound, and counted by the script"),
        pytest.param(BOUND | {"SLURM_CPU_BIND_LIST": "ff"}, 4, 2, id="bound to the same CPUs"),
        pytest.param(BOUND | {"SLURM_CPU_BIND_LIST": "0xFF0,0x0FF"}, 6, 2, id="bound to overlapping CPUs"),
        pytest.param(BOUND | TORCHRUN, 2, 8, id="torchrun in each task"),
        pytest.param(
            TASK | {"SLURM_GTIDS": "4", "SLURM_LOCALID": "0", "LOCAL_WORLD_SIZE": "4"}, 2, 4, id="task a node"
        ),
    ],
)
def test_cpus_and_memory_are_divided_once(given, monkeypatch, data, variables, workers, neighbours):
    dataset = GenericDataset(data, ["wavs"])
    monkeypatch.setattr(machine, "cpu_set", lambda: frozenset(range(8)))
    monkeypatch.setattr(machine, "cpu_quota", lambda: float("inf"))
    given(variables)
    assert DirectLoader(dataset).num_workers == workers
    assert len(machine.local_cpu_sets()) == neighbours  # which share the memory for shards


def test_the_library_does_not_guess_a_share_from_slurms_variables(given):
    given(TASK)
    with pytest.raises(UsageError, match=r"one of 5.*world_size=1"):
        iter(DirectLoader(range(21)))
    assert [len(DirectLoader(range(21), world_size=size)) for size in (1, 5)] == [21, 4]


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as words:
        yield words


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def machines(result):
    return [(rank["host"], rank["cpus"]) for rank in result["environment"]["ranks"]]


def test_srun_on_two_nodes_is_one_job(login, data):
    status, result, output = launch(*login, "srun", "-N2", "-n3", *LOADERBENCH, data, *QUICK)
    assert status == 0 and "3 ranks on 2 hosts" in output and output.count("Throughput") == 1, output
    assert len(machines(result)) == 3 and set(machines(result)) == {(node, 1) for node in NODES}
    assert [[rank["samples"] for rank in epoch["ranks"]] for epoch in result["cases"][0]["epochs"]] == [[7, 7, 7]] * 3


COUNT = "from loaderbench.harness.measure import launch; launch.adopt_srun_task(); print(launch.launched_ranks())"
WRITE_COUNT = f"{shlex.join([sys.executable, '-c', COUNT])} >> counts"


@pytest.mark.parametrize(
    ("command", "typed", "counts"),
    [
        (["sbatch", "--wait", "-n2", "--wrap", WRITE_COUNT], "", "1"),
        (
            ["srun", "-n2", "sh", "-c", f"[ $SLURM_PROCID = 1 ] || sbatch -W -n1 --wrap {shlex.quote(WRITE_COUNT)}"],
            "",
            "1",
        ),
        (["salloc", "-n2"], WRITE_COUNT, "1"),
        (["salloc", "-n2"], f"srun {WRITE_COUNT} < /dev/null", "2 2"),
        (["srun", "-n2", "--pty", "bash", "--norc"], WRITE_COUNT, "1"),
        (["srun", "-n2", "--pty", "sh", "-c", f"{WRITE_COUNT}; true"], "", "2 2"),
    ],
    ids=["sbatch", "sbatch from a step", "salloc", "srun in salloc", "a shell on a pty", "a script on a pty"],
)
def test_only_what_every_task_runs_is_a_job(login, monkeypatch, command, typed, counts):
    monkeypatch.setenv("HOME", str(Path.cwd()))  # for the shells' start-up files and history
    monkeypatch.setenv("SHELL", "/bin/bash")  # salloc starts it, and only a login sets it
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb") as screen:
        keys.write(f"{typed}; exit\n".encode() if typed else b"")
        words = ["setsid", "--ctty", "--wait", *login, *command]
        subprocess.run(words, stdin=screen, stdout=screen, check=True, timeout=100)
    assert Path("counts").read_text().split() == counts.split()


@pytest.mark.parametrize("binding", ["cores", "sockets", "none"])
def test_two_tasks_divide_the_cpus_that_they_may_run_on(login, binding):
    script = "import os; from loaderbench.system import machine; os.write(1, b'%f ' % machine.rank_cpus())"
    shares = output_of(*login, "srun", "--quiet", "-N1", "-n2", f"--cpu-bind={binding}", sys.executable, "-c", script)
    assert list(map(float, shares.split())) == [os.cpu_count() / 2 if binding == "none" else 1] * 2


@pytest.mark.slow
def test_srun_shares_a_conversion(login, data):
    flags = ("--backend", "webdataset", "--shard-bytes", 30000, "--to", "packed", "--verify")
    output = output_of(*login, "srun", "-N1", "-n2", "--mpi=pmi2", *LOADERBENCH, "convert", data, *BOTH, *flags)
    assert "on 2 ranks" in output and output.count("21 samples as webdataset") == 1 and "Warning" not in output, output


@pytest.mark.slow
def test_the_batch_script_runs(login, data, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("bench").symlink_to(ROOT / "bench")
    flags = ("--wait", "--gpus-per-node=0", "--ntasks-per-node=1")
    output_of(*login, "sbatch", *flags, ROOT / "configs/slurm.sbatch", data, *QUICK, "--num-workers", 0)
    (saved,) = Path("results").glob("run-slurm-*.json")
    assert machines(json.loads(saved.read_text())) == [(node, os.cpu_count()) for node in NODES]


@pytest.mark.slow
def test_torchrun_within_the_tasks_gives_the_ranks(login, data):
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr {NODES[0]}"
    script = f'exec {torchrun} --node-rank $SLURM_NODEID -m loaderbench "$@"'
    status, result, output = launch(*login, "srun", "-N2", "-c2", "sh", "-c", script, "sh", data, *QUICK)
    assert status == 0 and machines(result) == [(node, 1) for node in NODES for _ in range(2)], output


@pytest.mark.slow
def test_one_task_can_start_its_own_ranks(login, data):
    status, result, output = launch(*login, "srun", "-n1", "-c2", *LOADERBENCH, data, *QUICK, "--ranks", 2)
    assert status == 0 and [cpus for _, cpus in machines(result)] == [1, 1], output


SCRIPT = """
import os, time
from torch.utils.data import DataLoader

assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} & set(os.environ)
list(DataLoader(range(5)))
os.makedirs("done/" + os.environ["SLURM_PROCID"])
while len(os.listdir("done")) < 2:  # the tasks end together, as ranks that train do
    time.sleep(0.01)
"""


@pytest.mark.slow
def test_watch_merges_the_tasks_and_leaves_their_variables_alone(login):
    Path("train.py").write_text(SCRIPT)
    output = output_of(*login, "srun", "-w", NODES[0], "-n2", *LOADERBENCH, "watch", "-o", "watched.json", "train.py")
    assert machines(json.loads(Path("watched.json").read_text())) == [(NODES[0], 1)] * 2, output
