"""The plan as a pure function, and the loaders that follow it."""

import random
from collections import Counter
from dataclasses import replace
from itertools import cycle, zip_longest
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, RandomSampler, Subset

from helpers import BOTH, QUICK, assert_equal, corpus
from loaderbench import DirectLoader, GenericDataset, autocollate
from loaderbench.catalog.base import Sharding
from loaderbench.cli import main
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.budget import Budget
from loaderbench.loading.order.parts import Corpus, Part, quotas
from loaderbench.loading.order.plan import Cursor, Lengths, Plan
from loaderbench.loading.stages.assigning import round_of

SHARDED = ["pt-shards", "parquet", "webdataset"]


def listed(batches):
    return [rows.tolist() for rows in batches]


def keys(loader):
    return [batch["key"] for batch in loader]


def sharded(blocks, sample_bytes=None, in_sequence=False, first=0, quota=None, blocks_a_file=1):
    """A corpus of shards. With no ``sample_bytes``, each of its samples is read alone."""
    blocks, units = np.asarray(blocks), None if sample_bytes is None else np.asarray(blocks)
    sharding = Sharding(blocks, np.arange(len(blocks) - 1) // blocks_a_file, units, sample_bytes or 0, in_sequence)
    return Corpus((Part(np.arange(blocks[-1]) + first, sharding),), blocks[-1] if quota is None else quota)


STORAGES = [{}, {"sample_bytes": 10**5}, {"sample_bytes": 10**7}, {"sample_bytes": 10**5, "in_sequence": True}]


@st.composite
def plans(draw):
    sizes = draw(st.lists(st.integers(0, 6), min_size=1, max_size=70).filter(sum))
    samples, has_blocks = sum(sizes), draw(st.booleans())
    return Plan(
        samples=samples,
        batch_size=draw(st.integers(1, 5)),
        shuffle=draw(st.booleans()),
        seed=draw(st.integers(0, 2**32)),
        world_size=draw(st.integers(1, 3)),
        drop_last=draw(st.booleans()),
        equal_steps=draw(st.booleans()),
        lengths=Lengths(lambda rows: rows * 7 % 11, samples) if draw(st.booleans()) else None,
        corpora=(sharded(np.cumsum([0, *sizes]), **draw(st.sampled_from(STORAGES))),) if has_blocks else (),
    )


@given(plans(), st.integers(0, 3))
@settings(max_examples=400)
def test_each_sample_is_in_one_batch_of_one_rank(plan, epoch):
    shares = [listed(plan.batches(Cursor(epoch), rank)) for rank in range(plan.world_size)]
    batches = [batch for share in shares for batch in share]
    seen = Counter(row for batch in batches for row in batch)
    assert list(map(len, shares)) == [plan.steps(rank) for rank in range(plan.world_size)]
    assert all(0 < len(batch) <= plan.batch_size for batch in batches)
    assert not plan.equal_steps or len(set(map(len, shares))) == 1
    if plan.drop_last:
        assert set(seen.values()) <= {1} and all(len(batch) == plan.batch_size for batch in batches)
    else:
        may_repeat = plan.equal_steps and (plan.batch_size == 1 or plan.samples < plan.world_size)
        assert sorted(seen) == list(range(plan.samples)) and (may_repeat or set(seen.values()) == {1})


@given(plans(), st.integers(0, 30), st.integers(1, 5))
@settings(max_examples=200)
def test_a_cursor_gives_the_rest_and_a_dataloader_gets_the_same_batches(plan, step, workers):
    whole = listed(plan.batches(Cursor(2)))
    assert listed(plan.batches(Cursor(2, step))) == whole[step:]
    assert sorted(listed(plan.batches(Cursor(2), dataloader_workers=workers))) == sorted(whole)


@given(plans(), st.lists(st.sampled_from([0, 1, 1.5, 2, 3, 7, 7.2, 30]), min_size=1), st.sampled_from([None, 3]))
@settings(max_examples=300)
def test_a_budget_holds_and_every_epoch_has_as_many_batches(plan, some, most):
    lengths = np.resize(np.array(some, np.float32), plan.samples)
    plan = replace(plan, budget=Budget(lengths, 20, most), lengths=None)
    for epoch in (0, 1):
        shares = [listed(plan.batches(Cursor(epoch), rank)) for rank in range(plan.world_size)]
        batches = [batch for share in shares for batch in share]
        assert list(map(len, shares)) == [plan.steps(rank) for rank in range(plan.world_size)]
        assert not plan.equal_steps or len(set(map(len, shares))) == 1
        assert all(len(batch) == 1 or 0 < len(batch) <= (most or 500) for batch in batches)
        assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= 20 for batch in batches)
        seen = Counter(row for batch in batches for row in batch)
        assert len(seen) == plan.samples or (plan.drop_last and plan.equal_steps)
        assert seen.total() == len(seen) or all(len(batch) == 1 for batch in batches)


