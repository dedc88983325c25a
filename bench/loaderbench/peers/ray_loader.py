"""Ray Data: local tasks make whole batches of the loose files, and pass them through its object store."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from loaderbench.harness.case import Case
from loaderbench.peers import common

_BATCHES_A_TASK = 16  # a task takes milliseconds to schedule


def _started_ray() -> Any:
    """Import Ray, and start a cluster for this process alone, which keeps to loopback and reports to no one."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    if not ray.is_initialized():
        # Ray's API server asks cloud providers' metadata addresses where it is, even with the statistics off.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
    return ray


def _flat(records: list[common.Fields], rate: int | None, block: dict[str, Any]) -> dict[str, Any]:
    """A batch as one row of flat arrays, which Arrow passes without a copy."""
    batch = tree_map_only(
        torch.Tensor, torch.Tensor.numpy, common.load_batch([records[row] for row in block["item"]], rate)
    )
    row = {"rows": block["item"]}
    for name, shapes in batch["shapes"].items():
        row |= {name: batch[name], f"{name} shape": shapes}
    return {name: np.asarray(value)[None] for name, value in row.items()}


def build(case: Case, rank: int, world_size: int) -> common.EpochIterable:
    records = common.records(case)
    sounds, arrays = common.sounds_and_arrays(records, "ray")
    ray = _started_ray()

    def batches(epoch: int) -> Iterator[Any]:
        rows = common.share(list(range(len(records))), case, epoch, rank, world_size)
        blocks = max(len(rows) // (case.batch_size * _BATCHES_A_TASK), 1)
        dataset = ray.data.from_items(rows, override_num_blocks=blocks).map_batches(
            partial(_flat, records, case.sample_rate),
            batch_size=case.batch_size,
            compute=ray.data.TaskPoolStrategy(size=max(case.num_workers or 0, 1)),
        )
        for row in dataset.iter_batches(batch_size=1, prefetch_batches=case.prefetch_factor):
            shapes = {name: torch.tensor(row[f"{name} shape"][0]) for name in sounds + arrays}
            values = {name: torch.tensor(row[name][0]) for name in shapes}  # Ray's own arrays are read-only
            yield {"key": [records[number]["key"] for number in row["rows"][0]], **values, "shapes": shapes}

    return common.EpochIterable(batches)
