"""WebDataset: its usual pipeline over tar shards, split by node and worker, and batched in the workers."""

from functools import partial
from pathlib import Path
from typing import Any

import webdataset as wds

from loaderbench.codecs.base import last_suffix
from loaderbench.harness.case import Case
from loaderbench.loading.stages.collate import autocollate
from loaderbench.peers import common

_SHARDS = 16  # WebDataset splits by shard, so their number should divide by the ranks and workers


def _decode(sample: dict[str, Any], names: list[str], rate: int | None) -> common.Fields:
    files = {member.partition(".")[0]: (member, content) for member, content in sample.items()}
    fields = {name: common.decoded(files[str(n)][0], rate, files[str(n)][1]) for n, name in enumerate(names)}
    return {"key": sample["key.txt"].decode(), **fields}


def build(case: Case, rank: int, world_size: int) -> Any:
    records = common.records(case)
    names = [name for name in records[0] if name != "key"]

    def write(folder: Path) -> None:
        for shard in range(min(_SHARDS, len(records))):
            with wds.TarWriter(str(folder / f"{shard:04d}.tar"), encoder=False) as tar:
                for number, record in enumerate(records[shard::_SHARDS]):
                    files = {
                        f"{n}{last_suffix(record[name])}": Path(record[name]).read_bytes()
                        for n, name in enumerate(names)
                    }
                    tar.write({"__key__": f"{shard}-{number}", "key.txt": record["key"].encode(), **files})

    shards = sorted(common.files_in(common.packed(case, "webdataset", write)))
    dataset = wds.WebDataset(
        shards[rank::world_size], shardshuffle=_SHARDS if case.shuffle else False, nodesplitter=None, empty_check=False
    )
    if case.shuffle:  # the usual buffer of 1,000 would read much of a small dataset before the clock starts
        dataset = dataset.shuffle(max(2, len(records) // 100))
    dataset = dataset.compose(partial(map, partial(_decode, names=names, rate=case.sample_rate)))
    loader = wds.WebLoader(
        dataset.batched(case.batch_size, autocollate), batch_size=None, **common.worker_options(case)
    )
    return common.EpochIterable(lambda epoch: iter(loader), shards)
