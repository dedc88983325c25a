"""LitData: its chunks of the files' bytes, read by StreamingDataset and StreamingDataLoader."""

from functools import partial
from pathlib import Path
from typing import Any

import litdata
from litdata.streaming.cache import Cache

from loaderbench.codecs.base import last_suffix
from loaderbench.harness.case import Case
from loaderbench.loading.stages.collate import autocollate
from loaderbench.peers import common


def _decode(item: dict[str, Any], rate: int | None) -> common.Fields:
    return {name: v if name == "key" else common.decoded(v["suffix"], rate, v["bytes"]) for name, v in item.items()}


def build(case: Case, rank: int, world_size: int) -> Any:
    def write(folder: Path) -> None:
        """Write the chunks with the writer that litdata.optimize drives, without the processes that it would start."""
        cache = Cache(str(folder), chunk_bytes="64MB")
        for number, record in enumerate(common.records(case)):
            cache[number] = {
                name: v if name == "key" else {"bytes": Path(v).read_bytes(), "suffix": last_suffix(v)}
                for name, v in record.items()
            }
        cache.done()
        cache.merge()

    folder = common.packed(case, "litdata", write)

    def batches(epoch: int) -> Any:
        decode = partial(_decode, rate=case.sample_rate)
        dataset = litdata.StreamingDataset(
            str(folder), shuffle=case.shuffle, seed=case.seed + epoch, drop_last=False, transform=decode
        )
        return iter(
            litdata.StreamingDataLoader(
                dataset, batch_size=case.batch_size, collate_fn=autocollate, num_workers=case.num_workers or 0
            )
        )

    return common.EpochIterable(batches, common.files_in(folder))
