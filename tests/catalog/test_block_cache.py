"""The cache of samples that were fetched in bulk."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from loaderbench.catalog import block_cache
from loaderbench.catalog.block_cache import BlockCache, held_bytes
from loaderbench.catalog.reader import ReadOptions
from loaderbench.system import machine

MIB = 2**20
STARTS = np.arange(0, 1001, 10)  # blocks of ten samples, of 1 MiB each


@pytest.fixture
def loads(monkeypatch):
    """The blocks that ``loads.load`` was asked for. Other tests' caches are kept out of the count."""
    monkeypatch.setattr(block_cache, "_caches", type(block_cache._caches)())
    monkeypatch.setattr(machine, "memory", lambda: SimpleNamespace(available=2**40))

    class Loads(list):
        def load(self, rows):
            self.append(rows[0] // 10)
            return [(row, MIB - block_cache._OBJECT_BYTES) for row in rows.tolist()]

    return Loads()


def test_expected_samples_are_fetched_once_and_let_go_as_they_are_delivered(loads):
    cache, rows = BlockCache(STARTS, ReadOptions()), [3, 15, 4, 3, 19]
    first, second = cache.expect(np.array(rows)), cache.expect(np.array([7]))
    assert [(cache.take(row, first, loads.load), held_bytes() // MIB) for row in rows] == [
        *zip(rows, [3, 4, 3, 2, 1], strict=True)
    ]
    assert cache.take(7, second, loads.load) == 7 and loads == [0, 1] and held_bytes() == 0


def test_samples_that_nobody_expects_any_more_are_let_go(loads):
    cache = BlockCache(STARTS, ReadOptions())
    cache.take(0, cache.expect(np.arange(10)), loads.load)
    gc.collect()
    assert held_bytes() == 0


def test_a_cache_of_half_the_size_costs_a_few_reads_of_each_block_not_one_for_each_sample(loads):
    cache, rows = BlockCache(STARTS, ReadOptions(cache_bytes=500 * MIB)), np.arange(1000).reshape(100, 10).T.ravel()
    expected = cache.expect(rows)
    for row in rows.tolist():
        assert cache.take(row, expected, loads.load) == row and held_bytes() <= 500 * MIB
    assert 100 < len(loads) < 260


def test_one_bound_holds_for_all_caches_and_the_least_recent_block_goes_first(loads):
    caches = [BlockCache(STARTS, ReadOptions(cache_bytes=200 * MIB)) for _ in range(50)]
    for cache in caches:
        assert (caches[0].take(1, None, loads.load), cache.take(25, None, loads.load)) == (1, 25)
    assert held_bytes() == 200 * MIB and loads.count(0) == 1


@pytest.mark.parametrize(("neighbours", "mib"), [(1, 800), (4, 200), (100, 120)])
def test_the_processes_of_a_machine_keep_to_half_of_its_memory_but_each_has_room_for_a_lane(
    loads, monkeypatch, neighbours, mib
):
    monkeypatch.setattr(machine, "local_cpu_sets", lambda: [frozenset()] * neighbours)
    monkeypatch.setattr(machine, "memory", lambda: SimpleNamespace(available=1600 * MIB - neighbours * held_bytes()))
    cache = BlockCache(STARTS, ReadOptions(cache_bytes=2**40))
    for row in range(1000):
        cache.take(row, None, loads.load)
    assert held_bytes() == mib * MIB
