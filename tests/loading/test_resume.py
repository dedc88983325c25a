"""Saving a DirectLoader's place, and going on from it."""

import copy
import json
import pickle
import random
from collections import Counter
from itertools import islice, permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

import transforms
from helpers import BOTH, ROOT, assert_equal, corpus
from loaderbench import DataError, DirectLoader, GenericDataset
from loaderbench.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*longer than batch_")

LAYOUTS = ["folders", "manifest", "pt-shards", "webdataset", "subset", "mixed"]
BATCHINGS = [
    {"batch_size": 1},
    {"batch_size": 4},
    {"batch_size": 3, "bucket": True},
    {"batch_seconds": 0.15},
    {"batch_seconds": 0.5, "batch_size": 6},
    {"batch_tokens": 20},
]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    data = corpus(folder / "folders", 37, min_seconds=0.03, max_seconds=0.2)
    lines = [
        {"id": path.stem, "wavs": str(path), "speech_tokens": f"{data}/speech_tokens/{path.stem}.npy"}
        for path in sorted(data.glob("wavs/*"))
    ]
    (folder / "manifest.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for backend in ("pt-shards", "webdataset"):
        flags = ["--backend", backend, "--to", str(folder / backend), "--shard-bytes", "30000"]
        assert main(["convert", str(data), *BOTH, *flags]) == 0
    options = {"crop": 0.1, "crop_with": ["speech_tokens"], "transform": transforms.noisy}
    roots = {name: folder / name for name in LAYOUTS[:4]} | {"manifest": folder / "manifest.jsonl"}
    found = {name: GenericDataset(root, BOTH[1:], **options) for name, root in roots.items()}
    found["subset"] = Subset(found["webdataset"], [30, 2, 17, *range(3, 15)])
    found["mixed"] = ConcatDataset([Subset(found["folders"], range(9)), Subset(found["webdataset"], range(9, 37))])
    return found


def taken(loader, steps):
    return list(islice(loader, steps))


def keys(batches):
    return [key for batch in batches for key in batch["key"]]


@given(
    st.sampled_from(LAYOUTS),
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from(BATCHINGS), st.floats(0, 1)), min_size=2, max_size=3),
    st.sampled_from([0, 0, 0, 1, 3]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 2),
)
@settings(max_examples=40)
def test_an_epoch_arrives_once_however_it_is_broken_off(datasets, layout, legs, workers, shuffle, equal, epoch):
    """Each leg has its own ranks and batching, and stops at some share of its steps. The last runs to the end."""
    options = {"shuffle": shuffle, "equal_steps": equal, "weights": [1, 1] if layout == "mixed" else None}

    def loader(rank, world, batching, state, workers=0):
        made = DirectLoader(datasets[layout], rank=rank, world_size=world, num_workers=workers, **batching, **options)
        if state:
            made.load_state_dict(json.loads(json.dumps(state)))
        made.set_epoch(epoch)
        return made

    whole, state, seen, may_repeat = Counter(keys(loader(0, 1, {"batch_size": 4}, None))), None, [], 0
    for number, (world, batching, share) in enumerate(legs):
        unbroken = [list(loader(rank, world, batching, state)) for rank in range(world)]
        assert not equal or len(set(map(len, unbroken))) == 1
        stop = round(share * min(map(len, unbroken)))
        loaders = [loader(rank, world, batching, state) for rank in range(world)]
        before = [taken(each, stop) for each in loaders]
        state = loaders[0].state_dict()
        assert all(each.state_dict() == state for each in loaders) and len(json.dumps(state)) < 2000
        rest = list(loader(world - 1, world, batching, state, workers))
        assert_equal(before[-1] + rest, unbroken[-1])
        seen += [key for batches in (unbroken if number == len(legs) - 1 else before) for key in keys(batches)]
        if equal and any(len(batch["key"]) == 1 for batches in unbroken for batch in batches):
            may_repeat += world - 1  # a single sample cannot be split
    assert not whole - Counter(seen) and len(seen) - whole.total() <= may_repeat


