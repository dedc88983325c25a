"""NVIDIA DALI on the CPU: its file reader, its audio decoder and its padding, in its own threads."""

from collections.abc import Iterator
from typing import Any

from nvidia.dali import Pipeline, fn, types
from torch.utils.dlpack import from_dlpack

from loaderbench.harness.case import Case
from loaderbench.peers import common


def build(case: Case, rank: int, world_size: int) -> common.EpochIterable:
    """Build the DALI loader. Its reader cannot be given an order for each epoch, so it shuffles this rank's files."""
    records = common.records(case)[rank::world_size]
    sounds, arrays = common.sounds_and_arrays(records, "dali")
    names = sounds + arrays
    pipeline = Pipeline(case.batch_size, max(case.num_workers or 0, 1), None, prefetch_queue_depth=case.prefetch_factor)
    with pipeline:
        # All readers get the same seed, and so the same order.
        order: dict[str, Any] = {"shuffle_after_epoch": case.shuffle, "pad_last_batch": True, "seed": case.seed}
        fields, rows = [], None
        for name in names:
            files = [record[name] for record in records]
            content, rows = fn.readers.file(files=files, labels=list(range(len(files))), **order)
            if name in sounds:
                rate: dict[str, Any] = {"sample_rate": case.sample_rate} if case.sample_rate else {}
                fields.append(fn.decoders.audio(content, dtype=types.FLOAT, downmix=True, **rate)[0])
            else:
                fields.append(fn.decoders.numpy(content))
        pipeline.set_outputs(rows, *map(fn.pad, fields), *(field.shape() for field in fields))
    pipeline.build()
    left_over = 0  # of an epoch that was left early

    def batches(epoch: int) -> Iterator[Any]:
        nonlocal left_over
        for _ in range(left_over):
            pipeline.run()
        left_over = -(-len(records) // case.batch_size)
        for start in range(0, len(records), case.batch_size):
            count, left_over = len(records) - start, left_over - 1  # DALI fills the last batch up with repeats
            rows, *outputs = (from_dlpack(each.as_tensor())[:count] for each in pipeline.run())
            values, shapes = outputs[: len(names)], outputs[len(names) :]
            keys = [records[row]["key"] for row in rows.flatten().tolist()]
            yield {
                "key": keys,
                **dict(zip(names, values, strict=True)),
                "shapes": dict(zip(names, shapes, strict=True)),
            }

    return common.EpochIterable(batches)
