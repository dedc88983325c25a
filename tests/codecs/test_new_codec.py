"""A codec is one file and one line: this adds both to a copy of the package, and runs the whole product on it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import loaderbench
from helpers import write
from loaderbench import DataError, GenericDataset
from loaderbench.stores import BACKENDS

TOY_CODEC = """
import numpy as np

from loaderbench.codecs.base import Codec


class NumbersCodec(Codec):
    kind = "numbers"
    suffixes = (".nums",)

    def decode(self, file, options):
        return np.array(file.content.split(), ">i4")


CODEC = NumbersCodec()
"""

USE_IT = """
import torch
from torch.utils.data import DataLoader
from loaderbench import DirectLoader, GenericDataset, autocollate, load_tensor
from loaderbench.cli import main
from loaderbench.stores import BACKENDS

assert load_tensor("data/counts/03.nums").tolist() == [0, 1, 2, 3]
expected = torch.tensor([[*range(row + 1), *[0] * (11 - row)] for row in range(12)], dtype=torch.int32)
for backend in BACKENDS:
    root = "data" if backend == "files" else backend
    if backend != "files":
        assert main(["convert", "data", "-a", "counts", "--backend", backend, "--to", root, "--verify"]) == 0
    dataset = GenericDataset(root, ["counts"])
    for loader in (DataLoader(dataset, 12, collate_fn=autocollate), DirectLoader(dataset, 12, num_workers=1)):
        (batch,) = loader
        torch.testing.assert_close(batch["counts"], expected)
assert main(["convert", "memmap", "--backend", "lmdb", "--to", "again", "--on-error", "skip"]) == 2

short = ["data", "-a", "counts", "--batch-size", "2", "--epochs", "1", "--num-workers", "1"]
assert main([*short, "--engine", "torch", "direct", "accelerate", "-o", "run.json"]) == 0
assert main(["diagnose", *short, "-o", "diagnose.json"]) == 0
"""


@pytest.mark.slow
def test_a_toy_codec_works_under_every_engine_and_convert_and_diagnose(tmp_path):
    package = Path(shutil.copytree(Path(loaderbench.__file__).parent, tmp_path / "copy/loaderbench"))
    (package / "codecs/numbers.py").write_text(TOY_CODEC)
    registry = package / "codecs/registry.py"
    registry.write_text(registry.read_text().replace('    "text",\n', '    "text",\n    "numbers",\n'))
    write(
        tmp_path / "data", {f"counts/{row:02d}.nums": " ".join(map(str, range(row + 1))).encode() for row in range(12)}
    )

    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run([sys.executable, "-c", USE_IT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run, diagnose = (json.loads(Path(name).read_text()) for name in ("run.json", "diagnose.json"))
    assert [case["epochs"][1]["samples"] for case in run["cases"]] == [12] * 3
    assert ("decode", "counts") in [(stage["name"], stage["annotation"]) for stage in diagnose["diagnosis"]["stages"]]
    assert all(case["status"] == "ok" for case in diagnose["cases"])

    for backend in list(BACKENDS)[1:]:  # and a release without the codec says so
        with pytest.raises(DataError, match="no codec for 'numbers'"):
            GenericDataset(backend)