@given(plans())
@settings(max_examples=300)
def test_filled_dealing_is_accelerates(plan):
    plan = replace(plan, dealing="filled", lengths=None)
    order = list(RandomSampler(range(plan.samples), generator=torch.Generator().manual_seed(7)))
    for rank in range(plan.world_size):
        batches = BatchSampler(order, plan.batch_size, plan.drop_last)
        expected = list(BatchSamplerShard(batches, plan.world_size, rank, even_batches=plan.equal_steps))
        assert listed(plan.batches(Cursor(0, torch_seed=7), rank)) == expected and plan.steps(rank) == len(expected)


@given(plans())
@settings(max_examples=300)
def test_gathering_dealt_batches_gives_the_order_back(plan):
    plan = replace(plan, dealing="batches", lengths=None, shuffle=False, drop_last=False)
    shares = [without_repeats(plan, Cursor(0), rank) for rank in range(plan.world_size)]
    gathered = [row for step in zip_longest(*shares, fillvalue=[]) for batch in step for row in batch]
    assert gathered == list(range(plan.samples))
    assert np.ptp([sum(map(len, share)) for share in shares]) <= 1


def without_repeats(plan, cursor, rank):
    batches = listed(plan.batches(cursor, rank))
    assert cursor.earlier or len(batches) == plan.steps(rank)
    if repeats := plan.batches(cursor, rank).repeats:
        del batches[-1][-repeats:]
    return batches


@given(plans(), st.data())
@settings(max_examples=500)
def test_without_its_repeats_an_epoch_has_each_sample_once_however_it_is_resumed(plan, data):
    budget = Budget(np.resize(np.array([1, 30, 7, 15, 15], np.float32), plan.samples), 20)
    ways = [{}, {"budget": budget}, {"budget": replace(budget, limit=1)}, {"dealing": "batches"}, {"dealing": "filled"}]
    cursor, seen = Cursor(1, torch_seed=data.draw(st.sampled_from([None, 3]))), []
    for steps in [*data.draw(st.lists(st.integers(0, 9), max_size=2)), plan.samples]:
        way, ranks = data.draw(st.sampled_from(ways)), data.draw(st.integers(1, 4))
        now = replace(plan, drop_last=False, world_size=ranks, **(way and way | {"lengths": None}))
        shares = [without_repeats(now, cursor, rank) for rank in range(ranks)]
        assert not plan.equal_steps or len(set(map(len, shares))) == 1
        seen += [row for share in shares for batch in share[:steps] for row in batch]
        cursor = cursor._replace(earlier=(*cursor.earlier, (now, steps)))
    assert sorted(seen) == list(range(plan.samples))


