"""Write what a user of the installed release could have stored: python freeze.py NEW_FOLDER

The files keep the absolute paths and the host name that they were made under, so run this in a container, as
README.md shows.
"""

import argparse
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

import loaderbench
from loaderbench.cli import COMMANDS

ANNOTATIONS = ["wavs", "codes", "extra", "text"]
KEYS = ["a", "b.1", "s1/c", "s1/d", "s2/e\u0301", "s2/f"]  # the accent is not in NFC, so the index must keep both forms
STORES = ["pt", "pt-shards", "memmap", "tensordict", "webdataset", "lmdb", "hdf5", "parquet"]
TRAINING = """\
import time

import torch


def slow_collate(rows):
    time.sleep(0.03)
    return torch.tensor(rows, dtype=torch.float32)


if __name__ == "__main__":
    weight = torch.ones(1, requires_grad=True)
    loader = torch.utils.data.DataLoader(range(24), 2, num_workers=1, collate_fn=slow_collate)
    for _ in range(2):
        for batch in loader:
            (weight * batch).sum().backward()
            time.sleep(0.005)
"""


def write_corpus(root):
    for number, key in enumerate(KEYS):
        paths = {name: root / name / key for name in ANNOTATIONS}
        for path in paths.values():
            path.parent.mkdir(parents=True, exist_ok=True)
        samples = np.random.default_rng(number).integers(-9000, 9000, (40 + 10 * number, 1 + number % 2), "i2")
        suffix, subtype, rate = [("wav", "PCM_16", 16000), ("flac", "PCM_16", 16000), ("wav", "FLOAT", 8000)][
            number % 3
        ]
        soundfile.write(f"{paths['wavs']}.{suffix}", samples / 32001, rate, subtype)
        np.save(f"{paths['codes']}.npy", np.arange(2 * number + 2, dtype="u2").reshape(2, -1))
        extra = {"pair": (torch.full((number,), 0.5), torch.tensor(number, dtype=torch.bfloat16)), "n": number}
        torch.save(extra, f"{paths['extra']}.pt")
        if number != 3:
            Path(f"{paths['text']}.txt").write_text(f"déjà {number}\n")


def parameters(function):
    return [
        [each.name, each.kind.name, repr(getattr(each.default, "__name__", each.default))]
        for each in inspect.signature(function).parameters.values()
    ]


def python_interface():
    """The arguments of each public name, and of each public method."""
    found = {}
    for name in loaderbench.__all__:
        value = getattr(loaderbench, name)
        if name != "DataError":
            found[name] = parameters(value)
        for member, method in inspect.getmembers(value) if inspect.isclass(value) else ():
            if not member.startswith("_") and (inspect.isfunction(method) or inspect.ismethod(method)):
                found[f"{name}.{member}"] = parameters(method)
    return found


def command_line():
    """For each command, how many values each flag takes."""
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"loaderbench.cli.{command}").declare(parser)
        found[command] = {
            flag: action.nargs for action in parser._actions for flag in action.option_strings or [action.dest]
        }
    return found


def main(folder):
    def run(*arguments):
        subprocess.run([sys.executable, "-m", "loaderbench", *map(str, arguments)], cwd=folder, check=True)

    write_corpus(folder / "corpus")
    data = (folder / "corpus", "-a", *ANNOTATIONS, "--missing", "keep")
    for backend in STORES:
        run("convert", *data, "--backend", backend, "--shard-bytes", 600, "--to", f"stores/{backend}", "--verify")
    loaderbench.GenericDataset(folder / "corpus", ANNOTATIONS, missing="keep", index=folder / "corpus.index")
    short = ("--batch-size", 1, "--epochs", 2, "--max-seconds", 0.05)
    run(*data, *short, "--backend", "files", "pt-shards", "--ranks", 2, "-o", "results/run.json")
    run("demo", "--samples", 4, *short, "-o", "results/demo.json")
    run("tune", *data, *short, "--max-workers", 1, "--workload", "tuned.yaml", "-o", "results/tune.json")
    run("diagnose", *data, *short, "--sample-rate", 12000, "--step-time", 0.001, "-o", "results/diagnose.json")
    run("memory", "--samples", 100, "--num-workers", 1, "-o", "results/memory.json")
    (folder / "train.py").write_text(TRAINING)
    run("watch", "-o", "results/watch.json", "train.py")
    (folder / "train.py").unlink()
    interface = {"names": loaderbench.__all__, "python": python_interface(), "commands": command_line()}
    (folder / "interface.json").write_text(json.dumps(interface) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
