import copy
import subprocess
import sys

import pytest
from torch.utils.data import IterableDataset

from helpers import BOTH
from loaderbench import DirectLoader, GenericDataset
from loaderbench.cli import main

SCRIPT = """
import sys
from loaderbench import DirectLoader, GenericDataset
assert len(list(DirectLoader(GenericDataset(sys.argv[1], ["wavs"]), 8, num_workers=0))) == 3
print(*{name.split(".")[1] for name in sys.modules if name.startswith("loaderbench.")})
"""


def test_training_loads_nothing_of_the_harness(data):
    loaded = set(subprocess.check_output([sys.executable, "-c", SCRIPT, data], text=True).split())
    assert "loading" in loaded and not loaded & {"harness", "results", "reports", "cli", "peers"}


def test_a_script_that_ends_in_the_middle_of_an_epoch_ends_quietly(data):
    script = SCRIPT + 'next(epoch := iter(DirectLoader(GenericDataset(sys.argv[1], ["wavs"]), 2, num_workers=1)))'
    done = subprocess.run([sys.executable, "-c", script, data], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_transform_can_be_assigned_to_one_copy(data):
    plain = GenericDataset(data, ["wavs"])
    changed = copy.copy(plain)
    loader = DirectLoader(changed, 2, num_workers=1, multiprocessing_context="fork")
    changed.transform = lambda sample: {"length": len(sample["wavs"])}
    lengths = [len(plain[row]["wavs"]) for row in (0, 1)]
    assert changed[0] == {"length": lengths[0]} and next(iter(loader))["length"].tolist() == lengths


def test_only_a_streamed_store_is_iterable_and_a_subclass_is_told(data):
    class Mine(GenericDataset):
        def __init__(self, name, *, folder):
            super().__init__(folder, [name])

    assert main(["convert", str(data), *BOTH, "--backend", "webdataset", "--to", "tars"]) == 0
    assert isinstance(GenericDataset(root="tars", share_index=True), IterableDataset)
    assert not isinstance(GenericDataset(data, ["wavs"]), IterableDataset) and len(Mine("wavs", folder=data)) == 21
    with pytest.raises(TypeError, match="is a stream"):
        Mine("wavs", folder="tars")