@pytest.mark.parametrize("samples", [400, 20_000])
@pytest.mark.parametrize("storage", [None, *STORAGES[:2]], ids=str)
def test_a_budget_pads_little_and_gives_the_ranks_similar_lengths(samples, storage):
    lengths = np.random.default_rng(0).uniform(1, 12, samples).astype(np.float32)
    corpora = () if storage is None else (sharded(np.arange(0, samples + 1, 100), **storage),)
    plan = Plan(
        samples=samples, shuffle=True, world_size=2, equal_steps=True, budget=Budget(lengths, 100), corpora=corpora
    )
    shares = [listed(plan.batches(Cursor(0), rank)) for rank in (0, 1)]
    longest = np.array([[lengths[batch].max() for batch in share] for share in shares])
    padded = longest * [list(map(len, share)) for share in shares]
    assert 1 - lengths.sum() / padded.sum() < 0.08 and padded.mean() > 85
    assert np.median(longest.min(0) / longest.max(0)) > (0.93 if not storage else 0.85 if samples > 400 else 0.6)
    again = set(map(frozenset, listed(plan.batches(Cursor(1))))) & set(map(frozenset, shares[0] + shares[1]))
    assert len(again) <= len(shares[0]) // 10


def test_a_long_clip_does_not_shrink_the_batches_of_equal_ones():
    plan = Plan(samples=1001, budget=Budget(np.array([45] + [10] * 1000, np.float32), 100))
    assert plan.steps() == 101


def test_buckets_of_a_small_dataset_differ_between_epochs():
    plan = Plan(samples=64, batch_size=8, shuffle=True, lengths=Lengths(lambda rows: rows, 64))
    first, second = (set(map(frozenset, listed(plan.batches(Cursor(epoch))))) for epoch in (0, 1))
    assert len(first & second) <= 2


def test_an_epoch_is_shuffled_and_then_shared_out():
    plan, expected = Plan(samples=50, shuffle=True, seed=3, world_size=2), np.random.default_rng([3, 1]).permutation(50)
    assert [plan.rows(1, rank).tolist() for rank in (0, 1)] == [expected[::2].tolist(), expected[1::2].tolist()]
    assert set(plan.rows(0).tolist()) != set(plan.rows(1).tolist())


def test_batches_may_differ_in_size():
    batches = Batches.cut(np.arange(10), np.array([0, 1, 6]))
    assert listed(batches.take(np.array([2, 0]))) == [[6, 7, 8, 9], [0]] and batches.sizes.tolist() == [1, 5, 4]