@pytest.mark.parametrize(("first", "then"), list(permutations([BATCHINGS[1], *BATCHINGS[3:]], 2)), ids=str)
def test_the_rest_arrives_once_under_another_budget(datasets, first, then):
    before, after = (DirectLoader(datasets["folders"], shuffle=True, num_workers=0, **each) for each in (first, then))
    seen = keys(taken(before, 3))
    after.load_state_dict(before.state_dict())
    assert sorted(seen + keys(after)) == datasets["folders"].keys.tolist()


def test_an_iterator_keeps_its_epoch(datasets):
    loader, iterators = DirectLoader(datasets["folders"], 8, True, num_workers=0), []
    expected = [keys(loader), keys(loader)]
    for epoch in (0, 1):
        loader.set_epoch(epoch)
        iterators.append(iter(loader))
    assert list(map(keys, iterators)) == expected


def look(loader):
    return next(iter(loader))


def test_a_look_at_one_batch_uses_up_neither_an_epoch_nor_a_state(datasets):
    def loader():
        return DirectLoader(datasets["folders"], 4, True, num_workers=0)

    plain, looked_at, states = loader(), loader(), []
    look(looked_at)
    for _ in range(2):
        for expected, batch in zip(plain, looked_at, strict=True):
            look(looked_at)
            assert batch["key"] == expected["key"] and looked_at.state_dict() == plain.state_dict()
            states.append(plain.state_dict())
    resumed = loader()
    resumed.load_state_dict(states[3])
    look(resumed)
    assert len(list(resumed)) == 6
    look(resumed)
    assert resumed.epoch == 1 and resumed.state_dict()["progress"] == {"epoch": 0, "finished": True}


def test_a_program_that_trains_on_looks_gets_new_batches(datasets):
    loader = DirectLoader(datasets["folders"], 4, True, num_workers=0)
    assert len({tuple(look(loader)["key"]) for _ in range(20)}) == 17


class Noisy:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


OWN_ORDERS = {
    "plain": dict,
    "shuffle": lambda: {"shuffle": True},
    "seed": lambda: {"shuffle": True, "seed": 4},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "sampler": lambda: {"sampler": WeightedRandomSampler(range(22), 20)},
}


@pytest.mark.parametrize("order", OWN_ORDERS)
@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("restores_torch", [False, True])
@pytest.mark.filterwarnings("ignore:The state is from the last step")
def test_a_users_dataset_resumes_exactly_from_every_step(order, is_told, restores_torch):
    """A program that draws from torch's generator between batches must restore that itself."""

    def run(state=None, generator_state=None, workers=0):
        torch.manual_seed(9 if state else 1)
        loader, steps = DirectLoader(Noisy(), 5, num_workers=workers, **OWN_ORDERS[order]()), []
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
            if restores_torch:
                torch.set_rng_state(generator_state)
        for epoch in range(loader.epoch, 3):
            if is_told:
                loader.set_epoch(epoch)
            for batch in loader:
                dropout = torch.rand(1).item() if restores_torch else 0
                steps.append(((batch.tolist(), dropout), loader.state_dict(), torch.get_rng_state()))
        return steps

    whole = run()
    for step, (_, *saved) in enumerate(whole):
        rest = run(*saved, workers=2 if step == 6 and order != "generator" else 0)
        assert [each[0] for each in rest] == [each[0] for each in whole[step + 1 :]], step


def test_a_users_dataset_goes_on_under_other_ranks_and_a_stream_is_refused():
    loader = DirectLoader(range(22), 5, True)
    seen, state = torch.cat(taken(loader, 2)).tolist(), loader.state_dict()
    for rank in range(3):
        (resumed := DirectLoader(range(22), 2, True, rank=rank, world_size=3)).load_state_dict(state)
        seen += torch.cat(list(resumed)).tolist()
    assert sorted(seen) == list(range(22))
    stream = DirectLoader(type("Stream", (IterableDataset,), {"__iter__": lambda self: iter(range(9))})())
    taken(stream, 2)
    with pytest.raises(DataError, match="middle of an IterableDataset"):
        stream.load_state_dict(stream.state_dict())


