"""The example scripts on real ranks, killed and resumed; and the loader under accelerate."""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.state import AcceleratorState, GradientState

import transforms
from helpers import ROOT, assert_equal, corpus, finished, torchrun, two_ranks, write
from loaderbench import DirectLoader, GenericDataset
from loaderbench.cli import main


def train(name, data, folder, *flags, ranks=2):
    """The digest of its weights if it came to its end, and its output."""
    launcher = {"accelerate": two_ranks(), "lightning": [sys.executable]}.get(name) or torchrun(ranks)
    sizes = ["--batch-seconds", 1, "--crop", 0.2, "--ranks", ranks]
    done = finished(*launcher, ROOT / f"examples/direct_{name}.py", data, folder, *sizes, *flags)
    digest = re.search(r"weights (\w{16})", done.stdout)
    return digest and digest[1], done.stdout + done.stderr


def steps_in(folder):
    return [[line.split() for line in log.read_text().splitlines()] for log in sorted(Path(folder).glob("keys-*.log"))]


@pytest.mark.parametrize(
    "name", ["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in ("accelerate", "lightning", "trainer"))]
)
def test_two_ranks_are_killed_and_resume_to_the_same_weights(tmp_path, name):
    data = corpus(tmp_path / "data", 80)
    expected, output = train(name, data, "unbroken")
    assert expected, output
    unbroken = steps_in("unbroken")
    steps = len(unbroken[0]) // 2
    epochs = [[key for rank in unbroken for batch in rank[at : at + steps] for key in batch] for at in (0, steps)]
    assert (
        sorted(epochs[0]) == sorted(epochs[1]) == GenericDataset(data, "wavs").keys.tolist() and epochs[0] != epochs[1]
    )

    saved_at = steps + 2  # in the second epoch
    assert train(name, data, "broken", "--save-every", saved_at, "--die-after", saved_at + 1)[0] is None
    for log in Path("broken").glob("keys-*.log"):
        log.unlink()
    shutil.copytree("broken", "three")
    resumed, output = train(name, data, "broken", "--workers", 0)
    assert steps_in("broken") == [rank[saved_at:] for rank in unbroken], output
    assert resumed == expected, output
    if name == "plain":
        digest, output = train(name, data, "three", "--workers", 0, ranks=3)
        rest = Counter(key for rank in steps_in("three") for batch in rank for key in batch)
        assert digest and len(steps_in("three")) == 3, output
        assert rest == Counter(key for rank in unbroken for batch in rank[saved_at:] for key in batch)


RANKS = """
import json
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler
from loaderbench import DirectLoader, GenericDataset, autocollate
from loaderbench.catalog import durations

def keys(loader):
    return [key for batch in loader for key in batch["key"]]

def counted(catalog, rows, tick, real=durations.seconds_of):
    measured.extend(rows.tolist())
    return real(catalog, rows, tick)

measured, found, durations.seconds_of = [], {}, counted
files, stream = GenericDataset("data", "wavs"), GenericDataset("stream")
early = DirectLoader(files, shuffle=True, batch_seconds=1, equal_steps=True, num_workers=0)
early_stream = DataLoader(stream, 4, collate_fn=autocollate, num_workers=1, persistent_workers=True)

from accelerate import Accelerator, DataLoaderConfiguration
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
if accelerator.is_main_process:
    len(early)  # one rank may ask alone
sampled = DataLoader(files, batch_sampler=files.batch_sampler(4), collate_fn=autocollate)
loaders = {
    "early": early,
    "early stream": early_stream,
    "prepared stream": accelerator.prepare(DataLoader(stream, 4, collate_fn=autocollate)),
    "prepared batch sampler": accelerator.prepare(sampled),
    "prepared sampler": accelerator.prepare(DirectLoader(files, 4, sampler=RandomSampler(files), num_workers=0)),
}
for epoch in range(2):
    stream.set_epoch(epoch)
    for name, loader in loaders.items():
        found.setdefault(name, []).append(keys(loader))
for size in (1, 4):
    numbers = accelerator.prepare(DirectLoader(range(9), size, num_workers=0))
    found[size] = [number for batch in numbers for number in accelerator.gather_for_metrics(batch).tolist()]
try:
    accelerator.prepare(DataLoader(files, batch_sampler=files.batch_sampler(4, rank=0, world_size=2)))
except ValueError as error:
    found["twice"] = str(error)
json.dump(found | {"measured": measured, "state": early.state_dict()}, open(f"{dist.get_rank()}.json", "w"))
accelerator.end_training()
"""


def test_ranks_share_the_samples_and_the_measuring_however_early_the_loader_was_built(tmp_path):
    data = corpus(tmp_path / "data", 24)
    assert main(["convert", str(data), "-a", "wavs", "--backend", "webdataset", "--to", "stream"]) == 0
    Path("ranks.py").write_text(RANKS)
    done = finished(*torchrun(2), "ranks.py")
    assert done.returncode == 0, done.stderr
    one, other = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    for name in ("early", "early stream", "prepared stream", "prepared batch sampler", "prepared sampler"):
        first, second = (mine + theirs for mine, theirs in zip(one[name], other[name], strict=True))
        assert sorted(first) == sorted(second) == GenericDataset(data, "wavs").keys.tolist() and first != second, name
    assert sorted(one["measured"] + other["measured"]) == list(range(24)) and one["state"] == other["state"]
    assert one["1"] == one["4"] == list(range(9))
    assert "shard this batch_sampler again" in one["twice"]


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True, gradient_accumulation_steps=4)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def noisy_loader(data):
    return DirectLoader(GenericDataset(data, "wavs", crop=0.1, transform=transforms.noisy), 4, True, num_workers=0)


def test_skipped_batches_are_not_read_and_a_loaded_state_is_not_skipped_twice(data, accelerator):
    loader = accelerator.prepare(noisy_loader(data))
    expected = [*loader, *loader]
    loader = accelerator.prepare(noisy_loader(data))
    for _ in zip(range(2), loader, strict=False):
        accelerator.save_state("saved")
    consumed = {f"wavs/{key}.wav": (data / f"wavs/{key}.wav").read_bytes() for key in expected[0]["key"]}
    write(data, dict.fromkeys(consumed, b"junk"))
    assert_equal(list(skip_first_batches(noisy_loader(data), 2)), expected[2:6])
    write(data, consumed)
    accelerator.load_state("saved")
    rest = accelerator.skip_first_batches(loader, 2)
    assert len(rest) == 4
    assert_equal([*rest, *loader], expected[2:])
    accelerator.load_state("saved")
    with pytest.raises(ValueError, match="had 2 batches of its epoch, but 1 are"):
        list(skip_first_batches(loader, 1))


def test_a_script_that_only_evaluates_a_checkpoint_gets_all_its_samples(accelerator):
    model = torch.nn.Linear(1, 1)
    *_, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), DirectLoader(range(8), 2))
    for _ in zip(range(2), loader, strict=False):
        accelerator.save_state("saved")
    evaluating = Accelerator(cpu=True)
    _, test_loader = evaluating.prepare(torch.nn.Linear(1, 1), DirectLoader(range(10, 18), 2))
    evaluating.load_state("saved")
    assert torch.cat(list(test_loader)).tolist() == list(range(10, 18))


def test_accumulated_gradients_are_applied_at_the_end_of_an_epoch(data, accelerator):
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), noisy_loader(data))
    synced = []
    for _ in loader:
        with accelerator.accumulate(model):
            synced.append(accelerator.sync_gradients)
    assert synced == [False, False, False, True, False, True] and not accelerator.gradient_state.in_dataloader
