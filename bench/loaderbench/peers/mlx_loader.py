"""mlx-data: its own threads decode and pad the loose files, without the GIL."""

from collections.abc import Iterator
from typing import Any

import mlx.data as dx
import numpy as np
import torch

from loaderbench.harness.case import Case
from loaderbench.peers import common


def build(case: Case, rank: int, world_size: int) -> common.EpochIterable:
    records, threads = common.records(case), max(case.num_workers or 0, 1)
    sounds, arrays = common.sounds_and_arrays(records, "mlx")
    items = [
        {"row": np.int64(row), **{name: record[name].encode() for name in sounds + arrays}}
        for row, record in enumerate(records)
    ]

    def as_ours(batch: dict[str, Any]) -> dict[str, Any]:
        """Reshape a batch of mlx-data, which gives sounds as [B, T, 1], into one like ours."""
        ours: dict[str, Any] = {"key": [records[row]["key"] for row in batch["row"].tolist()], "shapes": {}}
        for name in sounds + arrays:
            values, shapes = torch.from_numpy(batch[name]), torch.from_numpy(batch[f"{name} shape"])
            if name in sounds:
                values, shapes = common.only_channel(values), shapes[:, :1]
            ours[name], ours["shapes"][name] = values, shapes
        return ours

    def batches(epoch: int) -> Iterator[Any]:
        buffer = dx.buffer_from_vector(common.share(items, case, epoch, rank, world_size))
        for name in sounds:
            buffer = buffer.load_audio(name, sample_rate=case.sample_rate or 0)
        for name in arrays:
            buffer = buffer.load_numpy(name)
        for name in sounds + arrays:
            buffer = buffer.shape(name, f"{name} shape")
        stream = buffer.batch(case.batch_size).to_stream().prefetch(threads * case.prefetch_factor, threads)
        return map(as_ours, stream)

    return common.EpochIterable(batches)