class InChunks:
    """A batch sampler that shuffles each chunk only when it comes to it."""

    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        for start in range(0, 200, 40):
            self.shuffle(chunk := list(range(start, start + 40)))
            yield from (chunk[at : at + 2] for at in range(0, 40, 2))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_sampler_that_draws_as_it_goes_resumes_with_each_sample_once_or_is_refused(world_size):
    def loader(shuffle):
        return DirectLoader(range(200), batch_sampler=InChunks(shuffle), rank=0, world_size=world_size)

    seen = taken(broken := loader(random.shuffle), 50)
    (resumed := loader(random.shuffle)).load_state_dict(broken.state_dict())
    assert sorted(torch.cat([*seen, *resumed]).tolist()) == list(range(200))
    taken(broken := loader(np.random.default_rng(1).shuffle), 50)
    with pytest.raises(DataError, match="another order"):
        loader(np.random.default_rng(2).shuffle).load_state_dict(broken.state_dict())


def test_a_sampler_that_each_rank_seeds_for_itself_needs_each_ranks_own_state():
    def loader(rank):
        torch.manual_seed(rank)
        return DirectLoader(range(40), 4, sampler=WeightedRandomSampler([1] * 40, 20), rank=rank, world_size=2)

    whole, states = [torch.cat(list(loader(rank))).tolist() for rank in (0, 1)], []
    for rank in (0, 1):
        taken(broken := loader(rank), 2)
        states.append(broken.state_dict())
    with pytest.raises(DataError, match="is rank 0's"):
        loader(1).load_state_dict(states[0])
    (resumed := loader(1)).load_state_dict(states[1])
    assert whole[0] != whole[1] and torch.cat(list(resumed)).tolist() == whole[1][8:]


def test_a_state_restores_the_random_numbers_of_all_later_epochs(datasets):
    torch.manual_seed(1)
    loader = DirectLoader(datasets["folders"], 8, True, num_workers=0)
    taken(loader, 2)
    twin, state = copy.deepcopy(loader), loader.state_dict()
    twin.set_epoch(0)
    expected = list(twin)[2:] + list(loader)
    torch.manual_seed(2)
    resumed = DirectLoader(datasets["folders"], 8, True, num_workers=0)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state and resumed.epoch == 0
    assert_equal([*resumed, *resumed], expected)


def test_a_state_at_the_end_of_an_epoch(datasets):
    def resumed(state):
        loader = DirectLoader(datasets["folders"], 8, True, num_workers=0)
        loader.load_state_dict(state)
        return loader

    loader = DirectLoader(datasets["folders"], 8, True, num_workers=0)
    at_last_step = [loader.state_dict() for _ in loader][-1]
    after_loop, second = loader.state_dict(), keys(loader)
    with pytest.warns(UserWarning, match="this pass is empty"):
        assert keys(resumed(at_last_step)) == []
    assert keys(resumed(after_loop)) == second
    for state in (at_last_step, after_loop):
        for epoch, expected in enumerate([[], second]):
            (loader := resumed(state)).set_epoch(epoch)
            assert keys(loader) == expected
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    with pytest.raises(ValueError, match="went back to 0"):
        list(loader)


@pytest.mark.parametrize(
    "make",
    [
        RandomSampler,
        lambda dataset: RandomSampler(dataset, generator=torch.Generator().manual_seed(3)),
        lambda dataset: WeightedRandomSampler(range(len(dataset)), 30),
        lambda dataset: DistributedSampler(dataset, 2, 1),
    ],
)
def test_a_sampler_resumes(datasets, make):
    def loader():
        return DirectLoader(datasets["folders"], 4, sampler=make(datasets["folders"]), num_workers=0)

    unbroken, broken, resumed = loader(), loader(), loader()
    epochs = []
    for each, stop in ((unbroken, None), (broken, 2)):
        torch.manual_seed(1)
        for epoch in range(2 if stop else 3):
            each.set_epoch(epoch)
            epochs.append(taken(each, stop if epoch else None))
    state, before = json.loads(json.dumps(broken.state_dict())), torch.manual_seed(2).get_state()
    resumed.load_state_dict(state)
    assert_equal(list(resumed), epochs[1][2:])
    resumed.set_epoch(2)
    assert_equal(list(resumed), epochs[2])
    assert keys(epochs[0]) != keys(epochs[1]) and torch.equal(torch.get_rng_state(), before)


