"""The same training with a DataLoader and with a DirectLoader, on real ranks: see framework_runs.py."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState, GradientState

from helpers import finished, torchrun
from loaderbench import DirectLoader, GenericDataset
from loaderbench.loading.frameworks import lightning

ALL = list(range(27))


def ranks_of(job, ranks, *arguments):
    launcher = torchrun(ranks) if ranks > 1 else [sys.executable]
    done = finished(*launcher, Path(__file__).with_name("framework_runs.py"), job, *arguments)
    assert done.returncode == 0, done.stderr[-5000:]
    return [json.loads(Path(f"{job}-{rank}.json").read_text()) for rank in range(ranks)]


def flat(*lists):
    return sorted(number for batches in lists for batch in batches for number in batch)


def test_without_a_framework_no_share_is_guessed(data):
    one, other = ranks_of("plain", 2)
    assert flat(one["shuffled"], other["shuffled"]) == ALL[:9] and len(one["shuffled"]) == len(other["shuffled"])
    assert flat(one["no group, told"], other["no group, told"]) == ALL
    assert "call set_epoch" in one["after an extra pass"]
    for rank in (one, other):
        assert rank["whole"] == [ALL] and len(rank["mistakes"]) >= 3
        for refusal in (rank["no group"], rank["unshuffled"], *rank["mistakes"].values()):
            assert "world_size=1" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate(data, ranks):
    found = ranks_of("with_accelerate", ranks)
    for rank in found:
        assert rank["ours"] == rank["theirs"]
        assert rank["gathered"] == GenericDataset(data, "wavs").keys.tolist() and rank["left"] == 0
        assert rank["resumed"] == rank["unbroken"][3:] and rank["next validation"] == rank["validation"]
        assert rank["look"] == 4
        assert ranks == 1 or ("accelerator.prepare" in rank["unprepared"] and "would end early" in rank["sized"])
    assert set(flat(*(rank["unbroken"] for rank in found))) == set(ALL)


@pytest.mark.slow
def test_lightning():
    (alone,), pair = ranks_of("with_lightning", 1), ranks_of("with_lightning", 2)
    for rank in pair:
        assert rank["ours"] == rank["theirs"]
    for name in ("validated", "workers"):
        assert alone["ours"][name] == alone["theirs"][name]
    assert [rate for _, rate in alone["ours"]["steps"]] == [rate for _, rate in alone["theirs"]["steps"]]
    for rank in (alone, *pair):
        assert rank["resumed"]["steps"] == rank["ours"]["steps"][3:] and rank["overfit"][0] == rank["overfit"][1]

    def batches(run):
        return [batch for batch, _ in run["steps"]]

    more = ranks_of("with_lightning", 2, "ours1/step=3.ckpt")
    first_epoch = flat(batches(alone["ours"])[:3], *(batches(rank)[:6] for rank in more))
    assert set(first_epoch) == set(ALL) and len(first_epoch) == 28 and len(more[0]["steps"]) == 6 + 7
    assert more[0]["validated"][-4:] == pair[0]["ours"]["validated"][-4:]


@pytest.mark.slow
def test_the_trainer():
    (alone,), pair = ranks_of("with_trainer", 1), ranks_of("with_trainer", 2)
    for rank in (alone, *pair):
        for name in ("rates", "evaluated", "workers"):
            assert rank["ours"][name] == rank["theirs"][name]
        assert list(map(len, rank["ours"]["seen"])) == list(map(len, rank["theirs"]["seen"]))
        assert rank["resumed"]["seen"] == rank["ours"]["seen"][4:] and "has no state" in rank["switched"]
    assert set(flat(*(rank["ours"]["seen"][:7] for rank in pair))) == set(ALL)
    assert "saved with ranks=2, and this run has ranks=1" in ranks_of("with_trainer", 1, "ours2/checkpoint-2")[0]


@pytest.fixture
def with_deepspeed(monkeypatch):
    """An Accelerator with DeepSpeed's real configuration, though not DeepSpeed itself."""

    def make(**config):
        plugin = DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 1}, **config})
        accelerator = Accelerator(cpu=True)
        monkeypatch.setattr(AcceleratorState, "deepspeed_plugin", plugin)
        return accelerator, plugin.deepspeed_config

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_deepspeed_learns_its_batch_size_and_its_tensor_parallelism_is_noticed(with_deepspeed, data):
    accelerator, config = with_deepspeed(train_micro_batch_size_per_gpu="auto")
    with pytest.raises(ValueError, match="Give a number in its config"):
        accelerator.prepare(DirectLoader(GenericDataset(data, "wavs"), batch_seconds=1))
    accelerator.prepare(DirectLoader(ALL, 4), DirectLoader(ALL, 8))
    assert config["train_micro_batch_size_per_gpu"] == 4
    accelerator, _ = with_deepspeed(tensor_parallel={"autotp_size": 2}, train_micro_batch_size_per_gpu=4)
    with pytest.raises(ValueError, match="share a model"):
        accelerator.prepare(DirectLoader(ALL, 4))
    assert len(accelerator.prepare(DirectLoader(ALL, 4, rank=0, world_size=1))) == 7


def test_under_lightning_the_share_is_that_of_the_data_parallel_ranks(monkeypatch):
    """ModelParallelStrategy needs GPUs. On four ranks with two to a model, it gives these arguments."""
    monkeypatch.setenv("WORLD_SIZE", "4")
    connector = SimpleNamespace(use_distributed_sampler=True)
    ranks = {"num_replicas": 2, "rank": 1}
    trainer = SimpleNamespace(distributed_sampler_kwargs=ranks, _accelerator_connector=connector, overfit_batches=0)
    loader = lightning._prepare_dataloader(None, SimpleNamespace(trainer=trainer), DirectLoader(ALL, 14), False, "test")
    assert next(iter(loader)).tolist() == [*ALL[1::2], 0]