def test_a_stream_is_mixed_well_and_its_reader_holds_about_a_buffer():
    corpus = sharded(np.arange(0, 40_001, 80), 10**5, in_sequence=True)
    plan = Plan(samples=40_000, batch_size=8, shuffle=True, corpora=(corpus,))
    lane = plan.batches(Cursor(0))[::8].rows
    by_unit = [np.flatnonzero(lane // 80 == unit) for unit in np.unique(lane // 80)]
    held = len(lane) - np.searchsorted(np.sort([places[0] for places in by_unit for _ in places]), np.arange(len(lane)))
    assert (np.arange(len(lane), 0, -1) - held).max() * 10**5 < 100 * 2**20
    assert np.mean(np.diff(lane) == 1) < 0.02


@pytest.mark.parametrize("storage", STORAGES[:2] + STORAGES[3:], ids=str)
@pytest.mark.parametrize("files", [4, 5, 16, 100])
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("way", ["count", "bucket", "budget"])
def test_a_batch_draws_on_four_files(storage, files, ranks, way):
    random = np.random.default_rng(0)
    blocks = np.cumsum([0, *random.integers(90, 110, 3 * files)])
    lengths = random.uniform(4, 12, blocks[-1]).astype(np.float32)
    ways = {"bucket": {"lengths": Lengths(lambda rows: 99 * lengths[rows], len(lengths))}, "count": {}}
    plan = Plan(
        samples=len(lengths),
        batch_size=32,
        shuffle=True,
        world_size=ranks,
        corpora=(sharded(blocks, **storage, blocks_a_file=3),),
        **ways.get(way, {"budget": Budget(lengths, 280)}),
    )
    for rank in range(ranks):
        batches = [rows for rows in plan.batches(Cursor(0), rank) if len(rows) > 20]
        drawn_on = np.mean([len(set(blocks[::3].searchsorted(rows, "right"))) for rows in batches])
        assert drawn_on >= (4 if files > 4 else 3.9)  # a true shuffle also misses one of four now and then


@pytest.mark.parametrize(("block_mib", "lanes"), [(1, 8), (16, 8), (64, 4), (128, 2), (500, 1)])
def test_large_blocks_get_fewer_lanes(block_mib, lanes):
    corpus = sharded(np.arange(0, 20_001, 100), block_mib * 2**20 / 100)
    assert sorted(Plan(samples=20_000, shuffle=True, corpora=(corpus,)).turns) == list(range(lanes))


@pytest.mark.parametrize("blocks", [1, 7, 100])
@pytest.mark.parametrize("workers", range(1, 18))
@pytest.mark.parametrize("step", [0, 3])
def test_workers_get_equal_work_and_share_few_blocks(blocks, workers, step):
    plan = Plan(samples=blocks * 400, batch_size=4, shuffle=True, corpora=(sharded(np.arange(blocks + 1) * 400, 100),))
    batches = plan.batches(Cursor(0, step))
    owners, strands = round_of(batches.turns, workers), plan.lanes.strands
    assert Counter(owners) == dict.fromkeys(range(workers), len(owners) // workers)
    reads = {(owner, block) for owner, rows in zip(cycle(owners), batches) for block in (rows // 400).tolist()}
    assert len(reads) < (blocks + strands * workers if 8 % workers == 0 else (blocks + 8 * strands) * (1 + workers / 8))


@st.composite
def weighted_plans(draw):
    corpora, first = [], 0
    for _ in range(draw(st.integers(1, 5))):
        parts = []
        for size in draw(st.lists(st.integers(1, 30), min_size=1, max_size=4)):
            shards = sharded([0, size // 3, size], first=first, **draw(st.sampled_from(STORAGES)))
            parts.append(shards.parts[0] if draw(st.booleans()) else Part(np.arange(size) + first))
            first += size
        corpora.append(tuple(parts))
    weights = draw(
        st.lists(st.sampled_from([0, 0.001, 1, 3]), min_size=len(corpora), max_size=len(corpora)).filter(sum)
    )
    lengths = np.random.default_rng(draw(st.integers(0, 99))).lognormal(1, 1, first).astype(np.float32)
    return Plan(
        samples=first,
        batch_size=3,
        shuffle=draw(st.booleans()),
        world_size=draw(st.integers(1, 3)),
        equal_steps=draw(st.booleans()),
        budget=Budget(np.sort(lengths) if draw(st.booleans()) else lengths, 25) if draw(st.booleans()) else None,
        corpora=tuple(map(Corpus, corpora, quotas(weights, first))),
        is_weighted=True,
    )


@given(weighted_plans())
@settings(max_examples=300, deadline=None)
def test_weights_are_exact_lose_nothing_and_go_round_each_corpus(plan):
    times = np.zeros(plan.samples, int)
    for epoch in range(6):
        batches = [batch for rank in range(plan.world_size) for batch in without_repeats(plan, Cursor(epoch), rank)]
        draws = np.array([draw for batch in batches for draw in batch])
        assert len(set(draws.tolist())) == len(draws) == plan.samples
        for batch in batches if plan.budget else ():
            assert len(batch) < 2 or len(batch) * plan.budget.lengths[np.mod(batch, plan.samples)].max() <= 25.001
        times += np.bincount(draws % plan.samples, minlength=plan.samples)
        for each in plan.corpora:
            own = times[np.concatenate([part.rows for part in each.parts])]
            assert own.sum() == (epoch + 1) * each.quota and np.ptp(own) <= 1


def test_a_budget_with_weights_has_few_more_batches_than_it_needs():
    lengths = np.random.default_rng(0).lognormal(1.5, 0.6, 20_000).astype(np.float32)
    corpora = (Corpus((Part(np.arange(3000)),), 14_000), Corpus((Part(np.arange(3000, 20_000)),), 6000))
    plan = Plan(samples=20_000, shuffle=True, budget=Budget(lengths, 200), corpora=corpora, is_weighted=True)
    needed = len(plan.budget.cuts(lengths[plan.batches(Cursor(0)).rows % 20_000]).starts)
    assert needed <= plan.steps() < 1.03 * needed


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    data = corpus(folder / "files", 300, min_seconds=0.01, max_seconds=0.02)
    for backend in SHARDED:
        shard_bytes = "20000" if backend == "webdataset" else "4000"
        flags = ["--backend", backend, "--to", str(folder / backend), "--shard-bytes", shard_bytes]
        assert main(["convert", str(data), *BOTH, *flags]) == 0
    return folder


@pytest.mark.parametrize("backend", SHARDED)
@pytest.mark.parametrize("options", [{}, {"bucket": True}, {"rank": 1, "world_size": 2}], ids=str)
def test_the_order_on_shards_does_not_depend_on_the_workers(stores, backend, options):
    dataset = GenericDataset(stores / backend)
    by_key = {sample["key"]: sample for sample in GenericDataset(stores / "files", BOTH[1:])}
    loaders = [DirectLoader(dataset, 3, True, num_workers=workers, **options) for workers in (0, 2, 3)]
    expected = [autocollate([by_key[key] for key in batch]) for batch in keys(loaders[0])]
    for loader in loaders[1:]:
        assert_equal(list(loader), expected)


def draw(sample):
    return {"key": sample["key"], "drawn": [random.random(), np.random.rand(), torch.rand(1).item()]}


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(21))])
def test_a_sample_draws_the_same_numbers_at_any_worker_count_and_batch_size(data, wrap):
    def draws(workers, size):
        loader = DirectLoader(wrap(GenericDataset(data, ["wavs"], transform=draw)), size, True, num_workers=workers)
        return {key: drawn for batch in loader for key, drawn in zip(batch["key"], batch["drawn"], strict=True)}

    expected = draws(2, 4)
    assert draws(0, 4) == draws(3, 5) == expected and len({x for drawn in expected.values() for x in drawn}) == 63


def test_loading_without_workers_leaves_the_programs_random_numbers_alone(data):
    def after(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return draw({"key": ""}), torch.initial_seed()

    loader = DirectLoader(GenericDataset(data, ["wavs"], transform=draw), 4, num_workers=0)
    assert after(lambda: list(loader)) == after(lambda: None)


@pytest.mark.parametrize("engine", ["torch", "direct", "accelerate"])
def test_the_benchmark_reads_in_the_order_of_the_loader_that_ships(run, data, engine):
    run(data, *QUICK, "--engine", engine, "--num-workers", 0, "--seed", 5, "--transform", "transforms:record")
    loader = DirectLoader(GenericDataset(data, BOTH[1:]), 8, True, num_workers=0, seed=5)
    expected = [key for _ in range(3) for batch in keys(loader) for key in batch]
    assert Path("delivered.log").read_text().split()[1::2] == expected


def test_the_direct_row_times_a_direct_loader(run, data, monkeypatch):
    epochs = []

    def iterate(loader, real=DirectLoader.__iter__):
        epochs.append((loader.epoch, loader.batch_size, loader.num_workers))
        return real(loader)

    monkeypatch.setattr(DirectLoader, "__iter__", iterate)
    assert run(data, *QUICK, "--engine", "direct", "--num-workers", 1, "--batch-size", 3)[0] == 0
    assert epochs == [(0, 3, 1), (1, 3, 1), (2, 3, 1)]


@pytest.mark.parametrize("backend", SHARDED)
def test_a_capped_direct_epoch_on_lanes_is_counted_whole(run, stores, backend):
    flags = ("--engine", "direct", "--num-workers", 3, "--batch-size", 1, "--max-seconds", 1e-6)
    status, result, output = run(stores / backend, *QUICK, *flags, "--transform", "transforms:record")
    counts = [epoch["samples"] for epoch in result["cases"][0]["epochs"]]
    assert status == 0 and max(counts) < 100, output
    assert len(Path("delivered.log").read_text().splitlines()) == sum(counts)


@pytest.mark.slow
def test_an_epoch_too_short_for_whole_rounds_of_lanes_still_leaves_start_up_out(run, stores):
    flags = ("--engine", "direct", "--num-workers", 7, "--batch-size", 4, "--max-seconds", 0)
    assert run(stores / "pt-shards", *QUICK, *flags)[1]["cases"][0]["summary"]["steady"]
