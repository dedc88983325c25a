"""A state of format 1 finishes its epoch in the order in which it began."""

import json
from pathlib import Path

from version1_cases import checksums, datasets

from loaderbench.loading.inventory import Inventory
from loaderbench.loading.order.batching import Batching
from loaderbench.loading.order.plan import Cursor


def test_version_1_gives_the_frozen_batches(tmp_path):
    def plan_of(source, batching, shuffle, weights):
        return source.plan(Batching(**batching), shuffle, 5, weights, version=1)

    found = {
        name: checksums(Inventory.of(dataset), weights, plan_of, Cursor)
        for name, (dataset, weights) in datasets(tmp_path).items()
    }
    assert found == json.loads(Path(__file__).with_name("version1.json").read_text())
