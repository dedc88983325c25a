import contextlib
import ctypes.util
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from file_server import mounted
from helpers import corpus
from loaderbench.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Tests that import large libraries go last, since those make every later fork slow."""
    last = ("test_peers.py", "test_libraries.py", "test_report.py")
    items.sort(key=lambda item: (item.path.name in last, item.path.parent.name in ("catalog", "codecs")))


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """Keep results and conversions out of the checkout and the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def public_data():
    if not (folder := os.environ.get("LOADERBENCH_TEST_DATA")):
        pytest.skip("LOADERBENCH_TEST_DATA does not name the folder of public recordings")
    return Path(folder)


@pytest.fixture
def data(tmp_path):
    return corpus(tmp_path / "data", 21)


@pytest.fixture
def run(tmp_path, capsys):
    """Run the command line in this process: its status, saved result and output."""

    def call(*arguments):
        output = tmp_path / "result.json"
        output.unlink(missing_ok=True)
        status = main([*map(str, arguments), "-o", str(output)])
        printed = capsys.readouterr()
        return status, json.loads(output.read_text()) if output.exists() else None, printed.out + printed.err

    return call


@pytest.fixture
def file_server(tmp_path):
    """Mounts a file server with the given options, which logs to server.log."""
    if not (shutil.which("fusermount") and ctypes.util.find_library("fuse") and os.access("/dev/fuse", os.W_OK)):
        pytest.skip("needs FUSE: /dev/fuse, and Debian's libfuse2 and fuse3")
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(mounted(tmp_path / "nfs", log=tmp_path / "server.log", **options))


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 64 kB."""
    (folder := tmp_path / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
