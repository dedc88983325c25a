import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from helpers import require_disk, write
from loaderbench.harness.measure import pagecache
from loaderbench.system import machine

V2 = {
    "self": "0::/job/step",
    "job/memory.max": "1000",
    "job/memory.current": "900",
    "job/memory.stat": "anon 300\nactive_file 200\ninactive_file 400",
    "job/cpu.max": "150000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}
V1 = {
    "self": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "900",
    "memory/memory.stat": "active_file 0\ntotal_active_file 200\ntotal_inactive_file 400",
    "cpu/cpu.cfs_quota_us": "150000",
    "cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_container_limits_do_not_count_the_page_cache_as_used(tmp_path, files):
    write(tmp_path, {name: text.encode() for name, text in files.items()})
    assert machine.memory(tmp_path, tmp_path / "self") == (1000, 700)
    assert machine.cpu_quota(tmp_path, tmp_path / "self") == 1.5


def test_no_cgroups_means_no_limit(tmp_path):
    assert machine.cpu_quota(tmp_path, tmp_path / "absent") == float("inf")


def test_each_ranks_share_of_the_cpus():
    low, high, every = frozenset(range(4)), frozenset(range(4, 8)), frozenset(range(8))
    assert machine.cpu_share(every, [every, every], float("inf")) == 4
    assert machine.cpu_share(low, [low, high], float("inf")) == 4
    assert machine.cpu_share(every, [every, every], 3) == 1.5


def test_dirty_files_become_cold_and_then_warm(tmp_path):
    require_disk(tmp_path)
    paths = [str(write(tmp_path, {name: os.urandom(100_000)}) / name) for name in "abc"]
    assert pagecache.make_cold([*paths, "vanished"]) == 0
    Path(paths[0]).read_bytes()
    assert pagecache.resident_share(paths) == pytest.approx(1 / 3)
    assert pagecache.make_warm(paths) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to read as another user")
def test_cold_is_verified_in_files_of_another_user():
    with tempfile.NamedTemporaryFile() as file:
        require_disk(file.name)
        os.chmod(file.name, 0o644)
        file.write(os.urandom(2**20))
        file.flush()
        script = (
            "import os, sys; from loaderbench.harness.measure import pagecache as p; os.setuid(65534); "
            "print(p.make_cold(sys.argv[1:]), p.resident_share(sys.argv[1:]), p.make_warm(sys.argv[1:]))"
        )
        assert subprocess.check_output([sys.executable, "-c", script, file.name], text=True) == "0.0 0.0 1.0\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make a file of another user")
def test_cold_is_verified_by_root_of_a_rootless_container():
    rootless = ["unshare", "--user", "--map-root-user"]
    if subprocess.run([*rootless, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    with tempfile.NamedTemporaryFile() as file:
        require_disk(file.name)
        file.write(os.urandom(2**20))
        file.flush()
        os.chmod(file.name, 0o644)
        os.chown(file.name, 12345, 12345)
        script = (
            "import sys; from loaderbench.harness.measure import pagecache; print(pagecache.make_cold(sys.argv[1:]))"
        )
        assert subprocess.check_output([*rootless, sys.executable, "-c", script, file.name], text=True) == "0.0\n"
        os.chown(file.name, 0, 0)
