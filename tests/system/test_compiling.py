"""Kernels that come from the disk."""

import subprocess
import sys

import numpy as np
import torch

from helpers import assert_equal, audio, noise, npy, write
from loaderbench import DirectLoader, GenericDataset
from loaderbench.cli import main

SECOND_RUN = """
import sys, numba, numpy as np, torch, loaderbench as lb
loaders = [lb.DirectLoader(lb.GenericDataset(root, "x"), 2, num_workers=0) for root in sys.argv[1:]]
torch.save([next(iter(loader))["x"].clone() for loader in loaders], "batches.pt")
print(sum(name.startswith("loaderbench") and name.endswith("kernel") for name in sys.modules))
print("numba.np.arraymath" in sys.modules)
print(numba.njit(lambda values: np.median(values))(np.arange(5)))
"""


def test_a_second_run_needs_no_compiler_and_the_users_code_still_gets_one(tmp_path):
    roots = ["wav", "flac", "mp3"]
    for kind in roots:
        write(tmp_path, {f"{kind}/x/{n}.{kind}": audio(noise(90_000 + n, seed=n), kind.upper()) for n in range(2)})
    write(tmp_path, {f"tokens/x/{n}.npy": npy(np.arange(5 + n)) for n in range(2)})
    assert main(["convert", "tokens", "-a", "x", "--to", "store", "--backend", "memmap"]) == 0
    roots.append("store")
    expected = [next(iter(DirectLoader(GenericDataset(root, "x"), 2, num_workers=0)))["x"].clone() for root in roots]

    output = subprocess.check_output([sys.executable, "-c", SECOND_RUN, *roots], text=True)
    assert output.split() == ["4", "False", "2.0"]
    for found, wanted in zip(torch.load("batches.pt"), expected, strict=True):
        assert_equal(found, wanted)