def test_a_state_of_other_data_or_other_settings_is_refused(datasets, tmp_path):
    def state_of(dataset, **options):
        loader = DirectLoader(dataset, **{"batch_size": 4, "num_workers": 0, **options})
        taken(loader, 1)
        return loader.state_dict()

    def sharded(seed):
        return {"sampler": DistributedSampler(range(37), 2, 0, seed=seed), "rank": 0, "world_size": 2}

    ours, in_order = datasets["folders"], {"sampler": range(37)}
    same_keys = GenericDataset(corpus(tmp_path / "other", 37, seed=9), BOTH[1:])
    uncropped = GenericDataset(ours._catalog.root, BOTH[1:])
    for state, dataset, options, message in [
        (state_of(Subset(ours, range(20))), ours, {}, "20 samples, where this dataset has 37"),
        (state_of(Subset(ours, range(20))), Subset(ours, range(1, 21)), {}, "the subset differ"),
        (state_of(same_keys), ours, {}, "other sizes"),
        (state_of(datasets["pt-shards"]), ours, {}, "the shards"),
        (state_of(ours, seed=1), ours, {}, "seed=1, and this loader has seed=0"),
        (state_of(uncropped, batch_seconds=1), ours, {"batch_seconds": 1}, "other lengths"),
        (state_of(ours, **in_order), ours, {"sampler": range(36, -1, -1)}, "another order"),
        (state_of(ours, **in_order), ours, {"rank": 0, "world_size": 2, **in_order}, "a sampler or a generator cannot"),
        (state_of(ours, **sharded(1)), ours, sharded(2), "another order"),
        (state_of(ours) | {"format_version": 3}, ours, {}, "newer release"),
        (state_of(ours) | {"progress": {"epoch": -1}}, ours, {}, "damaged"),
        ({"_num_yielded": 3}, ours, {}, "not the state of a DirectLoader"),
    ]:
        loader = DirectLoader(dataset, 4, num_workers=0, **options)
        with pytest.raises(DataError, match=message):
            loader.load_state_dict(state)


def test_a_pickled_loader_goes_on_from_a_loaded_state(datasets):
    loader = DirectLoader(datasets["folders"], 8, True, num_workers=1)
    expected = list(copy.copy(loader))
    taken(loader, 3)
    loader.load_state_dict(loader.state_dict())
    assert_equal(list(pickle.loads(pickle.dumps(loader))), expected[3:])


@pytest.mark.parametrize(
    "saved", json.loads(Path(ROOT, "tests/released/states-1.json").read_text()), ids=lambda each: each["name"]
)
def test_the_states_of_format_1_give_the_batches_that_they_gave(datasets, saved):
    loader = DirectLoader(datasets[saved["name"].split()[0]], num_workers=0, **saved["options"])
    loader.load_state_dict(saved["state"])
    assert described(loader) == saved["rest"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("shuffled", {"shuffle": True}),
        ("random", {"sampler": RandomSampler(range(22))}),
        ("own generator", {"sampler": RandomSampler(range(22), generator=torch.Generator().manual_seed(3))}),
        ("distributed", {"sampler": DistributedSampler(range(22), 2, 1), "rank": 1, "world_size": 2}),
    ],
)
def test_a_users_dataset_finishes_the_epoch_of_a_state_of_format_1_even_if_it_is_saved_again(name, options):
    saved = json.loads(Path(ROOT, "tests/released/own-dataset-states-1.json").read_text())[name]
    first, second = (DirectLoader(range(22), 3, **options) for _ in range(2))
    first.load_state_dict(saved["state"])
    batches = taken(first, 1)
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in [*batches, *second]] == saved["rest"]


def described(batches):
    """Their keys, and what tells their crops and their random numbers."""
    return [[b["key"], b["speech_tokens"][..., 0].sum().item(), round(b["drawn"].sum().item(), 3)] for b in batches]
