"""Hugging Face datasets: a memory-mapped Arrow dataset of the files' bytes, decoded by ``with_transform``.

Its Audio feature needs torchcodec and FFmpeg, so soundfile decodes instead.
"""

from functools import partial
from pathlib import Path
from typing import Any

import datasets
from torch.utils.data import DataLoader

from loaderbench.harness.case import Case
from loaderbench.loading.stages.collate import autocollate
from loaderbench.peers import common


def _decode(columns: dict[str, list[Any]], rate: int | None) -> dict[str, list[Any]]:
    return {
        name: values if name == "key" else [common.decoded(file["path"], rate, file["bytes"]) for file in values]
        for name, values in columns.items()
    }


def build(case: Case, rank: int, world_size: int) -> Any:
    def write(folder: Path) -> None:
        rows = [
            {
                name: v if name == "key" else {"bytes": Path(v).read_bytes(), "path": Path(v).name}
                for name, v in r.items()
            }
            for r in common.records(case)
        ]
        datasets.Dataset.from_list(rows).save_to_disk(folder)

    datasets.disable_progress_bars()
    folder = common.packed(case, "huggingface", write)

    def batches(epoch: int) -> Any:
        """Open the dataset anew for an epoch, since the page cache cannot drop a file that stays mapped."""
        dataset = datasets.load_from_disk(folder).with_transform(partial(_decode, rate=case.sample_rate))
        rows = common.share(list(range(len(dataset))), case, epoch, rank, world_size)
        return iter(
            DataLoader(dataset, case.batch_size, sampler=rows, collate_fn=autocollate, **common.worker_options(case))
        )

    return common.EpochIterable(batches, common.files_in(folder))
